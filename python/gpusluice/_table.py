"""Rows of a table in a file, gathered and scattered by id."""

import copy
import errno
import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, Self, TypeAlias

from gpusluice import _current_gpu, _exit, _frameworks, _native
from gpusluice._remote import Remote, StorageOptions

_Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# Adagrad's state for `weights.npy` is in `weights.npy.adagrad.npy`.
STATE_ENDING = ".adagrad.npy"

# For each of a loader's workers, over a URL.
_WORKER_CACHE = "64MiB"

# `os.getpid` is a system call, and would be a tenth of a short gather.
_process = os.getpid()


def _after_fork() -> None:
    global _process
    _process = os.getpid()


os.register_at_fork(after_in_child=_after_fork)


def _opener(options: dict[str, Any], storage_options: StorageOptions) -> _native.TableOpener:
    device = _current_gpu.resolve(options["device"])
    return _native.TableOpener(**{**options, "device": device}, storage_options=storage_options)


def is_grant(path: str) -> bool:
    return path.lower().startswith("nvme:/")


def _fixed(path: str) -> str:
    """The same file, whatever becomes of the working folder."""
    is_whole = os.path.isabs(path) or is_grant(path) or _native.is_url(path)
    return path if is_whole else os.path.join(os.getcwd(), path)


def _as_sequence(shape: Sequence[int] | int) -> Sequence[int]:
    return list(shape) if isinstance(shape, Iterable) else [shape]


def _one_index(ids: Any) -> Any:
    if isinstance(ids, tuple):
        raise TypeError("a table takes one index, for its rows: write table[ids][..., columns]")
    return ids


def _ends_in_a_row(shape: tuple[int, ...], row: tuple[int, ...]) -> bool:
    """Its last axes may be the row's in another grouping, but not in another order, as HWC is to CHW."""
    for axis in range(len(shape) + 1):
        if math.prod(shape[axis:]) == math.prod(row):
            given, wanted = ([length for length in axes if length != 1] for axes in (shape[axis:], row))
            is_permuted = given != wanted and sorted(given) == sorted(wanted)
            return not is_permuted
    return False


class Table:
    """A .npy file, or a raw one described by `row_bytes`, or by `dtype` and `shape`; or a grant that holds one.

    A list of files gives their rows one after another. With `tensor`, it is that tensor of a safetensors file.

    `device` is where the gathering runs. `dtype` converts nothing: it names the type of a file that has none, or that
    holds bfloat16 or float8 as integers. `offset` is where a raw file's first row starts.

    It creates no CUDA context until it is used. A read-only table pickles as its path and options, and such a copy,
    like a forked child's, opens the file only then too. In a DataLoader's worker the device "auto" is the CPU.
    """

    def __init__(
        self,
        path: _Path | Iterable[_Path],
        *,
        tensor: str | None = None,
        device: Any = "auto",
        cache: int | str = "1GiB",
        line: int | str | None = None,
        deadline: float | None = None,
        route: str = "auto",
        policy: "_native._Policy | None" = None,
        mode: str = "r",
        pinned: int | str | None = None,
        row_bytes: int | str | None = None,
        dtype: Any = None,
        shape: Sequence[int] | int | None = None,
        offset: int | str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if not isinstance(path, Iterable | os.PathLike) or _frameworks.is_array_of_numbers(path):
            raise TypeError(f"a table is opened from a path or a list of paths, not from {type(path).__name__}")
        paths = list(map(os.fsdecode, [path] if isinstance(path, str | bytes | os.PathLike) else path))
        if not paths:
            raise ValueError("a table needs at least one file")
        self._name = _native.name_of(paths[0])
        # Local paths too are kept as a Remote, which refuses to pickle a secret.
        self._places = [Remote(_fixed(it), storage_options) for it in paths]
        self._options: dict[str, Any] = {
            "device": _frameworks.device_name(device),
            "cache": cache,
            "line": line,
            "deadline": deadline,
            "route": route,
            "policy": None if policy is None else _native.Policy(policy),
            "mode": mode,
            "pinned": pinned,
            "row_bytes": row_bytes,
            "dtype": None if dtype is None else _frameworks.dtype_name(dtype),
            "shape": None if shape is None else _as_sequence(shape),
            "offset": offset,
            "tensor": tensor,
        }
        opener = _opener(self._options, storage_options)
        table = None if opener.may_start_cuda() or self._moves_to_host() else opener.open(paths)
        shape, self._dtype, self._row_bytes = table.facts if table else opener.facts_of(paths)
        self._shape = tuple(shape)
        self._closed = False
        # The dtype and shape of the last rows that were checked.
        self._accepted: tuple[Any, Any] = (None, None)
        # By process. A forked child keeps its parent's untouched, since it can neither use nor free it.
        self._opened = {_process: self._kept(table)} if table else {}
        self._opening: dict[int, threading.Lock] = {}

    @classmethod
    def create(cls, path: _Path, shape: Sequence[int] | int, dtype: Any, **options: Any) -> Self:
        """A new .npy file of zeros, open for writing. Its space is set aside, and a file that exists is an error."""
        dtype = _frameworks.dtype_name(dtype)
        if not os.path.lexists(path) and os.path.lexists(state := os.fsdecode(path) + STATE_ENDING):
            problem = "Delete Adagrad's state of an earlier table, which training would resume from"
            raise FileExistsError(errno.EEXIST, problem, state)
        _native.TableOpener.create_file(path, dtype, _as_sequence(shape))
        try:
            return cls(path, dtype=dtype, **{"mode": "r+", **options})
        except BaseException:
            os.unlink(path)
            raise

    @property
    def _table(self) -> _native.Table:
        if _process not in self._opened:
            with self._opening.setdefault(_process, threading.Lock()):
                if _process not in self._opened:
                    self._opened[_process] = self._kept(self._open())
        return self._opened[_process]

    def _open(self) -> _native.Table:
        if self._closed:
            raise ValueError(f"{self._name}: it has been closed")
        options = self._host_options() if self._moves_to_host() else self._options
        table = _opener(options, self._places[0].options).open([place.url for place in self._places])
        if table.facts != (list(self._shape), self._dtype, self._row_bytes):
            table.close()
            raise ValueError(f"{self._name}: its type or shape has changed since the table was first opened")
        return table

    def _kept(self, table: _native.Table) -> _native.Table:
        if self.writable:
            # Dirty lines are in device memory, so they are written back when this is collected, or at exit.
            _exit.close_in_the_end(self, table.close_unattended)
        return table

    def _moves_to_host(self) -> bool:
        return self._options["device"] == "auto" and _frameworks.in_loader_worker()

    def _host_options(self) -> dict[str, Any]:
        """For a loader's workers. Over local files, a cache in each would only repeat the page cache."""
        is_remote = any(_native.is_url(place.url) for place in self._places)
        return {**self._options, "device": "cpu", "cache": _WORKER_CACHE if is_remote else 0}

    def __getstate__(self) -> dict[str, Any]:
        if self.writable:
            raise TypeError(f"{self._name}: a table that is open for writing cannot be copied, since it has one writer")
        return {**self.__dict__, "_opened": {}, "_opening": {}, "_accepted": (None, None)}

    def _on_host(self) -> Self:
        """A copy that gathers on the CPU. It opens when it is first used."""
        twin = copy.copy(self)
        twin._options = self._host_options()
        return twin

    @property
    def name(self) -> str:
        """The path that was opened, or the first."""
        return self._name

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, and then the shape of one."""
        return self._shape

    @property
    def dtype(self) -> Any:
        """The elements' type, as a numpy dtype."""
        return _frameworks.numpy_dtype(self._dtype)

    @property
    def row_bytes(self) -> int:
        """The length of one row."""
        return self._row_bytes

    @property
    def device(self) -> str:
        """Where the gathering runs: `cpu` or `cuda:N`."""
        return self._table.device

    @property
    def writable(self) -> bool:
        """Whether it was opened with the mode "r+"."""
        return "+" in self._options["mode"]

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._closed

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, ids: Any) -> Any:
        if type(ids) is int and 0 <= ids < self._shape[0]:
            self._table.gather_one(ids, row := self._new_row())
            return row
        return self.gather(_one_index(ids))

    @cached_property
    def _new_row(self) -> Callable[[], Any]:
        import numpy

        return partial(numpy.empty, self._shape[1:], self.dtype)

    def __setitem__(self, ids: Any, rows: Any) -> None:
        self.scatter(_one_index(ids), rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """One gather, where numpy would otherwise ask for each row in turn."""
        if copy is False:
            raise ValueError("a table's rows are always copied")
        return self[:].astype(dtype or self.dtype, copy=False)

    def gather(self, ids: Any, out: Any = None, *, padding_id: int | None = None) -> Any:
        """The rows that `ids` name, in `out` or else in a new array of the framework and device of `ids`.

        An id that is negative or too large raises IndexError, except that `padding_id` gives a row of zeros.
        """
        ids = self._ids(ids)
        if out is None and not _frameworks.is_foreign(ids):
            out = _frameworks.empty_beside(ids, (*ids.shape, *self._shape[1:]), self._dtype)
        elif out is None:
            if not hasattr(ids, "__array_namespace__"):
                raise TypeError(f"cannot make an array like {type(ids).__name__}: pass out=")
            # Such arrays may be immutable, so the rows reach them through the host.
            rows = self.gather(ids.__array__(), padding_id=padding_id)
            return ids.__array_namespace__().asarray(rows, device=ids.device)
        else:
            self._require_rows(out)
        self._table.gather(ids, out, padding_id)
        return out

    def gather_async(self, ids: Any, out: Any, stream: Any = None, *, padding_id: int | None = None) -> None:
        """Queues a gather on `stream`, by default the current one of `out`'s framework, and returns at once.

        `ids` are contiguous int32 or int64, and both arrays are on the table's device. `check` raises its errors.
        """
        self._require_rows(out)
        self._table.transfer_async(ids, out, padding_id, False, stream)

    def scatter(self, ids: Any, rows: Any, *, padding_id: int | None = None) -> _native.Receipt:
        """Replaces the rows that `ids` name, in the cache; `flush` makes that durable. It needs the mode "r+".

        Where an id repeats, its last row is kept. Rows whose id is `padding_id` are passed over.
        """
        rows = _frameworks.contiguous_rows(rows, self._dtype)
        self._require_rows(rows)
        return self._table.scatter(self._ids(ids), rows, padding_id)

    def scatter_async(self, ids: Any, rows: Any, stream: Any = None, *, padding_id: int | None = None) -> None:
        """`scatter` in stream order, on the terms of `gather_async`."""
        self._require_rows(rows)
        self._table.transfer_async(ids, rows, padding_id, True, stream)

    def prefetch(self, ids: Any, *, padding_id: int | None = None) -> None:
        """Checks the ids, starts to bring their rows into the cache, and returns."""
        self._table.prefetch(self._ids(ids), padding_id)

    def _ids(self, ids: Any) -> Any:
        if isinstance(ids, slice):
            ids = range(*ids.indices(len(self)))
        return ids if _frameworks.is_foreign(ids) else _frameworks.contiguous_ids(ids)

    def _require_rows(self, rows: Any) -> None:
        """Rows are copied, never converted, so only plain bytes may stand in for their type."""
        dtype, shape = getattr(rows, "dtype", "uint8"), getattr(rows, "shape", ())
        accepted_dtype, accepted_shape = self._accepted
        if dtype is not accepted_dtype or shape != accepted_shape:
            self._require_dtype_and_shape(_frameworks.dtype_name(dtype), tuple(shape))
            self._accepted = dtype, shape

    def _require_dtype_and_shape(self, given: str, shape: tuple[int, ...]) -> None:
        if given != self._dtype:
            if "uint8" in (given, self._dtype):
                return
            if given != str(self.dtype):
                raise ValueError(f"{self._name}: the array has the dtype {given}, and the table {self._dtype}")
        row = self._shape[1:]
        if len(shape) > 1 and not _ends_in_a_row(shape, row):
            raise ValueError(f"{self._name}: an array of the shape {shape} does not hold rows of the shape {row}")

    def check(self) -> None:
        """Raises the first error of work that was not waited for."""
        self._table.check()

    def flush(self) -> None:
        """Waits for the device, makes every scatter durable, and then checks."""
        self._table.flush()

    def invalidate(self) -> None:
        """Flushes, empties the cache and starts afresh from the file, after something else has changed it."""
        self._table.invalidate()

    def receipt(self) -> _native.Receipt:
        """The receipt of everything that it has done so far."""
        return self._table.receipt()

    def close(self) -> None:
        """Flushes, raises what `check` would, and frees and unpins everything. Closing again does nothing."""
        table = self._opened.get(_process)
        try:
            if table:
                table.close()
        finally:
            # Ctrl-C leaves it open, with its dirty lines.
            self._closed = not table or table.closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<gpusluice.Table {self._name!r} shape={self._shape} dtype={self._dtype} device={self._options['device']}>"
        )
