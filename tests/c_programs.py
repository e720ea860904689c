"""Builds and runs the programs in tests/c."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import gpusluice as gs

SOURCES = Path(__file__).with_name("c")
FETCH = """
#include <gpusluice/volume.cuh>
extern "C" bool fetch(gpusluice::Volume volume, unsigned long long address, void* to, unsigned long long len) {
    return volume.read(address, to, len) == gpusluice::Status::Ok;
}
"""


def cases(source):
    return re.findall(r"^ +CASE\((\w+)\);", (SOURCES / source).read_text(), re.MULTILINE)


def build(source, folder, *flags):
    compiler = [os.environ.get("CC", "cc"), "-std=c11"]
    if source.endswith(".cpp"):
        compiler = [os.environ.get("CXX", "c++"), "-std=c++17"]
    program = folder / Path(source).stem
    subprocess.run([*compiler, "-Wall", "-Wextra", "-Werror", SOURCES / source, "-o", program, *flags], check=True)
    return program


def libgpusluice():
    """The flags that docs/c.md gives."""
    return [f"-I{gs.include_dir()}", f"-L{gs.library_dir()}", "-lgpusluice", "-Xlinker", f"-rpath={gs.library_dir()}"]


def succeeds(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=40, check=False, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended


def host_kernel(folder):
    """`fetch(handle, address, to, len)`: a read by the device runtime, compiled for the host."""
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", f"-I{gs.include_dir()}", "-xc++", "-"]
    succeeds(*command, "-o", folder / "fetch.so", input=FETCH)
    kernel = ctypes.CDLL(folder / "fetch.so").fetch
    kernel.argtypes, kernel.restype = [ctypes.c_uint64] * 4, ctypes.c_bool
    return kernel
