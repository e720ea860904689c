"""An open checkpoint."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

from gpusluice import _frameworks, _native
from gpusluice._remote import StorageOptions
from gpusluice.checkpoint import _slices, _tensors
from gpusluice.checkpoint._modules import ModuleLoad
from gpusluice.checkpoint._slices import Bounds

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# The most that passes through memory of our own at a time, on its way to be cast or laid out.
DETOUR_BYTES = 64 << 20


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    # The dtype as the header spells it.
    code: str


class Load(NamedTuple):
    name: str
    bounds: Bounds
    to: Any


# Loads in order, each with whether the file's bytes can go straight into its destination.
Plan: TypeAlias = list[tuple[bool, Load]]


def _some(names: list[str]) -> str:
    return f"{names[:5]}" + (f" and {len(names) - 5} more" if len(names) > 5 else "")


class Checkpoint:
    """A safetensors file, folder, index or list of files, with checked headers. Tensors are read when asked for.

    `device` and `framework` ("torch", "cupy" or "numpy") say where new tensors are made. A slice is a numpy index
    of integers, slices with a step of 1 and `...`, or a `Shard`.
    """

    def __init__(
        self,
        path: Path | list[Path],
        device: Any = "auto",
        framework: str = "torch",
        *,
        route: str = "auto",
        policy: Any = None,
        pinned: int | str | None = None,
        threads: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        _tensors.require_framework(framework)
        self.closed = False
        self._device, self._framework = device, framework
        self._native = _native.Checkpoint(path, _native.Settings(route, policy, pinned, threads, storage_options))
        self.name = self._native.name
        # Tensors of one dtype and shape share a description, and in a load their bounds. Thousands of small objects
        # would set off Python's full garbage collection, which can take as long as the load.
        self._stored, kinds = dict[str, Stored](), dict[Stored, Stored]()
        for name, dtype, code, shape, nbytes in map(self._native.tensor, range(len(self._native))):
            if dtype == _tensors.PAIRED and shape[-1] % 2:
                dtype = "float4_e2m1fn_packed"
            elif dtype == _tensors.PAIRED:
                shape[-1] //= 2
            stored = Stored(dtype, tuple(shape), nbytes, code)
            self._stored[name] = kinds.setdefault(stored, stored)

    def keys(self) -> list[str]:
        """The tensors' names, in the order in which they are stored."""
        return list(self._stored)

    def metadata(self) -> dict[str, str] | None:
        """The metadata of its files, joined."""
        return self._native.metadata()

    def get_tensor(self, name: str) -> Any:
        """Loads one tensor. `load` is faster for many."""
        return self.load([name])[name]

    def get_slice(self, name: str) -> "TensorSlice":
        """A tensor's shape and dtype. Indexing it loads that part."""
        return TensorSlice(self, name, self._find(name))

    def load(
        self,
        names: Iterable[str] | None = None,
        slices: Mapping[str, Any] | None = None,
        *,
        raw: bool = False,
        dtype: Any = None,
    ) -> dict[str, Any]:
        """New tensors for `names`, by default all, cut to `slices`. With `raw` each is its stored bytes, as uint8.

        Floating tensors of 16 bits or more are cast to `dtype` as they arrive.
        """
        slices, cast = self._checked(slices), None if dtype is None else _frameworks.dtype_name(dtype)
        if raw and (slices or cast):
            raise ValueError("raw tensors cannot be sliced or cast")
        if cast and not cast.startswith(("float", "bfloat")):
            raise ValueError(f"dtype must be a floating type, not {cast}")
        wanted = self._stored if names is None else [names] if isinstance(names, str) else names
        with _tensors.freed_on_failure():
            return self._load_new(wanted, slices, self._framework, self._device, raw, cast)[0]

    def _load_new(
        self,
        wanted: Iterable[str],
        slices: Mapping[str, Any],
        framework: str,
        device: Any,
        raw: bool = False,
        cast: str | None = None,
    ) -> tuple[dict[str, Any], _native.Receipt]:
        parts = {name: _slices.resolve(name, self._find(name).shape, slices.get(name, ...)) for name in wanted}
        is_cast = {name for name in parts if cast and self._stored[name].dtype in _tensors.CAST_FLOATS}
        allocate, loads = _tensors.allocator(framework, device), []
        sizes = {name: 0 if name in is_cast else self._bytes_of(name, shape) for name, (_, shape) in parts.items()}
        for name in _tensors.with_room(framework, device, sizes):
            (bounds, shape), stored = parts[name], self._stored[name]
            dtype = cast if cast and name in is_cast else stored.dtype
            to = allocate(name, (stored.nbytes,), "uint8") if raw else allocate(name, shape, dtype)
            loads.append(Load(name, bounds, to))

        def is_direct(load: Load) -> bool:
            return load.name not in is_cast or cast == self._stored[load.name].dtype or 0 in load.to.shape

        receipt = self._fill([(is_direct(load), load) for load in loads]) if is_cast else self._read(loads)
        return {name: to for name, _, to in loads}, receipt

    def load_into(
        self, state_dict: Any, slices: Mapping[str, Any] | None = None, *, strict: bool = True, cast: bool = False
    ) -> _native.LoadReceipt:
        """Fills the tensors of a dictionary or a torch module in place. A module ends as after `load_state_dict`.

        A module's meta tensors are made on the checkpoint's device, and a DTensor gets this rank's part.

        Under `strict` it is a KeyError if a tensor is neither stored nor tied to one that is, or if a module has no use
        for a stored one. A dictionary may name a subset. It is always a KeyError if no name matches. Another dtype is
        an error unless `cast` is true. The receipt also has `missing_keys` and `unexpected_keys`.
        """
        slices = self._checked(slices)
        if _tensors.is_module(state_dict):
            # A hook may be given the whole checkpoint, for which the GPU may have no room.
            device = _frameworks.device_name(self._device).replace("auto", "cpu")
            load = ModuleLoad(self, slices, cast, lambda names: self._load_new(names, slices, "torch", device))
            with _tensors.freed_on_failure():
                return load.run(state_dict, strict, self._device)
        tensors = _tensors.named(state_dict)
        found = [(name, slices.get(name, ...), tensor) for name, tensor in tensors.items() if name in self._stored]
        missing = _tensors.untied([name for name in tensors if name not in self._stored], tensors)
        self._require_names(missing, [], strict, has_match=bool(found))
        unexpected = [name for name in self._stored if name not in tensors]
        return _native.LoadReceipt(self.load_parts(found, cast=cast), missing, unexpected)

    def load_parts(self, parts: Iterable[tuple[str, Any, Any]], *, cast: bool = False) -> _native.Receipt:
        """`load_into` for triples of a name, a slice and its destination, in which a name may come more than once."""
        return self._fill(self._plan(parts, cast))

    def _require_names(self, missing: list[str], unexpected: list[str], strict: bool, has_match: bool) -> None:
        if missing and not has_match:
            wanted = missing[0]
            alike = (name for name in self._stored if wanted.endswith(f".{name}") or name.endswith(f".{wanted}"))
            stored = next(alike, next(iter(self._stored), None))
            has = "no tensors" if stored is None else repr(stored)
            raise KeyError(
                f"no name in {self.name} matches: it has {has} where {wanted!r} is wanted; "
                "load the submodule that was saved, or a dictionary with the stored names"
            )
        problems = [f"lacks {_some(missing)}"] * bool(missing)
        problems += [f"has the unexpected {_some(unexpected)}"] * bool(unexpected)
        if strict and problems:
            raise KeyError(f"{self.name} {', and '.join(problems)}; strict=False loads the rest")

    def _plan(self, parts: Iterable[tuple[str, Any, Any]], cast: bool) -> Plan:
        """Checks each destination, and touches none."""
        plan: Plan = []
        for name, index, to in parts:
            stored, dtype = self._find(name), _tensors.dtype_of(name, to)
            if _tensors.is_distributed(to):
                if index is not ... or stored.shape != tuple(to.shape):
                    problem = f"has the shape {stored.shape}, and cannot be sliced for a DTensor of {tuple(to.shape)}"
                    raise ValueError(f"{self.name}: tensor {name!r} {problem}")
                if (part := _tensors.local_part(name, to)) is None:
                    continue
                index, to = part
            bounds, shape = _slices.resolve(name, stored.shape, index)
            if shape != tuple(to.shape):
                raise ValueError(f"{self.name}: tensor {name!r} gives the shape {shape}, not {tuple(to.shape)}")
            if dtype != stored.dtype and not cast:
                raise ValueError(f"{self.name}: tensor {name!r} is {stored.dtype}, not {dtype}; cast=True converts it")
            if dtype == stored.dtype and _tensors.is_plain(to):
                plan.append((True, Load(name, bounds, to)))
            elif 0 not in shape:
                _tensors.require_assignable(name, to)
                plan.append((False, Load(name, bounds, to)))
        return plan

    def _fill(self, plan: Plan) -> _native.Receipt:
        """Where destinations share memory, the later one's values remain."""
        indirect = {_tensors.memory_of(load.to) for is_direct, load in plan if not is_direct}
        if not (indirect and any(is_direct and _tensors.memory_of(load.to) in indirect for is_direct, load in plan)):
            plan = sorted(plan, key=lambda step: not step[0])
        receipts = []
        for is_direct, steps in itertools.groupby(plan, key=lambda step: step[0]):
            loads = [load for _, load in steps]
            if is_direct:
                receipts.append(self._read(loads))
                _tensors.mark_changed(load.to for load in loads)
            else:
                receipts += map(self._read_and_assign, self._batches(loads))
        return _native.merge_receipts(receipts or [self._read([])])

    def receipt(self) -> _native.Receipt:
        """Accounts for every load so far. It also works after `close`."""
        return self._native.receipt()

    def release(self) -> None:
        """Unpins its files' pages, and keeps them open."""
        self._native.release()

    def close(self) -> None:
        """Closes its files. Tensors that were loaded stay."""
        self.closed = True
        self._native.close()

    def _find(self, name: str) -> Stored:
        if self.closed:
            raise ValueError(f"{self.name}: it has been closed")
        if name not in self._stored:
            raise KeyError(f"{self.name} has no tensor {name!r}")
        return self._stored[name]

    def _bytes_of(self, name: str, shape: tuple[int, ...]) -> int:
        stored = self._stored[name]
        return stored.nbytes * math.prod(shape) // max(1, math.prod(stored.shape))

    def _checked(self, slices: Mapping[str, Any] | None) -> Mapping[str, Any]:
        for name in slices or ():
            self._find(name)
        return slices or {}

    def _read(self, loads: list[Load]) -> _native.Receipt:
        def in_file(load: Load) -> Load:
            if self._stored[load.name].dtype != _tensors.PAIRED:
                return load
            *outer, (start, stop) = load.bounds
            return load._replace(bounds=[*outer, (2 * start, 2 * stop)])

        return self._native.load_into(list(map(in_file, loads)))

    def _batches(self, loads: list[Load]) -> Iterator[list[Load]]:
        batch: list[Load] = []
        held = 0
        for part, nbytes in (piece for load in loads for piece in self._cut(load)):
            if batch and held + nbytes > DETOUR_BYTES:
                yield batch
                batch, held = [], 0
            batch.append(part)
            held += nbytes
        if batch:
            yield batch

    def _read_and_assign(self, loads: list[Load]) -> _native.Receipt:
        """The framework does the casting and the striding."""
        plain = [
            Load(name, bounds, _tensors.allocator_beside(to)(name, tuple(to.shape), self._stored[name].dtype))
            for name, bounds, to in loads
        ]
        receipt = self._read(plain)
        for load, values in zip(loads, plain, strict=True):
            _tensors.assign(load.to, values.to)
        return receipt

    def _cut(self, load: Load) -> Iterator[tuple[Load, int]]:
        """Halves a load along its outermost dimension until each part is small enough, and gives their sizes."""
        name, bounds, to = load
        nbytes = self._bytes_of(name, to.shape)
        # A subclass's slice may be a copy.
        if nbytes <= DETOUR_BYTES or not _tensors.is_ordinary(to):
            yield load, nbytes
            return
        # An integer index has taken dimensions of 1 out of the destination.
        dim = next(dim for dim, (start, stop) in enumerate(bounds) if stop - start > 1)
        whole = [slice(None)] * next(dim for dim, extent in enumerate(to.shape) if extent > 1)
        start, stop = bounds[dim]
        for first, last in ((start, (start + stop) // 2), ((start + stop) // 2, stop)):
            half = to[(*whole, slice(first - start, last - start))]
            yield from self._cut(Load(name, [*bounds[:dim], (first, last), *bounds[dim + 1 :]], half))

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gpusluice.checkpoint.Checkpoint {self.name!r} of {len(self)} tensors{' closed' * self.closed}>"


class TensorSlice:
    """A stored tensor that has not been read: its `dtype`, `shape` and `nbytes`. Indexing it loads that part."""

    def __init__(self, checkpoint: Checkpoint, name: str, stored: Stored) -> None:
        self._checkpoint = checkpoint
        self.name = name
        self.dtype, self.shape, self.nbytes, self._code = stored

    def get_shape(self) -> list[int]:
        """The shape, as the safetensors library gives it."""
        return list(self.shape)

    def get_dtype(self) -> str:
        """The dtype as the header spells it, such as "BF16"."""
        return self._code

    def __getitem__(self, index: Any) -> Any:
        return self._checkpoint.load([self.name], {self.name: index})[self.name]
