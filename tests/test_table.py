"""Table against numpy's indexing."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import gpusluice as gs
from frameworks import OnlyDlpack, same, to_numpy

ROWS = 1000


def saved(folder, shape, dtype):
    array = np.random.default_rng(3).integers(1, 120, shape).astype(dtype)
    np.save(folder / "table.npy", array)
    return array


@pytest.fixture
def rows(tmp_path):
    return saved(tmp_path, (ROWS, 4, 3), np.float32)


@pytest.fixture
def table(tmp_path, rows):
    with gs.Table(tmp_path / "table.npy") as table:
        yield table


@pytest.mark.parametrize("width", [1, 3, 100, 129])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_rows_of_any_width_come_in_the_framework_of_the_ids(framework, tmp_path, width, dtype):
    rows = saved(tmp_path, (ROWS, width), dtype)
    ids = np.random.default_rng(4).integers(0, ROWS, 70_000)
    ids[:2] = 0, ROWS - 1
    with gs.Table(tmp_path / "table.npy") as table:
        for wanted in (ids, ids[:7].astype(np.int32)):
            given = framework.put(wanted)
            gathered = table[given]
            assert (type(gathered), str(gathered.device)) == (type(given), str(given.device))
            assert to_numpy(gathered).dtype == dtype
            assert same(gathered, rows[wanted])


@pytest.mark.parametrize(
    "view",
    [lambda ids: ids, lambda ids: ids.T, lambda ids: ids[:, 2], lambda ids: ids[:0], lambda ids: ids[1, 1]],
    ids=["matrix", "transposed", "strided", "empty", "scalar"],
)
@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_ids_may_have_any_shape_and_integer_type(framework, table, rows, view, dtype):
    ids = np.random.default_rng(5).integers(0, 256, (6, 5)).astype(dtype)
    assert same(table[view(framework.put(ids))], rows[view(ids)])


@pytest.mark.parametrize(
    "index",
    [
        7,
        np.int16(7),
        [3, 3, 0],
        [[1], [2]],
        [],
        range(5, 9),
        np.s_[:],
        np.s_[-3:],
        np.s_[900:2000:7],
        np.s_[::-1],
        np.s_[5:5],
    ],
    ids=str,
)
def test_ints_lists_and_slices_give_what_numpy_gives(table, rows, index):
    assert same(table[index], rows[index])


def test_an_immutable_framework_makes_the_answer_itself(table, rows):
    class Immutable(OnlyDlpack):
        def __init__(self, array, device):
            super().__init__(array)
            self.__array__, self.device = array.copy, device

        def __array_namespace__(self):
            return SimpleNamespace(asarray=Immutable)

    gathered = table[Immutable(np.array([4, 1]), "its device")]
    assert (type(gathered), gathered.device) == (Immutable, "its device")
    assert same(gathered.__array__(), rows[[4, 1]])
    with pytest.raises(TypeError, match="pass out="):
        table[OnlyDlpack(np.array([4, 1]))]


def test_numpy_takes_it_as_an_array(table, rows):
    assert same(np.asarray(table), rows)
    assert table.receipt().bytes == rows.nbytes


def test_it_describes_itself(table, rows):
    assert (table.shape, table.dtype, len(table), table.row_bytes) == (rows.shape, rows.dtype, ROWS, 48)


@pytest.mark.parametrize("bad", [-1, ROWS, 2**40])
def test_an_id_out_of_range_is_named(framework, table, rows, bad):
    with pytest.raises(IndexError, match=rf"table\.npy.*id {bad} at position 2"):
        table[framework.put(np.array([1, 2, bad, 3]))]
    assert same(table[framework.put(np.array([1]))], rows[[1]])


@pytest.mark.parametrize(
    "index", [-1, ROWS, 2**63, 2**70, [0, 2**70], [-1, 2**63], np.array([2**64 - 1], np.uint64)], ids=str
)
def test_an_integer_of_any_size_out_of_range_is_an_index_error(table, index):
    with pytest.raises(IndexError):
        table[index]


@pytest.mark.parametrize(
    "index", [1.0, [0.5], "a", None, True, np.ones(ROWS, bool), (1, 2)], ids=lambda x: type(x).__name__
)
def test_what_is_no_id_is_refused(table, index):
    with pytest.raises(TypeError):
        table[index]


def test_the_padding_id_gives_zeros(framework, table, rows):
    out = framework.put(np.ones((3, 4, 3), np.float32))
    assert table.gather(framework.put(np.array([5, -1, 6])), out=out, padding_id=-1) is out
    assert same(out, np.stack([rows[5], np.zeros((4, 3)), rows[6]]))


def test_ids_and_out_may_be_in_different_places(framework, table, rows):
    ids, blank = np.array([9, 2]), np.zeros((2, 4, 3), np.float32)
    assert same(table.gather(ids, out=framework.put(blank)), rows[ids])
    assert same(table.gather(OnlyDlpack(framework.put(ids)), out=blank), rows[ids])


@pytest.mark.parametrize(
    "out", [np.zeros((1, 4, 3), np.float32), np.zeros((2, 4, 3), np.int32), np.zeros((2, 4, 6), np.float32)[..., ::2]]
)
def test_an_unfit_out_is_refused_and_left_alone(table, out):
    with pytest.raises(ValueError, match=r"table\.npy"):
        table.gather([1, 2], out=out)
    assert not out.any()


def test_an_ordered_gather_reports_its_errors_at_check(framework, tmp_path, rows):
    out = framework.put(np.zeros((2, 4, 3), np.float32))
    with gs.Table(tmp_path / "table.npy", device="cuda" if framework.on_gpu else "cpu") as table:
        table.gather_async(framework.put(np.array([8, 1])), out=out)
        table.check()
        assert same(out, rows[[8, 1]])
        table.gather_async(framework.put(np.array([8, ROWS])), out=out)
        with pytest.raises(IndexError, match=f"id {ROWS}"):
            table.check()


def test_bfloat16_is_named_by_the_caller(framework, tmp_path):
    rows = saved(tmp_path, (ROWS, 5), ml_dtypes.bfloat16)
    with gs.Table(tmp_path / "table.npy", dtype="bfloat16") as table:
        assert table.dtype == ml_dtypes.bfloat16
        gathered = table[framework.put(np.array([4, 2]))]
    assert str(gathered.dtype).endswith("bfloat16")
    assert same(gathered.view(framework.module.uint8), rows[[4, 2]].view(np.uint8))


@pytest.mark.parametrize("dtype", ["S5", "datetime64[ns]", "bool", "complex64"])
def test_a_table_of_one_dimension_may_hold_any_plain_dtype(tmp_path, dtype):
    rows = saved(tmp_path, ROWS, dtype)
    with gs.Table(tmp_path / "table.npy") as table:
        assert same(table[[5, 1]], rows[[5, 1]])


def test_a_raw_file_is_described_by_the_caller(tmp_path, rows):
    (tmp_path / "raw").write_bytes(b"head" + rows.tobytes())
    with gs.Table(tmp_path / "raw", row_bytes=48, offset=4) as table:
        assert table[7].tobytes() == rows[7].tobytes()
    with gs.Table(tmp_path / "raw", dtype=np.float32, shape=rows.shape, offset=4) as table:
        assert same(table[[7, 0]], rows[[7, 0]])


def test_the_receipt_counts_every_gather(table):
    table[[1, 2, 3]]
    table[4]
    assert table.receipt().bytes == 4 * 48


def test_bad_files_are_refused_by_name(tmp_path, rows):
    with pytest.raises(FileNotFoundError):
        gs.Table(tmp_path / "missing.npy")
    np.save(tmp_path / "fortran.npy", np.asfortranarray(rows))
    (tmp_path / "short.npy").write_bytes((tmp_path / "table.npy").read_bytes()[:-1])
    for name in ("fortran.npy", "short.npy"):
        with pytest.raises(ValueError, match=name):
            gs.Table(tmp_path / name)
    with pytest.raises(ValueError, match="gpu7"):
        gs.Table(tmp_path / "table.npy", device="gpu7")


def test_a_closed_table_says_so(table):
    table.close()
    assert table.closed
    with pytest.raises(ValueError, match="closed"):
        table[0]


def test_scattered_rows_are_gathered_at_once_and_in_the_file_after_a_flush(framework, tmp_path, rows):
    path, ids = tmp_path / "table.npy", np.array([[5, 999], [0, 5]])
    fresh = np.random.default_rng(6).random((2, 2, 4, 6), np.float32)
    with gs.Table(path, mode="r+") as table:
        table.scatter(framework.put(ids), framework.put(fresh)[..., ::2])
        table[7:9] = rows[:2].tolist()
        rows[ids], rows[7:9] = fresh[..., ::2], np.load(path)[:2]
        assert same(table[:], rows)
        table.flush()
        assert same(np.load(path), rows)
        with pytest.raises(ValueError, match="dtype"):
            table.scatter([1], np.zeros((1, 4, 3), np.int32))
        with pytest.raises(TypeError, match="one writer"):
            pickle.dumps(table)


@pytest.mark.parametrize(("count", "fills"), [(256, False), (257, True)])
def test_a_tiny_gather_from_a_mapping_passes_the_cache_by(tmp_path, framework, count, fills):
    np.save(tmp_path / "t.npy", rows := np.random.default_rng(0).integers(0, 256, (300, 512), np.uint8))
    device = "cuda" if framework.on_gpu else "cpu"
    with gs.Table(tmp_path / "t.npy", device=device, route="mapped", cache="16MiB") as table:
        for _ in range(2):
            assert same(table[framework.put(np.arange(count))], rows[:count])
        assert ("gpu-cache" in table.receipt().routes) == fills


def test_prefetched_rows_are_not_fetched_again(framework, table, rows):
    table.prefetch(framework.put(np.arange(100)))
    table.check()
    fetched = table.receipt().to_dict()["fetched_bytes"]
    assert same(table[:100], rows[:100])
    assert table.receipt().to_dict()["fetched_bytes"] == fetched >= rows[:100].nbytes


@pytest.mark.parametrize("prefetches", [False, True])
def test_a_prefetch_hides_no_route_from_a_policy(tmp_path, rows, device, prefetches):
    policy = {"exclude": {"routes_other_than": ["odirect"]}}
    # With no budget for a mapping, the rows that are in the page cache come by the route `buffered`.
    table = gs.Table(tmp_path / "table.npy", device=device, pinned=0, policy=policy)
    if prefetches:
        table.prefetch(range(ROWS))
        table.check()
    with pytest.raises(gs.Excluded, match="buffered"):
        table[:]


def test_a_pickled_table_opens_nothing_until_it_is_used(tmp_path, rows, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with gs.Table("table.npy", cache="1MiB") as table:
        pickled = pickle.dumps(table)
    monkeypatch.chdir("/")
    (tmp_path / "table.npy").rename(tmp_path / "away")
    copy = pickle.loads(pickled)
    assert (len(copy), copy.shape, copy.dtype, copy.closed) == (ROWS, rows.shape, rows.dtype, False)
    np.save(tmp_path / "table.npy", rows[1:])
    with pytest.raises(ValueError, match="shape has changed"):
        copy[0]
    (tmp_path / "away").rename(tmp_path / "table.npy")
    with copy:
        assert same(copy[[3, 1]], rows[[3, 1]])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_opens_the_table_for_itself(tmp_path, rows):
    with gs.Table(tmp_path / "table.npy", device="cpu", route="buffered") as table:
        child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not same(table[:], rows)))
        child.start()
        child.join(30)
        assert child.exitcode == 0
        assert same(table[:], rows)


def test_invalidating_refuses_a_file_that_another_has_replaced(tmp_path):
    np.save(tmp_path / "old.npy", np.zeros((9, 4)))
    np.save(tmp_path / "new.npy", np.ones((9, 4)))
    table = gs.Table(tmp_path / "old.npy", device="cpu")
    (tmp_path / "new.npy").replace(tmp_path / "old.npy")
    with pytest.raises(OSError, match="another file has taken its name"):
        table.invalidate()
    with pytest.raises(OSError, match="open it again"):
        table[[1]]


def test_scatters_land_at_exit_though_a_thread_keeps_the_table(tmp_path):
    np.save(path := tmp_path / "table.npy", np.zeros((9, 4)))
    program = """if True:
        import sys, threading, time, numpy as np, gpusluice as gs
        table = gs.Table(sys.argv[1], device="cpu", mode="r+")
        table.scatter([1], np.ones((1, 4)))
        threading.Thread(target=lambda: time.sleep(99), daemon=True).start()"""
    subprocess.run([sys.executable, "-c", program, path], check=True, timeout=60)
    assert np.load(path).sum(1).tolist() == [0, 4] + [0] * 7


def test_rows_of_another_shape_are_refused_and_nothing_is_written(tmp_path):
    np.save(tmp_path / "table.npy", np.zeros((9, 2, 4), "f4"))
    rows, ids = np.arange(24, dtype="f4").reshape(3, 8), np.array([5, 1, 2])
    with gs.Table(tmp_path / "table.npy", device="cpu", mode="r+") as table:
        for call in (table.scatter, table.gather, table.scatter_async, table.gather_async):
            with pytest.raises(ValueError, match=r"shape \(8, 3\) does not hold rows of the shape \(2, 4\)"):
                call(ids, rows.T.copy())
        assert not table[:].any()
        for fitting in (rows, rows.ravel(), rows.reshape(3, 2, 4), rows.view("u1").reshape(32, 3)):
            table[ids] = fitting
            assert np.array_equal(table[ids].ravel(), rows.ravel())


def test_an_array_of_paths_opens_and_one_of_numbers_is_refused(tmp_path):
    for path in (paths := np.array([str(tmp_path / name) for name in ("a.npy", "b.npy")])):
        np.save(path, np.arange(3))
    with gs.Table(paths) as table:
        assert table[:].tolist() == [0, 1, 2] * 2
    for wrong in (np.arange(3), 50):
        with pytest.raises(TypeError, match="opened from a path"):
            gs.Table(wrong)


def test_rows_whose_axes_are_in_another_order_are_refused(tmp_path):
    image = np.arange(24, dtype="f4").reshape(1, 2, 3, 4)
    with gs.Table.create(tmp_path / "images.npy", (1, 2, 3, 4), "f4") as table:
        for shape in [(1, 2, 3, 4), (1, 24), (1, 6, 4), (24,)]:
            table[[0]] = image.reshape(shape)
        with pytest.raises(ValueError, match="does not hold rows"):
            table[[0]] = image.transpose(0, 2, 3, 1)
        assert np.array_equal(table[[0]], image)
