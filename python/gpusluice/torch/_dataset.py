"""A data set whose samples are the rows of Tables."""

from collections.abc import Sequence
from typing import Any

import torch

from gpusluice._frameworks import is_array_of_numbers
from gpusluice._table import Table


class Dataset(torch.utils.data.Dataset):  # type: ignore[misc]
    """Stands in for `TensorDataset`. A DataLoader gets a batch by one gather from each table.

    Each of `tables` is a Table, an array in memory, or what `Table` takes, which is opened with `options`. With one
    table a sample is its row, and with several a tuple. Rows are on a table's device, which for "auto" in a loader's
    worker is the CPU.
    """

    def __init__(self, *tables: Any, **options: Any) -> None:
        self.tables = [_opened(table, options) for table in tables]
        if len({len(table) for table in self.tables}) != 1:
            names = (table.name if isinstance(table, Table) else "an array" for table in self.tables)
            lengths = ", ".join(f"{name} has {len(table)}" for name, table in zip(names, self.tables, strict=True))
            raise ValueError(f"a data set needs one table or more, with equally many rows: {lengths}")

    def __len__(self) -> int:
        return len(self.tables[0])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            raise TypeError("a data set takes one index, for its samples")
        return self._samples([rows] for rows in self._gather(index))[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        # A DataLoader calls only this, so it must not pass by the transform of a subclass's `__getitem__`.
        kind = type(self)
        if kind.__getitem__ is not Dataset.__getitem__ and kind.__getitems__ is Dataset.__getitems__:
            return [self[index] for index in indices]
        return self._samples(rows.unbind() for rows in self._gather(indices))

    def _gather(self, indices: Any) -> list[Any]:
        if isinstance(indices, slice):
            indices = range(*indices.indices(len(self)))
        ids = torch.as_tensor(indices, device="cpu")
        if ids.dtype == torch.bool:
            if ids.shape != (len(self),):
                raise IndexError(f"a mask of the shape {tuple(ids.shape)} does not fit {len(self)} samples")
            ids = ids.nonzero()[:, 0]
        elif ids.numel() and (ids.is_floating_point() or ids.is_complex()):
            raise IndexError(f"indices are integers, and these are {ids.dtype}")
        ids = ids.long()
        ids = torch.where((-len(self) <= ids) & (ids < 0), ids + len(self), ids)
        return [table[ids.to(table.device)] for table in self.tables]

    def _samples(self, columns: Any) -> Sequence[Any]:
        return list(next(columns)) if len(self.tables) == 1 else list(zip(*columns, strict=True))


def _opened(table: Any, options: dict[str, Any]) -> Any:
    if isinstance(table, Table):
        return table
    return torch.as_tensor(table) if is_array_of_numbers(table) else Table(table, **options)
