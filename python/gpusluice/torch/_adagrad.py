"""Row-wise Adagrad's state, in a file beside the weights. docs/features.md has its format."""

import os
import zlib
from typing import Any
from urllib.parse import quote

import torch

from gpusluice._table import STATE_ENDING, Table, is_grant

VERSION = 1
# The numbers that follow the sums.
MARK_LENGTH = 4
# float32 holds every whole number below this.
EXACT = 1 << 24
# The checksum in the file while the weights or the sums have steps that are not durable. No row has it.
UNFLUSHED = -1


class AdagradState:
    """Each row's sum of squared gradients, from an earlier run on the same weights if there was one.

    It knows its weights by a mark: the id and the checksum of one row that training has changed.
    """

    def __init__(self, weights: Table, resume: bool) -> None:
        self._weights, self._marked_row, self.sums = weights, 0, _open_sums(weights)
        self._has_trained = self._has_unflushed_steps = False
        try:
            self._mark_ids = torch.arange(len(weights), len(self.sums), device="cpu")
            self._check_mark(resume)
        except BaseException:
            self.sums.close()
            raise

    def _check_mark(self, resume: bool) -> None:
        version, high, low, checksum = self.sums[self._mark_ids].tolist()
        if version == 0:
            return
        if version != VERSION or not 0 <= high * EXACT + low < len(self._weights):
            raise ValueError(f"{self.sums.name}: it is not version {VERSION} of Adagrad's state")
        self._marked_row = int(high * EXACT + low)
        if not resume and checksum != self._checksum():
            raise ValueError(
                f"{self.sums.name}: Adagrad's state does not match {self._weights.name}, which has been changed or "
                "whose training was killed; delete the state to start afresh, or pass resume=True to use it"
            )

    def _checksum(self) -> int:
        row = self._weights[torch.tensor([self._marked_row], device="cpu")]
        return zlib.crc32(bytes(row.view(torch.uint8).flatten().tolist())) % EXACT

    def _write_mark(self, checksum: int) -> None:
        mark = [VERSION, *divmod(self._marked_row, EXACT), checksum]
        self.sums[self._mark_ids] = torch.tensor(mark, dtype=torch.float32, device="cpu")

    def step(self, ids: Any, sums: Any, rows: Any, is_changed: Any) -> None:
        """Stores new sums and new rows of the weights. Until a flush, the mark on disk says UNFLUSHED."""
        if not self._has_unflushed_steps:
            self._write_mark(UNFLUSHED)
            self.sums.flush()
            self._has_trained = self._has_unflushed_steps = True
        self._weights[ids] = rows
        self.sums[ids] = sums
        if len(ids) and (row := int(ids.where(is_changed, -1).max())) >= 0:
            self._marked_row = row
        self._write_mark(self._checksum())

    def flush(self) -> None:
        """Flushes the weights too. The mark is taken again, since the program may have changed rows after a step."""
        self._weights.flush()
        if self._has_trained:
            self._write_mark(self._checksum())
        self.sums.flush()
        self._has_unflushed_steps = False

    def close(self) -> None:
        try:
            if not (self.sums.closed or self._weights.closed):
                self.flush()
        finally:
            self.sums.close()


def _open_sums(weights: Table) -> Table:
    place, tensor = weights._places[0].url, weights._options["tensor"]
    if is_grant(place):
        raise ValueError(f"{weights.name}: a grant has no folder for Adagrad's state")
    path = place + ("" if tensor is None else f".{quote(tensor, safe='')}") + STATE_ENDING
    options = {"shape": len(weights) + MARK_LENGTH, "dtype": "float32", "device": weights._options["device"]}
    if not os.path.lexists(path):
        return Table.create(path, **options)
    try:
        return Table(path, mode="r+", **options)
    except ValueError as error:
        problem = f"{error}. It should be Adagrad's state of {weights.name}; delete it to start afresh"
        raise ValueError(problem) from None
