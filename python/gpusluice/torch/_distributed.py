"""Storage for `torch.distributed.checkpoint`.

Each rank writes one safetensors file, under a name that no other save uses. The coordinator then replaces torch's
`.metadata`, which says where each chunk is, so a folder holds the old checkpoint or the new one at every moment.
"""

import io
import os
import pickle
import re
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import LoadItemType, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from gpusluice import _native, checkpoint

# Opens every entry of `.metadata` that is ours. The entries are plain tuples, so that torch alone can unpickle them.
FORMAT, VERSION = "gpusluice", 1
DATA_FILE = re.compile(r"__(\d+)_([0-9a-f]{32})\.safetensors")


def _storable(tensor: Any) -> Any:
    """safetensors has one complex type. The others are stored as pairs of reals."""
    is_foreign = tensor.is_complex() and tensor.dtype != torch.complex64
    return torch.view_as_real(tensor.detach().resolve_conj()) if is_foreign else tensor.detach()


def _done(value: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(value)
    return future


class _Accounts:
    """The settings that a reader and a writer share, and the receipt of one rank."""

    def __init__(self, receipts: str | os.PathLike[str] | None, **settings: Any) -> None:
        _native.Settings(**settings)  # Refuses a wrong setting now, and not in the middle of a collective.
        self.settings, self.folder = settings, receipts
        self.rank = 0
        self.last: _native.Receipt | None = None

    def start(self, rank: int | None) -> None:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.rank = rank if rank is not None else torch.distributed.get_rank() if is_distributed else 0
        self.last = None

    def enter(self, work: str, receipt: _native.Receipt) -> None:
        self.last = receipt
        if self.folder is not None:
            os.makedirs(self.folder, exist_ok=True)
            _native.save_bytes(Path(self.folder, f"{work}-rank-{self.rank}.json"), f"{receipt.to_json()}\n".encode())

    def receipt(self) -> _native.Receipt:
        if self.last is None:
            raise ValueError("there is no receipt: this rank has moved no data yet")
        return self.last


class StorageWriter(dcp.StorageWriter):  # type: ignore[misc]
    """For `torch.distributed.checkpoint.save`. With `receipts`, each rank also saves its receipt in that folder."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = True,
        receipts: str | os.PathLike[str] | None = None,
        route: str = "auto",
        policy: Any = None,
        pinned: int | str | None = None,
        threads: int | None = None,
    ) -> None:
        self.overwrite = overwrite
        self._accounts = _Accounts(receipts, route=route, policy=policy, pinned=pinned, threads=threads)
        self._is_alone = False
        self.path = Path(path)
        self.reset()

    def receipt(self) -> _native.Receipt:
        """This rank's receipt for the last save."""
        return self._accounts.receipt()

    @property
    def checkpoint_id(self) -> Path:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(checkpoint_id or self.path)
        self._save_id = uuid.uuid4().hex

    def storage_meta(self) -> Any:
        return StorageMeta(checkpoint_id=self.path, save_id=self._save_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._accounts.start(kwargs.get("rank"))
        # Without collectives every rank is the coordinator of a checkpoint of its own.
        self._is_alone = not kwargs.get("use_collectives", True)
        self._metadata = self.path / (f"__{self._accounts.rank}.metadata" if self._is_alone else ".metadata")
        self.reset()

    def prepare_local_plan(self, plan: Any) -> Any:
        if not self.overwrite and self._metadata.exists():
            raise FileExistsError(f"{self.path} holds a checkpoint, and overwrite is false")
        self.path.mkdir(parents=True, exist_ok=True)
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        file, tensors, results = f"__{self._accounts.rank}_{self._save_id}.safetensors", {}, []
        for item in plan.items:
            data, name = planner.resolve_data(item), item.index.fqn
            if item.type == WriteItemType.BYTE_IO:
                tensor = torch.frombuffer(data.getbuffer(), dtype=torch.uint8)
            else:
                tensor = _storable(data)
            name += "".join(f"@{offset}" for offset in item.index.offset or ())
            while name in tensors or name == "__metadata__":
                name += "'"
            tensors[name] = tensor
            results.append(WriteResult(item.index, tensor.nbytes, (FORMAT, VERSION, file, name)))
        receipt = checkpoint.save_file(tensors, self.path / file, {"format": "pt"}, **self._accounts.settings)
        self._accounts.enter("save", receipt)
        return _done(results)

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        metadata.storage_data = {result.index: result.storage_data for own in results for result in own}
        metadata.storage_meta = self.storage_meta()
        _native.save_bytes(self._metadata, pickle.dumps(metadata))
        used = {file for _, _, file, _ in metadata.storage_data.values()}
        for path in self.path.iterdir():
            match = DATA_FILE.fullmatch(path.name)
            if match and path.name not in used and not (self._is_alone and int(match[1]) != self._accounts.rank):
                path.unlink(missing_ok=True)


class StorageReader(dcp.FileSystemReader):  # type: ignore[misc]
    """For `torch.distributed.checkpoint.load`. With `receipts`, each rank also saves its receipt in that folder.

    A checkpoint of torch's own writer is left to torch's own reader, and has no receipt.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        receipts: str | os.PathLike[str] | None = None,
        route: str = "auto",
        policy: Any = None,
        pinned: int | str | None = None,
        threads: int | None = None,
    ) -> None:
        super().__init__(path)
        self._accounts = _Accounts(receipts, route=route, policy=policy, pinned=pinned, threads=threads)

    def receipt(self) -> _native.Receipt:
        """This rank's receipt for the last load."""
        return self._accounts.receipt()

    def read_data(self, plan: Any, planner: Any) -> Any:
        self._accounts.start(getattr(self, "rank", None))
        settings, by_file, theirs = self._accounts.settings, defaultdict(list), []
        for item in plan.items:
            entry = self.storage_data[item.storage_index]
            if not isinstance(entry, tuple):
                theirs.append(item)
            elif entry[:2] == (FORMAT, VERSION) and DATA_FILE.fullmatch(entry[2]):
                by_file[entry[2]].append((entry[3], item))
            else:
                raise ValueError(f"{self.path}: this release cannot read the entry {entry}; a later one may")
        if theirs and (settings["policy"] is not None or settings["route"] != "auto"):
            raise ValueError(f"{self.path} was saved by torch's writer, and can be read under no route or policy")
        if theirs:
            return super().read_data(plan, planner)
        receipts = [self._read_file(Path(self.path, file), items, planner) for file, items in by_file.items()]
        self._accounts.enter("load", _native.merge_receipts(receipts))
        return _done(None)

    def _read_file(self, path: Path, items: list[tuple[str, Any]], planner: Any) -> _native.Receipt:
        with checkpoint.open(path, "cpu", "numpy", **self._accounts.settings) as stored:
            objects = [(name, item) for name, item in items if item.type == LoadItemType.BYTE_IO]
            pickles = stored.load(name for name, _ in objects)
            for name, item in objects:
                planner.load_bytes(item, io.BytesIO(pickles[name]))

            tensors = [(name, item, planner.resolve_tensor(item)) for name, item in items if name not in pickles]
            parts = []
            for name, item, to in tensors:
                box = zip(item.storage_offsets, item.lengths, strict=True)
                parts.append((name, tuple(slice(start, start + length) for start, length in box), _storable(to)))
            stored.load_parts(parts, cast=True)
            for _, item, to in tensors:
                planner.commit_tensor(item, to)
            return stored.receipt()
