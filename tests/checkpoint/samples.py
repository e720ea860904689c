"""Tensors at random, and files written by hand."""

import json
import math
import struct

import numpy as np

import gpusluice as gs

NUMPY_DTYPES = ["bool", "complex64", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))]
NUMPY_DTYPES += ["float16", "float32", "float64"]
SMALL_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz"]


def noise(random, dtype, shape):
    dtype = np.dtype(dtype)
    return (
        random.integers(0, 2 if dtype.kind == "b" else 256, math.prod(shape) * dtype.itemsize, np.uint8)
        .view(dtype)
        .reshape(shape)
    )


def random_shape(random):
    return tuple(random.choice([0, 1, 1, 2, 3, 3, 5, 7, 16, 33], random.integers(0, 5)).tolist())


def random_tensors(seed, count=12):
    random = np.random.default_rng(seed)
    names = ["layer.{}.weight", "é/{}", 'quote"\\{}\n', "{}", "😀 {}"]
    return {
        str(random.choice(names)).format(number): noise(random, random.choice(NUMPY_DTYPES), random_shape(random))
        for number in range(count)
    }


def described(tensors):
    """Comparable bit for bit, NaNs too."""
    return {name: (str(array.dtype), array.shape, array.tobytes()) for name, array in tensors.items()}


def load(path, **options):
    return gs.checkpoint.load_file(path, framework="numpy", **options)


def open_for(framework, path, **options):
    return gs.checkpoint.open(path, "cuda" if framework.on_gpu else "cpu", framework.module.__name__, **options)


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def by_hand(header, data=b"", pad=0):
    text = (header if isinstance(header, bytes) else json.dumps(header).encode()) + b" " * pad
    return struct.pack("<Q", len(text)) + text + data
