"""Making a file warm or cold, and confirming it without gpusluice's help."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np


def resident_share(path: Path) -> float:
    mapping = np.memmap(path, mode="r")
    pages = np.empty(-(-mapping.size // mmap.PAGESIZE), np.uint8)
    mincore = ctypes.CDLL(None, use_errno=True).mincore
    if mincore(ctypes.c_void_p(mapping.ctypes.data), ctypes.c_size_t(mapping.size), ctypes.c_void_p(pages.ctypes.data)):
        raise OSError(ctypes.get_errno(), "mincore failed", str(path))
    return float((pages & 1).mean())


def warm(path: Path) -> None:
    if resident_share(path) < 1:
        block = bytearray(16 << 20)
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass
        if (share := resident_share(path)) < 0.99:
            raise RuntimeError(f"only {share:.0%} of {path} stays in the page cache; use a smaller --scale")


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if (share := resident_share(path)) >= 0.01:
        raise RuntimeError(f"{share:.0%} of {path} stays in the page cache: it is still mapped, or on tmpfs")
