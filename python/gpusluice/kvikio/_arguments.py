"""Numbers and buffers, taken and refused as KvikIO takes and refuses them."""

import math
import operator
import re
from typing import Any, NamedTuple


def integer(value: Any) -> int:
    return int(value) if isinstance(value, float) else operator.index(value)


def unsigned(value: Any, bits: int = 64) -> int:
    number = integer(value)
    if number < 0:
        raise OverflowError(f"{number} is a negative value, and a size or an offset cannot be one")
    if number >> bits:
        raise OverflowError(f"{number} does not fit in {bits} bits")
    return number


class Bytes(NamedTuple):
    """A buffer in C order, which is how a File takes it."""

    array: Any
    size: int
    is_on_gpu: bool

    def first(self, size: Any) -> int:
        """A call's `size` argument, where None is all of it."""
        count = self.size if size is None else unsigned(size)
        if count > self.size:
            raise ValueError(f"Size is greater than the size of the buffer: {count} bytes and {self.size}")
        return count


def bytes_of(buf: Any) -> Bytes:
    """An array in Fortran's order is taken as it lies in memory."""
    if hasattr(buf, "flags") and hasattr(buf.flags, "f_contiguous"):
        array = buf if buf.flags.c_contiguous else buf.T
        return _checked(
            Bytes(array, buf.nbytes, hasattr(type(buf), "__cuda_array_interface__")), array.flags.c_contiguous
        )
    if hasattr(buf, "is_cuda") and hasattr(buf, "permute"):
        array = buf if buf.is_contiguous() else buf.permute(*reversed(range(buf.ndim)))
        return _checked(Bytes(array, buf.nbytes, buf.is_cuda), array.is_contiguous())
    if interface := getattr(buf, "__cuda_array_interface__", None):
        # The File checks the strides.
        width = int(re.sub(r"\[.*", "", interface["typestr"])[2:])
        return Bytes(buf, math.prod(interface["shape"]) * width, is_on_gpu=True)
    with memoryview(buf) as view:
        return _checked(Bytes(buf, view.nbytes, is_on_gpu=False), view.c_contiguous)


def _checked(buffer: Bytes, is_contiguous: bool) -> Bytes:
    if not is_contiguous:
        raise ValueError("Array must be contiguous")
    return buffer
