"""Arrays made in the caller's own framework, so that its allocator owns them.

numpy is imported on first use, since importing it starts threads. torch and CuPy are used only where the caller's
objects are theirs.
"""

import sys
from functools import cache
from typing import Any

# Array types that have been found to be numpy's, torch's or CuPy's.
_known_types: set[type] = set()


def is_instance(array: object, module: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


@cache
def numpy_dtype(name: str) -> Any:
    import numpy

    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        return numpy.dtype(getattr(ml_dtypes, name))
    return numpy.dtype(name)


def dtype_name(dtype: Any) -> str:
    """numpy's name for a dtype of any framework."""
    if isinstance(dtype, str):
        return dtype
    if is_instance(dtype, "torch", "dtype"):
        return str(dtype).removeprefix("torch.")
    import numpy

    return str(numpy.dtype(dtype))


def device_name(device: Any) -> str:
    """`cpu` or `cuda:N` for a name, a GPU's number, a torch.device or a cupy.cuda.Device."""
    number = getattr(device, "id", device)
    return f"cuda:{number}" if isinstance(number, int) else str(device)


def in_loader_worker() -> bool:
    """Whether this process is a worker of one of torch's DataLoaders."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def is_array_of_numbers(given: Any) -> bool:
    """Whether it is an array of any framework, other than a numpy array that may hold paths."""
    return hasattr(given, "__dlpack__") and getattr(given.dtype, "kind", None) not in ("U", "S", "O")


def is_foreign(array: object) -> bool:
    """Whether it is an array of a framework whose allocator we do not know, such as JAX."""
    known = (("numpy", "ndarray"), ("numpy", "generic"), ("torch", "Tensor"), ("cupy", "ndarray"))
    if type(array) in _known_types:
        return False
    if any(is_instance(array, *kind) for kind in known):
        _known_types.add(type(array))
        return False
    return hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__")


def require_storage(tensor: Any, what: str) -> None:
    """Refuses a torch tensor whose storage was resized below what it needs. torch would copy past the end."""
    if tensor.layout != sys.modules["torch"].strided or tensor.numel() == 0:
        return
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, size = (tensor.storage_offset() + last + 1) * tensor.element_size(), tensor.untyped_storage().nbytes()
    if size < needed:
        raise ValueError(f"the storage of {what} has been resized to {size} bytes, and its shape needs {needed}")


def contiguous_ids(ids: Any) -> Any:
    """The ids as contiguous int32 or int64, in their own framework and on their own device."""
    if is_instance(ids, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if ids.dtype in (torch.int64, torch.int32) and ids.is_contiguous():
            return ids
        _require_integers(kind := dtype_name(ids.dtype))
        require_storage(ids, "the ids")
        return (ids if kind == "int32" else ids.long()).contiguous()
    if is_instance(ids, "cupy", "ndarray"):
        with ids.device:
            return _contiguous_ndarray(ids)
    import numpy

    if isinstance(ids, range):
        return numpy.arange(ids.start, ids.stop, ids.step, dtype=numpy.int64)
    array = numpy.asarray(ids)
    if isinstance(ids, int | list | tuple) and (array.size == 0 or array.dtype.kind in "Of"):
        # numpy makes floats of an empty list, and floats or objects of integers beyond 64 bits.
        values = numpy.asarray(ids, dtype=object)
        if all(isinstance(value, int | numpy.integer) for value in values.flat):
            try:
                array = values.astype(numpy.int64)
            except OverflowError:
                raise IndexError(f"id {max(values.flat, key=abs)} is out of range") from None
    return _contiguous_ndarray(array)


def _contiguous_ndarray(ids: Any) -> Any:
    # A dtype takes microseconds to give its name.
    if ids.dtype.char in "il" and ids.dtype.isnative and ids.flags.c_contiguous:
        return ids
    _require_integers(ids.dtype.name)
    return ids.astype("int32" if ids.dtype.name == "int32" else "int64", order="C", copy=False)


def _require_integers(dtype: str) -> None:
    if not dtype.startswith(("int", "uint")):
        raise TypeError(f"ids must be integers, not {dtype}")


def contiguous_rows(rows: Any, dtype: str) -> Any:
    """Rows that are only read, so that a copy will do. Lists become arrays of `dtype`."""
    if is_instance(rows, "torch", "Tensor"):
        if not rows.is_contiguous():
            require_storage(rows, "the rows")
        return rows.detach().contiguous()
    if is_instance(rows, "cupy", "ndarray"):
        with rows.device:
            return rows.astype(rows.dtype, order="C", copy=False)
    if is_instance(rows, "numpy", "ndarray") or isinstance(rows, list | tuple | int | float):
        import numpy

        return numpy.ascontiguousarray(rows, getattr(rows, "dtype", None) or numpy_dtype(dtype))
    return rows


def empty_beside(ids: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """An array in the framework and on the device of what `contiguous_ids` returned."""
    if is_instance(ids, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if not hasattr(torch, dtype):
            advice = (
                "open the table with dtype=, such as bfloat16" if dtype[0] == "V" else "use numpy ids, or pass out="
            )
            raise TypeError(f"torch has no dtype {dtype}; {advice}")
        return torch.empty(shape, dtype=getattr(torch, dtype), device=ids.device)
    if is_instance(ids, "cupy", "ndarray"):
        with ids.device:
            return sys.modules["cupy"].empty(shape, numpy_dtype(dtype))
    return sys.modules["numpy"].empty(shape, numpy_dtype(dtype))
