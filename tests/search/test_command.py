"""`gpusluice search`, and the files that queries come in."""

import json

import numpy as np
import pytest

import gpusluice as gs
from search.synthetic import Index, distances, matrix, vectors


def test_the_ids_the_distances_and_the_receipt_are_saved(small, prefix, queries, device, command, tmp_path):
    np.save(tmp_path / "q.npy", queries)
    outputs = "--out ids.npy --distances d.npy --receipt r.json --json"
    ended = command(f"ann --queries q.npy --k 5 --complexity 20 --beam-width 2 --cache 8k --device {device} {outputs}")
    assert (ended.returncode, ended.stderr) == (0, "")
    expected, reads = zip(*(small.search(query, 5, 20, 2) for query in queries), strict=True)
    ids = np.load(tmp_path / "ids.npy")
    assert ids.tolist() == list(expected)
    assert np.array_equal(
        np.load(tmp_path / "d.npy"), np.take_along_axis(distances(queries, small.points, "l2"), ids, 1)
    )
    receipt = json.loads(ended.stdout)
    assert receipt == json.loads((tmp_path / "r.json").read_text())
    assert receipt["search"]["reads_per_query"] == sum(reads) / 20
    assert 0 < receipt["cache"]["hit_rate"] < 1


@pytest.mark.parametrize(
    ("dtype", "names"),
    [("float32", "q.fbin q.bin Q.FBIN q"), ("int8", "q.i8bin q.bin"), ("uint8", "q.u8bin q.bin")],
)
def test_diskanns_query_files_give_what_arrays_do(dtype, names, command, tmp_path):
    model, queries = Index(vectors(300, 16, dtype), chunks=4), vectors(5, 16, dtype, seed=1)
    expected = [model.search(query, 10, 100, 4)[0] for query in queries]
    with gs.VectorIndex(model.write(tmp_path / "ann"), device="cpu") as index:
        for name in names.split():
            (tmp_path / name).write_bytes(matrix(queries))
            assert index.search(tmp_path / name)[0].tolist() == expected
            assert command(f"ann --queries {name} --k 10 --out ids.npy --device cpu").returncode == 0
            assert np.load(tmp_path / "ids.npy").tolist() == expected


@pytest.mark.parametrize("name", ["ann", "ann_disk.index", "."])
def test_an_index_is_named_by_its_prefix_its_file_or_its_folder(name, prefix, queries, command, tmp_path):
    np.save(tmp_path / "one.npy", queries[0])
    assert command(f"{name} --queries one.npy --k 3 --out ids.npy --device cpu").returncode == 0
    assert np.load(tmp_path / "ids.npy").shape == (1, 3)


def test_a_failure_names_its_file_and_changes_none(small, prefix, queries, command, tmp_path):
    for name, array in {
        "q": queries,
        "wide": np.tile(queries, 2),
        "double": queries.astype(float),
        "cube": queries[None],
    }.items():
        np.save(tmp_path / name, array)
    files = {
        "short.fbin": matrix(queries)[:-1],
        "quarter.fbin": matrix(queries)[: 8 + queries.size],
        "bytes.bin": matrix(queries.astype(np.int8)),
        "nan.fbin": matrix(queries * np.float32("nan")),
        "huge.bin": b"\xff" * 8,
        "q.csv": b"1,2,3\n4,5,6\n",
        "empty.npy": b"",
        "ids.npy": b"earlier",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    small.write(tmp_path / "second")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for words, status, message in [
        ("ann --queries wide.npy", 2, "wide.npy: the queries have 32 dimensions, and the index ann_disk.index has 16"),
        ("ann --queries double.npy", 2, "double.npy: the queries are float64"),
        ("ann --queries bytes.bin", 2, "bytes.bin: the queries are int8 or uint8"),
        ("ann --queries nan.fbin", 2, "nan.fbin: query 0 holds a NaN"),
        ("ann --queries cube.npy", 1, "cube.npy: it holds"),
        ("ann --queries short.fbin", 1, "short.fbin: its header claims 20 queries"),
        ("ann --queries quarter.fbin", 1, "quarter.fbin: its header claims 20 queries"),
        ("ann --queries huge.bin", 1, "huge.bin: its header claims"),
        ("ann --queries q.csv", 1, "q.csv: it holds no queries that can be read: give a .npy file"),
        ("ann --queries empty.npy", 1, "empty.npy: the file is cut short"),
        ("absent --queries q.npy", 1, "absent_disk.index: cannot open it"),
        (". --queries q.npy", 2, "holds 2 indexes"),
        ("ann --queries q.npy --metric manhattan", 2, "use l2, mips"),
        ("ann --queries q.npy --dtype int8", 2, "ann_metadata.bin: the index was built with the dtype float32"),
        ("ann --queries q.npy --complexity 0", 2, "the complexity is 0"),
        ("ann --queries q.npy --distances ann_pq_pivots.bin", 2, "would overwrite ann_pq_pivots.bin"),
        ("ann --queries q.npy --distances ids.npy", 2, "would overwrite ids.npy"),
    ]:
        ended = command(f"{words} --k 3 --out ids.npy --device cpu")
        assert (ended.returncode, ended.stdout) == (status, ""), words
        assert message in ended.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
