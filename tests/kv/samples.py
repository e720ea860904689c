"""Blocks whose contents follow from their keys, and the stored format read without the library."""

import hashlib
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np


def keys_of(numbers):
    return [b"key %d" % number for number in numbers]


def blocks_of(numbers, size):
    rows = [np.random.default_rng(int(number)).integers(0, 256, size, np.uint8) for number in numbers]
    return np.array(rows, np.uint8).reshape(len(rows), size)


def put(store, numbers):
    return store.put(keys_of(numbers), blocks_of(numbers, store.block_bytes))


def present(store, numbers):
    """Those of `numbers` that the store gives, each of which must be right."""
    out = np.zeros((len(numbers), store.block_bytes), np.uint8)
    found = store.get(keys_of(numbers), out)
    numbers = [number for number, is_found in zip(numbers, found, strict=True) if is_found]
    assert np.array_equal(out[np.array(found, bool)], blocks_of(numbers, store.block_bytes))
    return numbers


def checksum(block):
    words = np.frombuffer(bytes(block) + bytes(-len(block) % 8), "<u8")
    x = words + np.arange(1, len(words) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int((x ^ (x >> np.uint64(31))).sum())


def sealed(first_56, place):
    return first_56 + hashlib.sha256(first_56 + struct.pack("<Q", place)).digest()[:8]


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x80]))


def python(program, *arguments, within=()):
    start = f"import sys, gpusluice as gs\nsys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
    command = [*within, sys.executable, "-c", start + "from kv.samples import *\n" + program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
