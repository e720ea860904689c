"""Against DiskANN itself, on indexes that it built."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpusluice as gs
from search.synthetic import distances, recall

ROOT = Path(__file__).resolve().parents[2]
BUILT = Path(os.environ.get("GPUSLUICE_TEST_INDEXES", ROOT / ".cache/indexes"))
BY_RUST = ROOT / "crates/gpusluice/tests/search/indexes"


def built(name):
    folder = BUILT / name
    if not (folder / "stamp").exists():
        pytest.skip("needs the indexes that scripts/indexes.py builds with diskannpy")
    return folder, np.load(folder / "points.npy"), np.load(folder / "queries.npy")


def assert_exact_and_ordered(ids, found, truth, metric):
    found = -found if metric == "mips" else found
    np.testing.assert_allclose(found, np.take_along_axis(truth, ids, 1), rtol=1e-4, atol=1e-5)
    assert (np.diff(found) >= 0).all()


@pytest.mark.parametrize("name", ["float32", "int8", "uint8", "products", "wide", "sharded", "sentences"])
def test_recall_is_that_of_diskannpy_at_the_same_complexity(name, device, record_property):
    folder, points, queries = built(name)
    metric = "mips" if name == "products" else "l2"
    truth = distances(queries, points, metric)
    with gs.VectorIndex(folder / "ann", device=device) as index, np.load(folder / "answers.npz") as answers:
        assert (index.shape, index.dtype, index.metric) == (points.shape, points.dtype, metric)
        for complexity in ("10", "20", "50"):
            ids, found = index.search(queries, k=10, complexity=int(complexity))
            ours, theirs = recall(ids, truth), recall(answers[complexity], truth)
            record_property(f"recall at {complexity}, ours and diskannpy's", (ours, theirs))
            assert ours >= theirs - 0.01
            assert_exact_and_ordered(ids, found, truth, metric)
        assert ours > 0.9


def test_the_built_indexes_have_the_layouts_that_they_are_for():
    assert np.fromfile(built("sharded")[0] / "ann_disk.index_medoids.bin", np.uint32)[0] > 1
    assert np.fromfile(built("wide")[0] / "ann_disk.index", np.uint64, 6)[5] == 0


def test_cosine_on_sentence_embeddings_finds_what_l2_does(device, tmp_path):
    """diskannpy builds no cosine index, but on vectors of unit length the two metrics give one graph."""
    folder, points, queries = built("sentences")
    for name in ("ann_disk.index", "ann_pq_pivots.bin", "ann_pq_compressed.bin"):
        shutil.copy(folder / name, tmp_path)
    truth = distances(queries, points, "cosine")
    with gs.VectorIndex(tmp_path, device=device, metric="cosine") as index, np.load(folder / "answers.npz") as answers:
        ids, found = index.search(queries * 7, complexity=20)
        assert recall(ids, truth) >= recall(answers["20"], truth) - 0.01
    assert_exact_and_ordered(ids, found, truth, "cosine")


@pytest.mark.parametrize("name", ["float32", "int8", "uint8", "products"])
def test_the_type_is_found_without_diskannpys_metadata(name, tmp_path):
    folder, points, _ = built(name)
    shutil.copytree(folder, tmp_path / name, ignore=shutil.ignore_patterns("*metadata*"))
    with gs.VectorIndex(tmp_path / name, device="cpu", metric=None if name == "products" else "l2") as index:
        assert (index.shape, index.dtype) == (points.shape, points.dtype)


@pytest.mark.parametrize("metric", ["mips", "cosine"])
def test_an_index_from_the_rust_builder_gives_its_recall(metric, device):
    points, queries = (
        np.fromfile(BY_RUST / f"{name}.fbin", np.float32)[2:].reshape(-1, 12) for name in ("points", "queries")
    )
    theirs, truth = (
        np.fromfile(BY_RUST / f"{metric}_answers.u32", np.uint32).reshape(-1, 10),
        distances(queries, points, metric),
    )
    with gs.VectorIndex(BY_RUST / metric, device=device, metric=metric) as index:
        ids, found = index.search(queries, complexity=20)
    assert recall(ids, truth) >= recall(theirs, truth) - 0.01 > 0.5
    assert_exact_and_ordered(ids, found, truth, metric)
