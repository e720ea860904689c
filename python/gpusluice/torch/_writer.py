"""`StorageWriter`: torch's own format, with the tensors' bytes written by gpusluice."""

import itertools
import os
import pickle
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from gpusluice import _native
from gpusluice._remote import StorageOptions
from gpusluice.torch import _archives, _snapshot
from gpusluice.torch._archives import Chunk
from gpusluice.torch._folder import METADATA, Accounts, Save, done, is_checkpoint_id
from gpusluice.torch._places import folder_at, moved

# A tensor of this length starts on a page, so that the drive takes all of it directly.
ALIGNED_FROM, PAGE = 256 << 10, 4096


class StorageWriter(dcp.StorageWriter):  # type: ignore[misc]
    """For `torch.distributed.checkpoint.save` and `async_save`. With `receipts`, each rank saves its receipts there."""

    # With `stage`, `synchronize_staging` and `close`, these make it torch's AsyncStager.
    _synchronize_after_execute = should_synchronize_after_execute = False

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
        storage_options: StorageOptions = None,
    ) -> None:
        self.overwrite = overwrite
        self._accounts = Accounts(receipts, route=route, policy=policy, pinned=pinned, threads=threads)
        self._folder = folder_at(path, storage_options)
        self._saves: dict[int, Save] = {}

    def receipt(self) -> _native.Receipt:
        """This rank's receipt for the last save."""
        return self._accounts.receipt()

    def stage(self, state_dict: Any) -> Any:
        """Copies the state to host memory that is kept for the next save, of any writer."""
        return _snapshot.snapshot(state_dict, self._folder.scratch)

    def synchronize_staging(self) -> None:
        """`stage` has ended when it returns."""

    def close(self) -> None:
        """Frees the host memory that is kept for snapshots."""
        _native.release_snapshots()

    @property
    def path(self) -> Path | str:
        return self._folder.name

    checkpoint_id = path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_checkpoint_id(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._folder = folder = moved(self._folder, checkpoint_id)
        self._saves[threading.get_ident()] = Save(folder)

    @property
    def _save(self) -> Save:
        """Saves that overlap share a writer, and each makes all its calls on a thread of its own."""
        return self._saves.setdefault(threading.get_ident(), Save(self._folder))

    def storage_meta(self) -> Any:
        return StorageMeta(checkpoint_id=self._save.folder.name, save_id=self._save.id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        _wait_for_earlier_saves()
        self._accounts.start(kwargs.get("rank"))
        # Without collectives every rank is the coordinator of a checkpoint of its own.
        metadata = METADATA if kwargs.get("use_collectives", True) else f"__{self._accounts.rank}{METADATA}"
        self._saves[threading.get_ident()] = Save(self._save.folder, metadata)

    def prepare_local_plan(self, plan: Any) -> Any:
        save = self._save
        if save.metadata != METADATA and save.folder.version(METADATA) is not None:
            raise FileExistsError(
                f"{save.folder.name} holds a checkpoint of all ranks, which would hide this rank's own"
            )
        if not self.overwrite and save.replaced():
            raise FileExistsError(f"{save.folder.name} holds a checkpoint, and overwrite is false")
        save.folder.make()
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        copies = _archives.DenseCopies()
        forms = [_stored_form(item, planner.resolve_data(item), copies) for item in plan.items]
        known = [_snapshot.checksums_of(body) for _, body, _ in forms]
        unknown = [body for (_, body, _), sums in zip(forms, known, strict=True) if sums is None]
        taken = iter(_native.checksums(unknown, _archives.PIECE_BYTES))
        file, parts, results, end = f"__{self._accounts.rank}_{self._save.id}.distcp", [], [], 0
        for item, (head, body, tail), sums in zip(plan.items, forms, known, strict=True):
            start = end + -(end + len(head)) % (PAGE if body.nbytes >= ALIGNED_FROM else 1)
            chunk = Chunk.dense(
                start + len(head), body.dtype, body.shape, next(taken) if sums is None else sums, not head
            )
            end = chunk.offset + body.nbytes + len(tail)
            parts += [(start, head), (chunk.offset, body), (end - len(tail), tail)]
            entry = filesystem._StorageInfo(file, start, end - start)
            setattr(entry, _archives.NOTE, chunk.noted())
            results.append(WriteResult(item.index, end - start, entry))
        folder = self._save.folder
        settings = _native.Settings(**self._accounts.settings, storage_options=folder.storage_options)
        receipt = _native.save_parts(folder.location(file), parts, settings)
        self._accounts.enter("save", receipt, sum(body.nbytes for head, body, _ in forms if not head))
        return done(results)

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        metadata.storage_data = {result.index: result.storage_data for own in results for result in own}
        metadata.storage_meta, metadata.version = self.storage_meta(), getattr(filesystem, "CURRENT_DCP_VERSION", None)
        self._saves.pop(threading.get_ident()).commit(pickle.dumps(metadata))


def _wait_for_earlier_saves() -> None:
    """Otherwise an older save could end last, and the ranks could pair the collectives of two different saves.

    torch tells a writer nothing of a save's end, but `async_save` runs each on a thread that ends with it.
    """
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("AsyncCheckpointExecutor")]
    for thread in itertools.takewhile(lambda thread: thread is not threading.current_thread(), threads):
        # One that is only just starting is a later save's.
        if thread.is_alive():
            thread.join()


def _stored_form(item: Any, data: Any, copies: _archives.DenseCopies) -> tuple[bytes, Any, bytes]:
    """What torch's writer would store: a tensor between the two ends of its archive, or bytes that torch has made."""
    if item.type != WriteItemType.BYTE_IO and _archives.is_plain(data) and data.numel() > 0:
        head, tail = _archives.wrapping(data.dtype, tuple(data.shape))
        return head, copies.of(item.index.fqn, data), tail
    if getattr(data, "layout", None) is torch.sparse_coo:
        # A load into one, also by torch's own reader, would fill a copy and report success.
        raise NotImplementedError(f"{item.index.fqn!r} is a sparse COO tensor; save its to_sparse_csr() or to_dense()")
    packed = data.getvalue() if item.type == WriteItemType.BYTE_IO else _archives.packed(data)
    return b"", torch.frombuffer(bytearray(packed + b"\0"), dtype=torch.uint8)[:-1], b""
