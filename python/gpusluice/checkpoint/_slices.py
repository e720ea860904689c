"""Parts of a tensor, as users name them."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

Bounds = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Shard:
    """A rank's part along `dim`, as `torch.chunk` deals it: where it does not divide, the last parts are smaller."""

    dim: int
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank {self.rank} is not one of {self.world_size}")

    def index(self, name: str, shape: tuple[int, ...]) -> tuple[slice, ...]:
        if not -len(shape) <= self.dim < len(shape):
            raise IndexError(f"tensor {name!r} of shape {shape} has no dimension {self.dim}")
        step = -(-shape[self.dim] // self.world_size)
        return (*[slice(None)] * (self.dim % len(shape)), slice(self.rank * step, (self.rank + 1) * step))


def _integer(name: str, part: Any) -> int:
    """To numpy a truth value or an array is an index of another kind, though Python can make an integer of it."""
    is_truth = isinstance(part, bool) or "bool" in str(getattr(part, "dtype", ""))
    if is_truth or getattr(part, "ndim", 0) != 0 or not hasattr(part, "__index__"):
        raise TypeError(f"tensor {name!r} takes integers, slices and one `...` as its index, not {part!r}")
    return operator.index(part)


@lru_cache
def _whole(shape: tuple[int, ...]) -> tuple[Bounds, tuple[int, ...]]:
    return tuple((0, extent) for extent in shape), shape


def resolve(name: str, shape: tuple[int, ...], index: Any) -> tuple[Bounds, tuple[int, ...]]:
    """The bounds that `index` picks in each dimension, and the shape of the result, as numpy has them."""
    if index is ...:
        return _whole(shape)
    if isinstance(index, Shard):
        index = index.index(name, shape)
    parts = list(index) if isinstance(index, tuple) else [index]
    dots = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    before, after = parts[:dots], parts[dots + 1 :]
    if len(before) + len(after) > len(shape):
        raise IndexError(f"too many indices for tensor {name!r} of shape {shape}")
    parts = [*before, *[slice(None)] * (len(shape) - len(before) - len(after)), *after]
    bounds, result = [], []
    for part, extent in zip(parts, shape, strict=True):
        if isinstance(part, slice):
            start, stop, step = part.indices(extent)
            if step != 1:
                raise IndexError(f"a slice of tensor {name!r} must have a step of 1, not {step}")
            bounds.append((start, max(start, stop)))
            result.append(max(0, stop - start))
        elif -extent <= (place := _integer(name, part)) < extent:
            bounds.append((place % extent, place % extent + 1))
        else:
            raise IndexError(f"index {place} is out of range for tensor {name!r} of shape {shape}")
    return bounds, tuple(result)
