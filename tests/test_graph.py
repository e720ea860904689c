"""examples/graph.py and its kernels, beside scipy."""

import ctypes
import runpy
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gpusluice as gs
from benchmarks.graph import search_and_components
from benchmarks.rig import Rig
from c_programs import succeeds

sparse = pytest.importorskip("scipy.sparse", reason="needs scipy")
ROOT = Path(__file__).parents[1]


def cupy_on_the_host(folder):
    """numpy, and kernels that a host compiler has built."""

    def module(code, options):
        (source := folder / "kernels.cpp").write_text(code)
        shim, built = ROOT / "tests/c/one_thread.h", folder / f"kernels-{len(options)}.so"
        succeeds("c++", "-shared", "-fPIC", *options, "-include", shim, source, "-o", built)
        library = ctypes.CDLL(str(built))

        def word(value):
            return ctypes.c_uint64(value.ctypes.data if value.ndim else int(value))

        return SimpleNamespace(get_function=lambda name: lambda _, __, values: library[name](*map(word, values)))

    names = ["arange", "asarray", "empty_like", "full", "unique", "zeros"]
    return SimpleNamespace(RawModule=module, **{name: getattr(np, name) for name in names})


@pytest.fixture
def example(device, tmp_path, monkeypatch):
    if device == "cpu":
        monkeypatch.setitem(sys.modules, "cupy", cupy_on_the_host(tmp_path))
        monkeypatch.setattr(gs, "Volume", partial(gs.Volume, device="cpu"))
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples/graph.py")))


@pytest.fixture
def graph(tmp_path):
    """Many components, and one vertex with more edges than a window holds."""
    sources, targets = np.random.default_rng(1).integers(0, 20_000, (2, 15_000))
    sources[:900] = 0
    graph = sparse.csr_array((np.ones(len(sources)), (sources, targets)), (20_000, 20_000))
    graph.indices.astype(np.uint32).tofile(tmp_path / "edges.bin")
    return graph


@pytest.mark.parametrize("route", ["mapped", "buffered", "in memory"])
def test_depths_and_components_are_scipys(example, graph, route, device, tmp_path):
    first, targets = (
        example.cupy.asarray(graph.indptr.astype(np.uint64)),
        example.cupy.asarray(graph.indices.astype("I")),
    )
    with gs.Volume(
        tmp_path / "edges.bin", device=device, cache="16KiB", route=route.replace("in memory", "auto")
    ) as volume:
        module, edges = example.kernels(), volume.handle
        if route == "in memory":
            module, edges = example.kernels("-DIN_MEMORY"), targets.ctypes.data if device == "cpu" else targets.data.ptr
        depths = example.search(module, edges, first, 0, volume.check).tolist()
        labels = example.components(module, edges, first, volume.check).tolist()
    distances = sparse.csgraph.shortest_path(graph, unweighted=True, indices=0)
    assert depths == np.nan_to_num(distances, posinf=example.UNREACHED).tolist()
    _, numbers = sparse.csgraph.connected_components(graph, directed=False)
    assert labels == np.unique(numbers, return_index=True)[1][numbers].tolist()


def test_the_program_prints_its_answers(example, graph, tmp_path, capsys):
    np.save(tmp_path / "first.npy", graph.indptr)
    example.main(tmp_path / "first.npy", tmp_path / "edges.bin")
    assert f" {sparse.csgraph.connected_components(graph, directed=False)[0]} components" in capsys.readouterr().out


def test_the_benchmarks_row_compares_both_algorithms(example, device, tmp_path):
    result = search_and_components(Rig(device.partition(":")[0], tmp_path, scale=0.001, rounds=1)).to_dict()
    assert "error" not in result
    assert [ratio["value"] > 0 for ratio in result["ratios"]] == [True, True]
