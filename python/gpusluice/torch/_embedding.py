"""A frozen embedding whose weights stay in their file."""

import os
from typing import Any, Self

import torch

from gpusluice._table import Table


class Embedding(torch.nn.Module):  # type: ignore[misc]
    """Stands in for `torch.nn.Embedding.from_pretrained(weights)`, without the weights in memory.

    `table` is a Table of two dimensions, or the path of one, which is opened with `options`. The rows arrive on the
    device of the ids, in the table's dtype until the module is cast to another. It has no parameters, and adds nothing
    to a state dict. As in torch, the row of `padding_idx` is given as it is stored.
    """

    def __init__(
        self, table: Table | str | bytes | os.PathLike[str], padding_idx: int | None = None, **options: Any
    ) -> None:
        super().__init__()
        self._owns_table = not isinstance(table, Table)
        if options and not self._owns_table:
            raise TypeError(f"the table is open already, so it cannot take {', '.join(options)}")
        self.table = table if isinstance(table, Table) else Table(table, **options)
        try:
            self._stored_dtype = _checked_dtype(self.table, padding_idx)
        except ValueError:
            self.close()
            raise
        self.num_embeddings, self.embedding_dim = self.table.shape
        self.padding_idx = None if padding_idx is None else padding_idx % self.num_embeddings
        # `half()` and `to(dtype)` cast this, as they would the weights.
        self.register_buffer("_like", torch.empty(0, dtype=self._stored_dtype), persistent=False)

    def forward(self, input: Any) -> Any:
        """The rows of the ids in `input`. An id out of range raises IndexError, or in a CUDA graph `table.check()`."""
        if input.is_cuda and torch.cuda.is_current_stream_capturing():
            rows = input.new_empty((*input.shape, self.embedding_dim), dtype=self._stored_dtype)
            self.table.gather_async(input.contiguous(), rows)
        else:
            rows = self.table[input]
        return rows.to(self._like.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, file={self.table.name!r}"

    def close(self) -> None:
        """Closes the table, if it opened that itself."""
        if self._owns_table:
            self.table.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _checked_dtype(table: Table, padding_idx: int | None) -> Any:
    if len(table.shape) != 2:
        raise ValueError(f"{table.name}: an embedding has two dimensions, and this has the shape {table.shape}")
    if padding_idx is not None and not -len(table) <= padding_idx < len(table):
        raise ValueError(f"{table.name}: padding_idx is {padding_idx}, and there are {len(table)} rows")
    if not isinstance(dtype := getattr(torch, table.dtype.name, None), torch.dtype):
        raise ValueError(f"{table.name}: torch has no dtype {table.dtype}")
    return dtype
