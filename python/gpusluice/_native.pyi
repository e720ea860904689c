import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, final, overload

from typing_extensions import disjoint_base

__all__ = [
    "VERSION",
    "Checkpoint",
    "Excluded",
    "File",
    "Flagged",
    "Hold",
    "Job",
    "KvJob",
    "KvStore",
    "LoadReceipt",
    "Lock",
    "NpyFiles",
    "Pager",
    "Policy",
    "Receipt",
    "Saving",
    "Settings",
    "Snapshot",
    "Table",
    "TableOpener",
    "VectorIndex",
    "Volume",
    "call_before_sigterm",
    "checksums",
    "finish_jobs",
    "ignore_sigterm",
    "is_url",
    "join_url",
    "list_objects",
    "merge_receipts",
    "name_of",
    "open",
    "pinned_bytes",
    "read_many",
    "release_retired",
    "release_snapshots",
    "remove_object",
    "report_failure",
    "report_remaining_failures",
    "require_local",
    "save_bytes",
    "save_checkpoint",
    "save_parts",
    "stats",
    "torch_stream",
    "with_framework_bytes",
    "write_many",
    "write_object",
]

_Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_Policy: TypeAlias = Policy | _Path | Mapping[str, Any]
_StorageOptions: TypeAlias = Mapping[str, Any] | None
_Size: TypeAlias = int | str
# Anything with DLPack, __cuda_array_interface__ or the buffer protocol.
_Array: TypeAlias = object
# A list, a range, or an integer array of one dimension.
_Integers: TypeAlias = object
# A torch or CuPy stream, anything with __cuda_stream__, or a handle.
_Stream: TypeAlias = object
_Entry: TypeAlias = tuple[_Path | File, _Array] | tuple[_Path | File, _Array, int]

VERSION: str

def open(
    path: _Path,
    mode: str = "r",
    *,
    route: str = "auto",
    policy: _Policy | None = None,
    pinned: _Size | None = None,
    staging: _Size | None = None,
    threads: int | None = None,
    deadline: float | None = None,
    storage_options: _StorageOptions = None,
) -> File: ...
@overload
def read_many(
    entries: Iterable[_Entry],
    route: str = "auto",
    policy: _Policy | None = None,
    *,
    background: Literal[False] = False,
    threads: int | None = None,
    storage_options: _StorageOptions = None,
) -> Receipt: ...
@overload
def read_many(
    entries: Iterable[_Entry],
    route: str = "auto",
    policy: _Policy | None = None,
    *,
    background: Literal[True],
    threads: int | None = None,
    storage_options: _StorageOptions = None,
) -> Job: ...
@overload
def write_many(
    entries: Iterable[_Entry],
    route: str = "auto",
    policy: _Policy | None = None,
    *,
    background: Literal[False] = False,
    threads: int | None = None,
) -> Receipt: ...
@overload
def write_many(
    entries: Iterable[_Entry],
    route: str = "auto",
    policy: _Policy | None = None,
    *,
    background: Literal[True],
    threads: int | None = None,
) -> Job: ...
def checksums(arrays: Sequence[_Array], block_bytes: int) -> list[bytes]: ...
def release_snapshots() -> int: ...
def save_parts(path: _Path, parts: Sequence[tuple[int, _Array]], settings: Settings) -> Receipt: ...
def with_framework_bytes(receipt: Receipt, bytes: int) -> Receipt: ...
def torch_stream(ordinal: int) -> int: ...
def pinned_bytes() -> int: ...
def stats() -> str: ...
def release_retired() -> None: ...
def report_failure(message: str) -> None: ...
def report_remaining_failures() -> bool: ...
def finish_jobs() -> None: ...
def call_before_sigterm(call: Callable[[], None]) -> bool: ...
def ignore_sigterm() -> bool: ...
def merge_receipts(receipts: Sequence[Receipt]) -> Receipt: ...
def require_local(path: _Path) -> None: ...
def is_url(path: _Path) -> bool: ...
def name_of(path: _Path) -> str: ...
def join_url(url: _Path, name: str) -> str: ...
def list_objects(url: _Path, storage_options: _StorageOptions) -> list[tuple[str, float | None]]: ...
def remove_object(url: _Path, storage_options: _StorageOptions) -> None: ...
def write_object(url: _Path, data: bytes, may_replace: bool, storage_options: _StorageOptions) -> None: ...
def save_bytes(path: _Path, data: bytes) -> None: ...
def save_checkpoint(
    tensors: Sequence[tuple[str, str, Sequence[int], _Array]],
    path: _Path,
    metadata: dict[str, str] | None,
    max_shard_size: _Size | None,
    manner: Literal["blocking", "background", "alone"],
    settings: Settings,
) -> Receipt | Saving: ...

@final
class Settings:
    def __new__(
        cls,
        route: str,
        policy: _Policy | None,
        pinned: _Size | None,
        threads: int | None,
        storage_options: _StorageOptions = None,
    ) -> Self: ...

@final
class Snapshot:
    @staticmethod
    def take(arrays: Sequence[_Array]) -> Snapshot | None: ...
    @property
    def address(self) -> int: ...
    @property
    def spans(self) -> list[tuple[int, int]]: ...

@final
class NpyFiles:
    def __new__(cls, paths: Sequence[_Path], settings: Settings) -> Self: ...
    def headers(self) -> list[tuple[str, list[int], bool]]: ...
    def load_into(self, arrays: Sequence[_Array]) -> Receipt: ...

@final
class Checkpoint:
    def __new__(cls, path: _Path | list[_Path], settings: Settings) -> Self: ...
    @property
    def name(self) -> str: ...
    def release(self) -> None: ...
    def __len__(self) -> int: ...
    def tensor(self, index: int) -> tuple[str, str, str, list[int], int]: ...
    def metadata(self) -> dict[str, str] | None: ...
    def load_into(self, targets: Sequence[tuple[str, Sequence[tuple[int, int]], _Array]]) -> Receipt: ...
    def receipt(self) -> Receipt: ...
    def close(self) -> None: ...

@final
class LoadReceipt(Receipt):
    def __new__(cls, receipt: Receipt, missing_keys: Sequence[str], unexpected_keys: Sequence[str]) -> Self: ...
    @property
    def missing_keys(self) -> list[str]: ...
    @property
    def unexpected_keys(self) -> list[str]: ...

@final
class Lock:
    def __new__(cls, path: _Path) -> Self: ...
    def release(self) -> None: ...

@final
class Saving:
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> Receipt: ...

@final
class KvStore:
    def __new__(
        cls,
        folder: _Path | Sequence[_Path],
        capacity: _Size | None = None,
        block_bytes: _Size | None = None,
        *,
        route: str = "auto",
        policy: _Policy | None = None,
        pinned: _Size | None = None,
        threads: int | None = None,
    ) -> Self: ...
    @property
    def block_bytes(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    @overload
    def put(
        self,
        keys: Iterable[bytes],
        blocks: _Array,
        slots: _Integers | None = None,
        *,
        axis: int | None = None,
        short: bool = False,
        background: Literal[False] = False,
    ) -> list[bool]: ...
    @overload
    def put(
        self,
        keys: Iterable[bytes],
        blocks: _Array,
        slots: _Integers | None = None,
        *,
        axis: int | None = None,
        short: bool = False,
        background: Literal[True],
    ) -> KvJob: ...
    @overload
    def get(
        self,
        keys: Iterable[bytes],
        out: _Array,
        slots: _Integers | None = None,
        *,
        axis: int | None = None,
        short: bool = False,
        background: Literal[False] = False,
    ) -> list[bool]: ...
    @overload
    def get(
        self,
        keys: Iterable[bytes],
        out: _Array,
        slots: _Integers | None = None,
        *,
        axis: int | None = None,
        short: bool = False,
        background: Literal[True],
    ) -> KvJob: ...
    def put_async(
        self,
        keys: Iterable[bytes],
        blocks: _Array,
        slots: _Integers | None = None,
        stream: _Stream = None,
        *,
        axis: int | None = None,
        short: bool = False,
    ) -> KvJob: ...
    def get_async(
        self,
        keys: Iterable[bytes],
        out: _Array,
        slots: _Integers | None = None,
        stream: _Stream = None,
        *,
        axis: int | None = None,
        short: bool = False,
    ) -> KvJob: ...
    def longest_prefix(self, keys: Iterable[bytes]) -> int: ...
    def hold(self, keys: Iterable[bytes]) -> Hold: ...
    def remove(self, keys: Iterable[bytes]) -> None: ...
    def pager(
        self,
        device: Any = None,
        *,
        cache: _Size | None = None,
        line: _Size | None = None,
        deadline: float | None = None,
    ) -> Pager: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...
    def receipt(self) -> Receipt: ...
    def stats(self) -> dict[str, int]: ...
    def __contains__(self, key: bytes, /) -> bool: ...
    def __len__(self) -> int: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Hold:
    @property
    def found(self) -> list[bool]: ...
    def release(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class KvJob:
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> list[bool]: ...

@final
class Pager:
    @property
    def handle(self) -> int: ...
    def pin(self, keys: Iterable[bytes]) -> list[int]: ...
    def unpin(self, keys: Iterable[bytes]) -> None: ...
    def check(self) -> None: ...
    def receipt(self) -> Receipt: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@disjoint_base
class Receipt:
    @property
    def bytes(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    @property
    def routes(self) -> dict[str, int]: ...
    def to_dict(self) -> dict[str, Any]: ...
    def to_json(self) -> str: ...
    @staticmethod
    def from_json(text: str) -> Receipt: ...
    def __getattr__(self, name: str, /) -> Any: ...

@final
class Policy:
    def __new__(cls, rules: _Policy) -> Self: ...
    @staticmethod
    def from_toml(text: str) -> Policy: ...
    def judge(self, receipt: Receipt) -> Receipt: ...

class Excluded(RuntimeError):
    receipt: Receipt

class Flagged(UserWarning): ...

@final
class Job:
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> Receipt: ...

@final
class File:
    @property
    def name(self) -> str: ...
    @property
    def mode(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def progress(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    @overload
    def read_into(
        self, buf: _Array, offset: int = 0, *, partial: bool = False, background: Literal[False] = False
    ) -> Receipt: ...
    @overload
    def read_into(self, buf: _Array, offset: int = 0, *, partial: bool = False, background: Literal[True]) -> Job: ...
    @overload
    def write(self, buf: _Array, offset: int = 0, *, background: Literal[False] = False) -> Receipt: ...
    @overload
    def write(self, buf: _Array, offset: int = 0, *, background: Literal[True]) -> Job: ...
    @overload
    def read_ranges(
        self,
        buf: _Array,
        file_offsets: _Integers,
        buf_offsets: _Integers,
        sizes: _Integers,
        *,
        background: Literal[False] = False,
    ) -> Receipt: ...
    @overload
    def read_ranges(
        self,
        buf: _Array,
        file_offsets: _Integers,
        buf_offsets: _Integers,
        sizes: _Integers,
        *,
        background: Literal[True],
    ) -> Job: ...
    @overload
    def write_ranges(
        self,
        buf: _Array,
        file_offsets: _Integers,
        buf_offsets: _Integers,
        sizes: _Integers,
        *,
        background: Literal[False] = False,
    ) -> Receipt: ...
    @overload
    def write_ranges(
        self,
        buf: _Array,
        file_offsets: _Integers,
        buf_offsets: _Integers,
        sizes: _Integers,
        *,
        background: Literal[True],
    ) -> Job: ...
    def read_into_async(self, buf: _Array, offset: int = 0, stream: _Stream = None) -> Job: ...
    def write_async(self, buf: _Array, offset: int = 0, stream: _Stream = None) -> Job: ...
    def read_ranges_async(
        self, buf: _Array, file_offsets: _Integers, buf_offsets: _Integers, sizes: _Integers, stream: _Stream = None
    ) -> Job: ...
    def write_ranges_async(
        self, buf: _Array, file_offsets: _Integers, buf_offsets: _Integers, sizes: _Integers, stream: _Stream = None
    ) -> Job: ...
    def sync(self) -> None: ...
    def _avoid_cufile(self) -> None: ...
    def release(self) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class TableOpener:
    def __new__(
        cls,
        *,
        device: str,
        cache: _Size,
        line: _Size | None,
        deadline: float | None,
        route: str,
        policy: _Policy | None,
        mode: str,
        pinned: _Size | None,
        row_bytes: _Size | None,
        dtype: str | None,
        shape: Sequence[int] | None,
        offset: _Size | None,
        tensor: str | None,
        storage_options: _StorageOptions,
    ) -> Self: ...
    def may_start_cuda(self) -> bool: ...
    def facts_of(self, paths: Sequence[str]) -> tuple[list[int], str, int]: ...
    def open(self, paths: Sequence[str]) -> Table: ...
    @staticmethod
    def create_file(path: _Path, dtype: str, shape: Sequence[int]) -> None: ...

@final
class Table:
    @property
    def facts(self) -> tuple[list[int], str, int]: ...
    @property
    def device(self) -> str: ...
    @property
    def closed(self) -> bool: ...
    def gather(self, ids: _Array, out: _Array, padding_id: int | None) -> None: ...
    def gather_one(self, id: int, out: _Array) -> None: ...
    def scatter(self, ids: _Array, rows: _Array, padding_id: int | None) -> Receipt: ...
    def transfer_async(
        self, ids: _Array, rows: _Array, padding_id: int | None, scatter: bool, stream: _Stream
    ) -> None: ...
    def prefetch(self, ids: _Array, padding_id: int | None) -> None: ...
    def flush(self) -> None: ...
    def invalidate(self) -> None: ...
    def check(self) -> None: ...
    def receipt(self) -> Receipt: ...
    def close_unattended(self) -> None: ...
    def close(self) -> None: ...

# k, the complexity and the beam's width.
_Effort: TypeAlias = tuple[int, int, int]

@final
class VectorIndex:
    def __new__(
        cls,
        prefix: _Path,
        *,
        device: str,
        cache: _Size,
        metric: str | None,
        dtype: str | None,
        route: str,
        policy: _Policy | None,
        pinned: _Size | None,
        line: _Size | None,
        deadline: float | None,
        storage_options: _StorageOptions,
    ) -> Self: ...
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def metric(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def closed(self) -> bool: ...
    @staticmethod
    def check(effort: _Effort) -> None: ...
    def search_into(
        self, queries: _Array, dtype: str, width: int, effort: _Effort, ids: _Array, distances: _Array
    ) -> None: ...
    def search_file(self, path: _Path, effort: _Effort) -> tuple[bytearray, bytearray]: ...
    def warn_if_flagged(self) -> None: ...
    def search_from_host(self, queries: _Array, effort: _Effort) -> tuple[bytearray, bytearray]: ...
    def receipt(self) -> Receipt: ...
    def close(self) -> None: ...

@final
class Volume:
    def __new__(
        cls,
        paths: Sequence[_Path],
        *,
        device: str,
        cache: _Size,
        line: _Size,
        route: str,
        policy: _Policy | None,
        mode: str,
        pinned: _Size | None,
        deadline: float | None,
        stripe: _Size,
        queues: int | None,
        queue_depth: int | None,
        threads: int | None,
        storage_options: _StorageOptions,
    ) -> Self: ...
    @property
    def handle(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def line(self) -> int: ...
    @property
    def cache_bytes(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def closed(self) -> bool: ...
    def probe(self, pattern: str, reads: int, block: int, seed: int, file: str | None = None) -> Receipt: ...
    def check(self) -> None: ...
    def flush(self) -> None: ...
    def invalidate(self) -> None: ...
    def abort(self) -> None: ...
    def receipt(self) -> Receipt: ...
    def close_unattended(self) -> None: ...
    def close(self) -> None: ...
