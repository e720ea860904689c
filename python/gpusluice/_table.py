"""Rows of a table in a file, gathered by id."""

import os
from collections.abc import Sequence
from typing import Any, Self

from gpusluice import _frameworks, _native


class Table:
    """A .npy file, or a raw one described by `row_bytes`, or by `dtype` and `shape`.

    `device` is where the gathering runs. For a .npy file, a `dtype` of the same width replaces the header's, which
    cannot name bfloat16. `offset` is where a raw file's first row starts.
    """

    def __init__(
        self,
        path: str | bytes | os.PathLike[str] | os.PathLike[bytes],
        *,
        device: Any = "auto",
        cache: int | str = "1GiB",
        route: str = "auto",
        mode: str = "r",
        pinned: int | str | None = None,
        row_bytes: int | str | None = None,
        dtype: Any = None,
        shape: Sequence[int] | int | None = None,
        offset: int | str | None = None,
    ) -> None:
        self._name = os.fsdecode(path)
        self._table = _native.Table(
            path,
            device=_frameworks.device_name(device),
            cache=cache,
            route=route,
            mode=mode,
            pinned=pinned,
            row_bytes=row_bytes,
            dtype=None if dtype is None else _frameworks.dtype_name(dtype),
            shape=[shape] if isinstance(shape, int) else shape,
            offset=offset,
        )
        self._shape = tuple(self._table.shape)
        self._dtype = self._table.dtype

    @property
    def name(self) -> str:
        """The path that was opened."""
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
        return self._table.row_bytes

    @property
    def device(self) -> str:
        """Where the gathering runs: `cpu` or `cuda:N`."""
        return self._table.device

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._table.closed

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, ids: Any) -> Any:
        if isinstance(ids, tuple):
            raise TypeError("a table takes one index, for its rows: write table[ids][..., columns]")
        return self.gather(ids)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """One gather, where numpy would otherwise ask for each row in turn."""
        if copy is False:
            raise ValueError("a table's rows are always copied")
        return self[:].astype(dtype or self.dtype, copy=False)

    def gather(self, ids: Any, out: Any = None, *, padding_id: int | None = None) -> Any:
        """The rows that `ids` name, in `out` or else in a new array of the framework and device of `ids`.

        An id that is negative or too large raises IndexError, except that `padding_id` gives a row of zeros.
        """
        if isinstance(ids, slice):
            ids = range(*ids.indices(len(self)))
        if not _frameworks.is_foreign(ids):
            ids = _frameworks.contiguous_ids(ids)
            if out is None:
                out = _frameworks.empty_beside(ids, (*ids.shape, *self._shape[1:]), self._dtype)
        elif out is None:
            if not hasattr(ids, "__array_namespace__"):
                raise TypeError(f"cannot make an array like {type(ids).__name__}: pass out=")
            # Such arrays may be immutable, so the rows reach them through the host.
            rows = self.gather(ids.__array__(), padding_id=padding_id)
            return ids.__array_namespace__().asarray(rows, device=ids.device)
        self._require_dtype(out)
        self._table.gather(ids, out, padding_id)
        return out

    def gather_async(self, ids: Any, out: Any, stream: Any = None, *, padding_id: int | None = None) -> None:
        """Queues a gather on `stream`, by default the current one of `out`'s framework, and returns at once.

        `ids` are contiguous int32 or int64, and both arrays are on the table's device. `check` raises its errors.
        """
        self._require_dtype(out)
        self._table.gather_async(ids, out, padding_id, stream)

    def _require_dtype(self, out: Any) -> None:
        """Rows are copied, never converted, so only plain bytes may stand in for their type."""
        given = _frameworks.dtype_name(getattr(out, "dtype", "uint8"))
        if given not in (self._dtype, "uint8") and self._dtype != "uint8" and given != str(self.dtype):
            raise ValueError(f"{self._name}: out has the dtype {given}, and the table {self._dtype}")

    def check(self) -> None:
        """Raises the first error of work that was not waited for."""
        self._table.check()

    def receipt(self) -> _native.Receipt:
        """The receipt of everything that it has done so far."""
        return self._table.receipt()

    def close(self) -> None:
        """Waits for its work, raises what `check` would, and unpins the file. Closing again does nothing."""
        self._table.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gpusluice.Table {self._name!r} shape={self._shape} dtype={self._dtype} device={self.device}>"
