"""Kernels that NVRTC compiles against the installed headers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpusluice as gs

SQUARES = """
#include <gpusluice/volume.cuh>
extern "C" __global__ void squares(gpusluice::Volume volume) {
    const long long index = blockIdx.x * blockDim.x + threadIdx.x;
    gpusluice::Array<long long>(volume).set(index, index * index);
}
"""
UNCLOSED = f"""
import sys, cupy, gpusluice as gs
volume = gs.Volume(sys.argv[1], mode="r+")
cupy.RawKernel({SQUARES!r}, "squares", options=("-std=c++17", "-I" + gs.include_dir()))((8,), (128,), (volume.handle,))
"""


@pytest.mark.parametrize("route", ["mapped", "buffered"])
def test_the_cupy_example_finds_the_sums_that_numpy_does(route, tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "examples/raw_kernel.py", tmp_path / "nodes.bin", route]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=120).stdout
    assert all(expected in printed for expected in ("65536 sums match", route, "gpu-cache"))


def test_a_write_past_the_end_is_raised_and_the_others_are_kept(cupy, tmp_path):
    np.zeros(1000, np.int64).tofile(path := tmp_path / "numbers")
    squares = cupy.RawKernel(SQUARES, "squares", options=("-std=c++17", f"-I{gs.include_dir()}"))
    with pytest.raises(EOFError), gs.Volume(path, mode="r+", cache="2KiB") as volume:
        squares((8,), (128,), (volume.handle,))
    assert np.array_equal(np.fromfile(path, np.int64), np.arange(1000) ** 2)


def test_a_volume_that_is_never_closed_is_written_back_at_exit(tmp_path):
    np.zeros(1024, np.int64).tofile(path := tmp_path / "numbers")
    subprocess.run([sys.executable, "-c", UNCLOSED, path], check=True, timeout=120)
    assert np.array_equal(np.fromfile(path, np.int64), np.arange(1024) ** 2)


def test_a_full_grid_with_no_cache_never_stalls_its_queues(path):
    """A stall shows in only some volumes, and on only some hosts, so several are tried."""
    for seed in range(12):
        with gs.Volume(path, device="cuda", route="buffered", cache=0, deadline=10) as volume:
            assert volume._volume.probe("random", 500_000, 512, seed, None).routes.keys() == {"buffered"}
