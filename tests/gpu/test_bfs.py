"""examples/bfs.cu, built as its first lines say."""

import shutil
from pathlib import Path

import pytest

from c_programs import libgpusluice, succeeds


@pytest.fixture(scope="module")
def bfs(tmp_path_factory):
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc") or pytest.skip("there is no nvcc")
    program, source = tmp_path_factory.mktemp("bfs") / "bfs", Path(__file__).parents[2] / "examples/bfs.cu"
    succeeds(nvcc, "-std=c++17", "-O2", "-arch=native", source, *libgpusluice(), "-o", program)
    return program


@pytest.mark.parametrize("route", ["mapped", "buffered"])
def test_a_search_through_a_small_cache_finds_the_depths_that_the_cpu_does(bfs, route, tmp_path):
    printed = succeeds(bfs, tmp_path / "graph.bin", "500000", "cache=2MiB", f"route={route}").stdout
    assert "500000 depths match" in printed
    assert route in printed
    assert "gpu-cache" in printed
