"""read_many, write_many and load_npy."""

import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import gpusluice as gs
from benchmarks import pagecache
from frameworks import POISON, same, to_numpy
from processes import run

# On both sides of a page, a task, and the length from which a file is opened as a File.
SIZES = [0, 1, 4095, 4096, 131072, 131073, (2 << 20) + 5, 4 << 20, (4 << 20) + 1]


@pytest.fixture
def files(tmp_path, data):
    contents = {tmp_path / f"{number}.bin": data[number * 999 :][:size] for number, size in enumerate(SIZES * 2)}
    for path, content in contents.items():
        content.tofile(path)
    return contents


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("route", ["auto", "buffered", "odirect", "mapped"])
def test_each_buffer_gets_its_files_bytes_from_its_offset(files, framework, route, background):
    wanted = [
        (path, content[len(content) // 3 * (number % 2) :]) for number, (path, content) in enumerate(files.items())
    ]
    entries = [(path, framework.poisoned(len(part)), len(files[path]) - len(part)) for path, part in wanted]
    answer = gs.read_many(iter(entries), route, background=background)
    receipt = answer.wait() if background else answer
    assert all(same(array, part) for (_, array, _), (_, part) in zip(entries, wanted, strict=True))
    assert receipt.bytes == sum(len(array) for _, array, _ in entries)
    assert route == "auto" or set(receipt.routes) <= {route}


def test_the_receipt_tells_cold_files_from_warm_ones(files):
    small = {path: content for path, content in files.items() if 0 < len(content) <= 4 << 20}
    entries = [(path, np.empty_like(content)) for path, content in small.items()]
    for path in small:
        pagecache.evict(path)
    assert gs.read_many(entries).page_cache_share < 0.5
    assert all(same(array, small[path]) for path, array in entries)
    assert gs.read_many(entries).page_cache_share == 1


def test_open_files_and_paths_mix_and_one_file_may_be_read_twice(path, data, framework):
    arrays = [framework.poisoned(1000) for _ in range(4)]
    with gs.open(path) as file:
        entries = zip([file, str(path), bytes(path), file], arrays, [5, 5, 7000, 1 << 20], strict=True)
        assert gs.read_many(list(entries)).bytes == 4000
    assert all(same(array, data[at:][:1000]) for array, at in zip(arrays, [5, 5, 7000, 1 << 20], strict=True))
    assert gs.read_many([]).bytes == 0


@pytest.mark.parametrize("background", [False, True])
def test_each_file_is_replaced_by_its_buffer(files, framework, tmp_path, background):
    contents = dict(zip([*files, tmp_path / "new"], [*reversed(files.values()), np.ones(9, np.uint8)], strict=True))
    answer = gs.write_many(
        [(path, framework.put(content)) for path, content in contents.items()], background=background
    )
    assert (answer.wait() if background else answer).bytes == sum(map(len, contents.values()))
    assert all(path.read_bytes() == content.tobytes() for path, content in contents.items())


def test_an_open_file_is_written_at_its_offset(tmp_path):
    (tmp_path / "a").write_bytes(b"0123456789")
    with gs.open(tmp_path / "a", "r+") as file:
        gs.write_many([(file, b"xx", 2), (file, b"y", 9)])
    assert (tmp_path / "a").read_bytes() == b"01xx45678y"


@pytest.mark.parametrize(
    ("name", "rest", "error"),
    [
        ("absent", (bytearray(1),), FileNotFoundError),
        ("short", (bytearray(4),), EOFError),
        ("short", (bytearray(1), 3), EOFError),
        ("short", (bytearray(1), -1), ValueError),
        ("short", (bytearray(1), 1.5), TypeError),
        ("short", (b"x",), ValueError),
        ("short", ("text",), TypeError),
        ("short", (np.zeros(4, np.uint8)[::2],), ValueError),
        ("folder", (bytearray(1),), IsADirectoryError),
        ("pipe", (bytearray(1),), OSError),
    ],
)
def test_a_bad_entry_is_named_before_anything_is_read(tmp_path, path, name, rest, error):
    (tmp_path / "short").write_bytes(b"abc")
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    good = np.full(100, POISON, np.uint8)
    with pytest.raises(error, match=str(tmp_path / name)):
        gs.read_many([(path, good), (tmp_path / name, *rest)])
    assert (good == POISON).all()


def test_entries_that_are_not_entries_or_that_overlap_are_refused(path):
    memory = np.zeros(10, np.uint8)
    for entries in ([path], [(path,)], (path, memory), {path: memory}):
        with pytest.raises(TypeError, match=r"an entry is \(path, buf\)"):
            gs.read_many(entries)
    with pytest.raises(ValueError, match="overlap"):
        gs.read_many([(path, memory[:6]), (path, memory[5:])])
    with pytest.raises(ValueError, match="URL"):
        gs.read_many([("ftp://bucket/key", memory)])


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (("no/folder", b"x"), FileNotFoundError, "no/folder"),
        (("folder/", b"x"), FileNotFoundError, "folder"),
        (("dangling", b"x"), FileNotFoundError, "dangling"),
        (("./old", b"x"), ValueError, "both write it"),
        (("link", b"x"), ValueError, "both write it"),
        (("other", b"x", 5), ValueError, "written whole"),
    ],
)
def test_a_bad_entry_is_named_before_anything_is_written(tmp_path, monkeypatch, bad, error, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").write_bytes(b"old")
    (tmp_path / "link").symlink_to("old")
    (tmp_path / "dangling").symlink_to("no/folder")
    with pytest.raises(error, match=message):
        gs.write_many([("old", b"new"), ("new", b"new"), bad])
    (tmp_path / "dangling").unlink()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old": b"old", "link": b"old"}


def test_a_policy_steers_and_judges_the_call(files):
    entries = [(path, np.empty_like(content)) for path, content in files.items()]
    receipt = gs.read_many(entries, policy={"exclude": {"routes_other_than": ["odirect"]}})
    assert list(receipt.routes) == ["odirect"]
    with pytest.raises(gs.Excluded):
        gs.read_many(entries, "buffered", {"exclude": {"routes_other_than": ["odirect"]}})


@pytest.mark.parametrize("route", ["auto", "odirect"])
def test_thousands_of_files_need_few_descriptors(tmp_path, route):
    program = """
        import resource, sys, numpy as np, gpusluice as gs
        from benchmarks import pagecache
        from pathlib import Path
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        rows = np.random.default_rng(0).integers(0, 256, (2000, 4096), np.uint8)
        paths, out = [Path(sys.argv[1], str(number)) for number in range(len(rows))], np.zeros_like(rows)
        gs.write_many(zip(paths, rows), sys.argv[2])
        for path in paths[:200]:
            pagecache.evict(path)
        gs.read_many(zip(paths, out), sys.argv[2])
        assert np.array_equal(out, rows)
    """
    run(program, tmp_path, route)


ARRAYS = [
    np.arange(24, dtype=np.float32).reshape(2, 3, 4),
    np.asfortranarray(np.arange(24, dtype=np.int16).reshape(2, 3, 4)),
    np.array(3.5),
    np.zeros((0, 5), np.int64),
    np.array([True, False]),
    np.arange(1 << 20, dtype=np.complex64),
]


def test_npy_files_load_as_numpy_loads_them(tmp_path, framework):
    paths = [tmp_path / f"{number}.npy" for number in range(len(ARRAYS))]
    for path, array in zip(paths, ARRAYS, strict=True):
        np.save(path, array)
    where = "cuda" if framework.on_gpu else "cpu", framework.module.__name__
    arrays = gs.load_npy(paths, *where)
    assert arrays.receipt.bytes == sum(array.nbytes for array in ARRAYS)
    for array, path in zip([*arrays, gs.load_npy(paths[1], *where)], [*paths, paths[1]], strict=True):
        np.testing.assert_array_equal(to_numpy(array), np.load(path), strict=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 130), "cut short"),
        (lambda path: path.write_text("1,2,3\n4,5,6\n7,8,9\n"), "not a .npy file"),
        (lambda path: np.save(path, np.zeros(2, ">f4")), "big-endian"),
        (lambda path: np.save(path, np.array([{}]), allow_pickle=True), "pickled"),
    ],
)
def test_an_npy_file_that_cannot_be_loaded_is_named(tmp_path, damage, message):
    for name in ("good.npy", "bad.npy"):
        np.save(tmp_path / name, np.zeros(10))
    damage(tmp_path / "bad.npy")
    with pytest.raises(ValueError, match=f"bad.npy.*{message}"):
        gs.load_npy([tmp_path / "good.npy", tmp_path / "bad.npy"], "cpu", "numpy")


def test_an_npy_file_that_is_replaced_after_its_header_was_read_is_an_error(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.zeros(10, np.float64))
    np.save(tmp_path / "b.npy", np.ones(10, np.int64))
    empty = np.empty

    def replace_and_allocate(*arguments):
        os.replace(tmp_path / "b.npy", tmp_path / "a.npy")
        return empty(*arguments)

    monkeypatch.setattr(np, "empty", replace_and_allocate)
    with pytest.raises(OSError, match="changed while"):
        gs.load_npy(tmp_path / "a.npy", "cpu", "numpy")


def test_a_file_that_may_not_be_written_is_named_before_another_is_emptied(tmp_path):
    program = """
        import os, sys, pytest, gpusluice as gs

        os.chdir(sys.argv[1])
        if os.geteuid() == 0:
            os.setuid(65534)
        with pytest.raises(PermissionError, match="locked"):
            gs.write_many([("free", b"new"), ("locked", b"new")])
    """
    for name, mode in [("free", 0o666), ("locked", 0o444)]:
        (tmp_path / name).write_bytes(b"old")
        (tmp_path / name).chmod(mode)
    tmp_path.chmod(0o755)
    run(program, tmp_path)
    assert (tmp_path / "free").read_bytes() == b"old"


def test_open_files_are_checked_with_the_rest_before_anything_moves(tmp_path):
    (path := tmp_path / "a").write_bytes(b"0123456789")
    first, second = bytearray(4), bytearray(11)
    with gs.open(path, "r+") as file, gs.open(path) as again:
        with pytest.raises(ValueError, match="both write it"):
            gs.write_many([(file, b"x", 50), (path, b"y")])
        with pytest.raises(EOFError):
            gs.read_many([(file, first), (again, second)])
    assert (path.read_bytes(), first) == (b"0123456789", bytes(4))


def test_calls_that_name_one_path_keep_their_order(tmp_path):
    path, outs = tmp_path / "a", [np.zeros(4096, np.uint8) for _ in range(3)]
    for _ in range(5):
        jobs = [gs.write_many([(path, np.full(8 << 20, 1, np.uint8))], background=True)]
        jobs.append(gs.read_many([(path, outs[0], 7 << 20)], background=True))
        jobs.append(gs.write_many([(path, np.full(4096, 2, np.uint8))], background=True))
        jobs.append(gs.read_many([(path, outs[1])], background=True))
        gs.read_many([(path, outs[2])])
        for job in jobs:
            job.wait()
        assert ([set(out.tolist()) for out in outs], path.stat().st_size) == ([{1}, {2}, {2}], 4096)


@pytest.mark.parametrize("spelling", ["real/../real/a", "linked/a", "link", "hard"])
def test_calls_keep_their_order_by_any_path_to_a_file(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "real/a").parent.mkdir()
    os.symlink("real", "linked")
    os.symlink("linked/a", "link")
    if spelling == "hard":
        path.touch()
        os.link(path, "hard")
    end, last = (32 << 20) - 1, bytearray(1)
    for value, writer, reader in [(1, spelling, path), (4, path, spelling)]:
        gs.write_many([(writer, np.full(end + 1, value, np.uint8))], background=True)
        gs.read_many([(reader, last, end)])
        assert last[0] == value
        with gs.open(writer, "r+") as file:
            file.write(np.full(end + 1, value + 1, np.uint8), background=True)
            gs.read_many([(reader, last, end)])
            assert last[0] == value + 1
        job = gs.read_many([(reader, out := np.zeros(end + 1, np.uint8))], background=True)
        gs.write_many([(writer, b"short")])
        job.wait()
        assert out[-1] == value + 1


def test_a_file_and_calls_that_name_its_path_keep_their_order(tmp_path):
    path, out = tmp_path / "a", np.zeros(16 << 20, np.uint8)
    for value in range(1, 13, 4):
        gs.write_many([(path, np.full_like(out, value))], background=True)
        with gs.open(path, "r+") as file:
            early = file.read_into(first := np.zeros_like(out), background=True)
            gs.write_many([(path, np.full_like(out, value + 1))], background=True)
            file.read_into(out)
            early.wait()
            assert (np.unique(first).tolist(), np.unique(out).tolist()) == ([value], [value + 1])
            for step, write in enumerate([partial(file.write, background=True), file.write_async], 2):
                write(np.full_like(out, value + step))
                gs.read_many([(path, out)])
                assert np.unique(out).tolist() == [value + step]


@pytest.mark.parametrize("by_name", [False, True])
def test_a_stream_ordered_write_lands_after_an_earlier_background_one(tmp_path, by_name):
    path, earlier = tmp_path / "a", np.full(32 << 20, 2, np.uint8)
    with gs.open(path, "w") as file:
        gs.write_many([(path, earlier)], background=True) if by_name else file.write(earlier, background=True)
        file.write_async(b"late", len(earlier) - 4)
    assert path.read_bytes()[-5:] == b"\2late"


def test_a_files_size_and_sync_wait_for_a_job_that_replaces_it(tmp_path):
    with gs.open(path := tmp_path / "a", "w") as file:
        gs.write_many([(path, bytes(32 << 20))], background=True)
        assert file.size == 32 << 20
        job = gs.write_many([(path, bytes(32 << 20))], background=True)
        file.sync()
        assert job.done()
        file.write(bytes(32 << 20), file.size, background=True)
        assert file.size == 64 << 20


def test_jobs_that_two_threads_queue_at_once_take_turns(tmp_path):
    contents, barrier = [b"a" * (8 << 20), b"b" * (1 << 20)], threading.Barrier(2)

    def queue(content):
        barrier.wait()
        return gs.write_many([(tmp_path / "a", content)], background=True)

    with ThreadPoolExecutor(2) as pool:
        for _ in range(100):
            for job in pool.map(queue, contents):
                job.wait()
            assert (tmp_path / "a").read_bytes() in contents


def test_a_file_is_opened_after_the_job_that_writes_it(tmp_path):
    np.save(stored := io.BytesIO(), array := np.arange(1 << 20))

    def written(name):
        gs.write_many([(tmp_path / name, stored.getvalue())], background=True)
        return tmp_path / name

    assert np.array_equal(gs.load_npy(written("a"), device="cpu", framework="numpy"), array)
    with gs.Table(written("b"), device="cpu") as table, gs.Volume(written("c"), device="cpu") as volume:
        assert (table[len(array) - 1], volume.size) == (array[-1], len(stored.getvalue()))


def test_a_file_is_not_replaced_by_a_mapping_of_itself(tmp_path):
    paths = [tmp_path / name for name in ("a", "b c")]
    for path in paths:
        path.write_bytes(path.name[:1].encode() * 9000)
    first, second = (np.memmap(path, mode="r") for path in paths)
    for entries in [(paths[0], first)], [(paths[1], second[4096:])], [(paths[0], second), (paths[1], b"new")]:
        with pytest.raises(ValueError, match="a buffer is a mapping of it"):
            gs.write_many(entries)
    assert [path.read_bytes() for path in paths] == [b"a" * 9000, b"b" * 9000]
    gs.write_many([(paths[0], second)])
    assert paths[0].read_bytes() == b"b" * 9000


def test_a_small_file_that_is_being_replaced_arrives_as_one_of_its_versions(tmp_path):
    path, out, stop = tmp_path / "file", np.zeros(4 << 20, np.uint8), threading.Event()
    for value in (0, 1):
        np.full(len(out), value, np.uint8).tofile(tmp_path / str(value))

    def publish(value):
        os.link(tmp_path / str(value), tmp_path / "next")
        os.replace(tmp_path / "next", path)

    def keep_publishing():
        while not stop.is_set():
            publish(1)
            publish(0)

    publish(0)
    (publisher := threading.Thread(target=keep_publishing)).start()
    try:
        for _ in range(50):
            gs.read_many([(path, out)])
            assert out.min() == out.max()
    finally:
        stop.set()
        publisher.join()
