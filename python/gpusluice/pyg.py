"""A feature store for PyTorch Geometric whose features stay in files. Importing this imports torch_geometric."""

import os
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch_geometric.data
from torch_geometric.data import TensorAttr

from gpusluice._frameworks import in_loader_worker
from gpusluice._table import Table

__all__ = ["FeatureStore"]

# A node or edge type, or None in a graph of one type; and an attribute's name.
_Key = tuple[Any, str]


class FeatureStore(torch_geometric.data.FeatureStore):  # type: ignore[misc]
    """Features by name, as in `{"x": "x.npy"}`, or by type and name, as in `{("paper", "x"): "x.npy"}`.

    A feature is a Table, the path of one, which is opened with `options`, or an array in memory. A table's rows arrive
    on its device, except in a loader's worker process: that gathers on the CPU, and so never starts CUDA.
    """

    def __init__(self, features: Mapping[str | _Key, Any] | None = None, **options: Any) -> None:
        super().__init__()
        self._options = options
        self._features: dict[_Key, Any] = {}
        self._owned: dict[_Key, Table] = {}
        self._for_workers: dict[_Key, Table] = {}
        for key, feature in (features or {}).items():
            group, name = (None, key) if isinstance(key, str) else key
            self.put_tensor(feature, group_name=group, attr_name=name, index=None)

    def table(self, attr_name: str, group_name: Any = None) -> Table:
        """The table behind a feature, for its receipt."""
        feature = self._features[group_name, attr_name]
        if not isinstance(feature, Table):
            raise TypeError(f"the feature {attr_name!r} is in memory")
        return feature

    def _put_tensor(self, tensor: Any, attr: TensorAttr) -> bool:
        if attr.index is not None:
            raise ValueError(f"the feature {attr.attr_name!r} can only be replaced whole: pass index=None")
        key = (attr.group_name, attr.attr_name)
        if tensor is self._features.get(key):
            return True
        is_path = isinstance(tensor, str | bytes | os.PathLike)
        feature = Table(tensor, **self._options) if is_path else tensor
        feature = feature if isinstance(feature, Table) else torch.as_tensor(feature)
        self._remove_tensor(attr)
        self._features[key] = feature
        if is_path:
            self._owned[key] = feature
        return True

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """Replaces a feature. PyG's own would remove the old one even where the new one is refused."""
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _remove_tensor(self, attr: TensorAttr) -> bool:
        key = (attr.group_name, attr.attr_name)
        for tables in (self._owned, self._for_workers):
            if key in tables:
                tables.pop(key).close()
        return self._features.pop(key, None) is not None

    def _get_tensor(self, attr: TensorAttr) -> Any:
        key = (attr.group_name, attr.attr_name)
        if key not in self._features:
            raise KeyError(f"there is no feature {key}; the store has {list(self._features)}")
        feature = self._features[key]
        if not isinstance(feature, Table):
            return feature if attr.index is None else feature[attr.index]
        if in_loader_worker():
            if key not in self._for_workers:
                self._for_workers[key] = feature._on_host()
            feature = self._for_workers[key]
        return feature[_ids(attr.index, len(feature)).to(feature.device)]

    def _multi_get_tensor(self, attrs: list[TensorAttr]) -> list[Any]:
        """A loader asks for every feature of a type with the same ids, which then cross to the GPU once."""
        if in_loader_worker():
            return [self._get_tensor(attr) for attr in attrs]
        moved: dict[tuple[int, str], Any] = {}
        rows = []
        for attr in attrs:
            feature, index = self._features.get((attr.group_name, attr.attr_name)), attr.index
            if isinstance(feature, Table) and isinstance(index, torch.Tensor):
                place = (id(index), feature.device)
                if place not in moved:
                    moved[place] = index.to(feature.device)
                index = moved[place]
            rows.append(self._get_tensor(TensorAttr(attr.group_name, attr.attr_name, index)))
        return rows

    def _get_tensor_size(self, attr: TensorAttr) -> tuple[int, ...] | None:
        feature = self._features.get((attr.group_name, attr.attr_name))
        if feature is None:
            return None
        rows = feature.shape[:1] if attr.index is None else _ids(attr.index, len(feature)).shape
        return (*rows, *feature.shape[1:])

    def get_all_tensor_attrs(self) -> list[TensorAttr]:
        """New ones each time, since loaders write their ids into them."""
        return [TensorAttr(group_name=group, attr_name=name) for group, name in self._features]

    def close(self) -> None:
        """Closes the tables that it opened itself."""
        for table in (*self._owned.values(), *self._for_workers.values()):
            table.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _ids(index: Any, rows: int) -> Any:
    """Whatever PyG takes for an index, as a tensor of ids."""
    if index is None or isinstance(index, slice):
        chosen = range(rows)[index or slice(None)]
        return chosen.start + chosen.step * torch.arange(len(chosen))
    ids = torch.as_tensor(index)
    if ids.dtype != torch.bool:
        return ids if ids.numel() else ids.long()
    if ids.shape != (rows,):
        raise IndexError(f"a mask of the shape {tuple(ids.shape)} cannot pick from {rows} rows")
    return ids.nonzero().view(-1)
