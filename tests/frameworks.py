"""One face for each framework and device, so that one test runs on all of them."""

import importlib
from functools import cache

import numpy as np
import pytest

NAMES = ["numpy", "torch-cpu", "torch-cuda", "cupy"]
POISON = 0xA5


@cache
def _why_no_gpu():
    try:
        cupy = importlib.import_module("cupy")
        torch = importlib.import_module("torch")
    except ImportError as error:
        return f"needs a GPU, torch and CuPy ({error})"
    return None if torch.cuda.is_available() and cupy.cuda.is_available() else "needs a GPU"


def has_gpu():
    return _why_no_gpu() is None


def require_gpu():
    if reason := _why_no_gpu():
        pytest.skip(reason)


class Framework:
    def __init__(self, name):
        self.name = name
        self.on_gpu = name in ("torch-cuda", "cupy")
        if self.on_gpu:
            require_gpu()
        module = name.split("-")[0]
        self.module = pytest.importorskip(module, reason=f"needs {module}")

    def put(self, array):
        """A copy of a numpy array."""
        if self.name.startswith("torch"):
            return self.module.tensor(np.array(array), device="cuda" if self.on_gpu else "cpu")
        return self.module.array(array)

    def poisoned(self, size):
        return self.put(np.full(size, POISON, np.uint8))


def to_numpy(array):
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else array


def same(array, expected):
    return np.array_equal(to_numpy(array), expected)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


class OldDlpack:
    """A producer from before `max_version`."""

    def __init__(self, array):
        self.array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class OnlyInterface:
    def __init__(self, array):
        self.array = array
        if hasattr(array, "__cuda_array_interface__"):
            self.__cuda_array_interface__ = array.__cuda_array_interface__
        else:
            self.__array_interface__ = np.asarray(array).__array_interface__
