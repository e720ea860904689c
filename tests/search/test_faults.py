"""A damaged index or a wrong query is an error that names the file."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

import gpusluice as gs
from search.synthetic import Index, matrix, vectors

FILES = [
    "ann_disk.index",
    "ann_pq_compressed.bin",
    "ann_pq_pivots.bin",
    "ann_metadata.bin",
    "ann_disk.index_medoids.bin",
]


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def refusal(prefix, **options):
    with pytest.raises(ValueError, match="ann_") as raised:
        gs.VectorIndex(prefix, device="cpu", **options)
    return str(raised.value)


def test_an_index_is_opened_after_the_job_that_writes_it(prefix, tmp_path):
    files = [(tmp_path / "first", bytes(64 << 20))]
    files += [(path.with_name(f"new{path.name[3:]}"), path.read_bytes()) for path in tmp_path.glob("ann_*")]
    gs.write_many(files[:1], background=True)
    gs.write_many(files, background=True)
    with gs.VectorIndex(tmp_path / "new", device="cpu") as index:
        assert len(index) == 300


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_short_is_named(name, small, tmp_path):
    small.entries = [0, 5]
    prefix, path = small.write(tmp_path / "ann"), tmp_path / name
    for size in (path.stat().st_size - 1, path.stat().st_size // 2, 9, 3, 0):
        os.truncate(path, min(size, path.stat().st_size))
        assert refusal(prefix).startswith(f"{path}: the file is cut short")


@pytest.mark.parametrize("name", FILES[:3])
def test_a_missing_file_is_named(name, prefix, tmp_path):
    (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        gs.VectorIndex(prefix, device="cpu")


@pytest.mark.parametrize(
    ("name", "points", "dims", "chunks"),
    [
        *[(name, 299, 16, 4) for name in (FILES[0], FILES[1], FILES[3])],
        *[(name, 300, 12, 4) for name in (FILES[0], FILES[2], FILES[3])],
        *[(name, 300, 16, 8) for name in FILES[1:3]],
        *[(name, 300, 16, 4) for name in FILES[:3]],  # only the contents differ
    ],
)
def test_a_file_of_another_index_is_refused(name, points, dims, chunks, prefix, tmp_path):
    Index(vectors(points, dims, seed=5), chunks, seed=5).write(tmp_path / "other")
    os.replace(tmp_path / name.replace("ann", "other"), tmp_path / name)
    message = refusal(prefix)
    assert "not of the same index" in message
    assert name in message


def test_no_damage_to_a_header_gets_past_as_a_crash(small, prefix, queries, tmp_path):
    """Each word in turn takes values at the edges. The index then either answers with valid ids, or is refused."""
    for name, words in zip(FILES, [range(24), range(2), [*range(10), 1024, 1025, *range(-7, 0)]], strict=False):
        path = tmp_path / name
        whole = path.read_bytes()
        for word in words:
            for value in (0, 1, 7, 299, 4097, 2**31, 2**32 - 1):
                patch(path, 4 * word % len(whole), struct.pack("<I", value))
                try:
                    with gs.VectorIndex(prefix, device="cpu", cache=0) as index:
                        assert index.search(queries[0], k=1)[0] < 300
                except ValueError as error:
                    assert "ann_" in str(error)  # noqa: PT017
            path.write_bytes(whole)


@pytest.mark.parametrize("route", ["mapped", "buffered"])
@pytest.mark.parametrize(
    ("word", "value", "words"),
    [(1, 300, "neighbour 300, out of range"), (2, 2**32 - 1, "neighbour 4294967295"), (0, 13, "claims 13 neighbours")],
)
def test_a_damaged_node_is_named_with_its_place(word, value, words, route, small, prefix, queries, device):
    node = small.neighbours[0][0]
    patch(f"{prefix}_disk.index", small.address_of(node) + 64 + 4 * word, struct.pack("<I", value))
    with (
        gs.VectorIndex(prefix, device=device, route=route) as index,
        pytest.raises(ValueError, match=rf"ann_disk\.index: node {node}, at byte {small.address_of(node)}, .*{words}"),
    ):
        index.search(queries, complexity=300)


def test_a_stored_vector_that_is_no_number_comes_last(small, prefix, queries, device):
    patch(f"{prefix}_disk.index", small.address_of(7), struct.pack("<I", 0xFFC00000))
    with gs.VectorIndex(prefix, device=device) as index:
        ids, found = index.search(queries[0], k=300)
    assert (ids[ids >= 0][-1], found[ids == 7].tolist()) == (7, [np.inf])


@pytest.mark.parametrize("route", ["mapped", "buffered"])
def test_an_index_that_shrinks_while_it_is_open_is_an_error(route, prefix, queries, device):
    index = gs.VectorIndex(prefix, device=device, route=route, cache=0)
    os.truncate(f"{prefix}_disk.index", 4096)
    for call in (lambda: index.search(queries), index.close):
        with pytest.raises(OSError, match=r"ann_disk\.index"):
            call()


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("disk.index_medoids.bin", matrix(np.array([[0], [300]], np.uint32)), "entry point 300 is out of range"),
        ("disk.index_medoids.bin", struct.pack("<II", 0, 1), "no entry point"),
        ("disk.index", b"\x93NUMPY" + bytes(9000), "does not start as a DiskANN disk index"),
        ("disk.index_pq_pivots.bin", b"", "compressed nodes"),
        ("pq_pivots.bin_rotation_matrix.bin", b"", "OPQ"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_searched_is_refused_by_name(name, data, words, prefix):
    Path(f"{prefix}_{name}").write_bytes(data)
    message = refusal(prefix)
    assert message.startswith(f"{prefix}_{name}: ")
    assert words in message


def test_a_metric_or_type_is_never_guessed_and_never_overruled(prefix, tmp_path):
    assert "built with the metric l2, not cosine" in refusal(prefix, metric="cosine")
    assert "built with the dtype float32, not int8" in refusal(prefix, dtype=np.int8)
    (tmp_path / "ann_metadata.bin").unlink()
    assert "do not say which metric" in refusal(prefix)
    assert "its vectors are float32, not uint8" in refusal(prefix, metric="l2", dtype="uint8")

    # Below 128, the two kinds of byte are the same.
    unsure = Index(vectors(300, 16, "uint8") // 2, chunks=4)
    unsure.has_metadata = False
    assert "whether it holds int8 or uint8" in refusal(unsure.write(prefix), metric="l2")
    with gs.VectorIndex(prefix, device="cpu", metric="L2", dtype="int8") as index:
        assert index.dtype == np.int8


def test_wrong_queries_are_refused_and_the_index_goes_on(small, prefix, queries, device):
    with_nan, with_infinity = queries.copy(), queries.copy()
    with_nan[3, 15], with_infinity[19, 0] = np.nan, -np.inf
    cases = [
        (queries[:, :8], "have 8 dimensions, and the index has 16"),
        (queries.reshape(10, 32), "have 32 dimensions"),
        (queries[:, :0], "have 0 dimensions"),
        (queries.astype(float), "are float64, and the index holds float32"),
        (queries.astype(np.int32), "are int32"),
        (queries.astype(">f4"), "are >f4"),
        (queries[None], r"shape \(1, 20, 16\)"),
        (with_nan, "query 3 holds a NaN"),
        (with_infinity, "query 19 holds"),
    ]
    with gs.VectorIndex(prefix, device=device) as index:
        for given, words in cases:
            with pytest.raises(ValueError, match=rf"ann_disk\.index: .*{words}"):
                index.search(given)
        for effort in [{"k": 0}, {"k": -1}, {"k": 10**12}, {"complexity": 0}, {"beam_width": 0}, {"beam_width": 129}]:
            with pytest.raises(ValueError, match=f"is {next(iter(effort.values()))}"):
                index.search(queries, **effort)
        assert index.search(queries[0], complexity=20)[0].tolist() == small.search(queries[0], 10, 20, 4)[0]


def test_a_list_is_not_wrapped_into_bytes(tmp_path):
    with gs.VectorIndex(Index(vectors(300, 2, "uint8"), chunks=2).write(tmp_path / "ann"), device="cpu") as index:
        assert index.search([255, 0])[0].shape == (10,)
        for query in ([256, 0], [-1, 0], [0.5, 0]):
            with pytest.raises(ValueError, match="the index holds uint8"):
                index.search(query)


def test_a_norm_that_another_build_left_is_named(prefix, tmp_path):
    (tmp_path / "ann_metadata.bin").unlink()
    (tmp_path / "ann_disk.index_max_base_norm.bin").write_bytes(struct.pack("<IIf", 1, 1, 2.5))
    assert "max_base_norm.bin: it is of an inner-product index" in refusal(prefix, metric="l2")
