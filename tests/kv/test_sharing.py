"""One store in several processes, and in several folders."""

import errno
import fcntl
import os
import random
import shutil
import time
from contextlib import ExitStack, contextmanager

import pytest

import gpusluice as gs
import processes
from kv.samples import blocks_of, keys_of, present, put, python


@contextmanager
def running(program, *arguments):
    """It has printed a line by then, and is killed afterwards."""
    with python(program + "\nprint(flush=True)\nimport time; time.sleep(60)", *arguments) as child:
        try:
            assert child.stdout.readline() == "\n"
            yield child
        finally:
            child.kill()


def test_processes_share_the_blocks_the_capacity_and_the_order_of_eviction(tmp_path):
    with gs.KvStore(tmp_path, 400, 100) as store:
        put(store, [0, 1])
        with running(
            "store = gs.KvStore(sys.argv[1]); put(store, [2, 3]); assert present(store, [1]) == [1]", tmp_path
        ):
            put(store, [4, 5])
            assert (present(store, range(6)), len(store)) == ([1, 2, 4, 5], 4)
    assert (tmp_path / "kv-blocks.bin").stat().st_size == 400


def test_a_hold_keeps_blocks_from_every_opener_until_it_is_released_or_dropped(tmp_path):
    with gs.KvStore(tmp_path, 300, 100) as store, gs.KvStore(tmp_path) as other:
        put(store, [0, 1, 2])
        with store.hold(keys_of([0, 9, 1])) as hold:
            again = other.hold(keys_of([1]))
            assert (hold.found, put(other, [3, 4]), put(store, [5, 6])) == ([True, False, True], *[[True, False]] * 2)
            assert present(other, range(7)) == [0, 1, 5]
        hold.release()
        assert put(store, [6, 7, 8]) == [True, True, False]
        del again
        assert put(store, [10, 11, 12]) == [True] * 3


def test_a_killed_process_holds_nothing_though_its_forked_child_lives(tmp_path):
    program = """
import os
store = gs.KvStore(sys.argv[1])
hold = store.hold(keys_of([0, 1]))
if os.fork() == 0:
    try:
        put(store, [9])
    except ValueError as error:
        hold.release()
        print(end="\\n" if "forked" in str(error) else "wrong", flush=True)
        open(sys.argv[2]).read()
    os._exit(0)
os.wait()
"""
    os.mkfifo(gate := tmp_path / "gate")
    with gs.KvStore(tmp_path / "kv", 200, 100) as store:
        put(store, [0, 1])
        with running(program, tmp_path / "kv", gate):
            assert put(store, [2]) == [False]
        with gate.open("w"):
            assert put(store, [2, 3]) == [True, True]


WORK = """
import random
store, draw = gs.KvStore(sys.argv[1].split(","), 24 << 14, "16k"), random.Random(sys.argv[2])
truth = blocks_of(range(60), store.block_bytes)
print(flush=True)
while True:
    numbers = draw.sample(range(60), draw.randint(1, 4))
    keys = keys_of(numbers)
    match draw.randrange(8):
        case 0 | 1:
            store.put(keys, truth[numbers])
        case 2:
            store.put(keys, truth[numbers], background=True).wait()
        case 3:
            store.put_async(keys, truth[numbers]).wait()
        case 4:
            present(store, numbers)
        case 5:
            gs.KvStore(sys.argv[1].split(",")).close()
        case _:
            with store.hold(keys) as hold:
                store.put(keys_of(others := draw.sample(range(60), 3)), truth[others])
                assert set(present(store, numbers)) >= {n for n, found in zip(numbers, hold.found) if found}
    assert store.stats()["damaged"] == 0
"""


@pytest.mark.parametrize("names", ["a", "abc"])
def test_a_soak_of_processes_that_are_killed_leaves_every_block_right_and_none_held(tmp_path, names):
    folders, draw = [tmp_path / name for name in names], random.Random(0)
    rounds = int(float(os.environ.get("GPUSLUICE_SOAK_SECONDS", "0")) * 4) or 12
    with ExitStack() as stack:

        def start(seed):
            child = stack.enter_context(python(WORK, ",".join(map(str, folders)), seed))
            stack.callback(child.kill)
            return child

        children = [start(seed) for seed in range(3)]
        for seed in range(3, 3 + rounds):
            victim = children.pop(0)
            assert victim.stdout.readline() == "\n"
            time.sleep(draw.uniform(0, 0.2))
            victim.kill()
            assert victim.wait() == -9
            children.append(start(seed))
        store = gs.KvStore(folders)
        assert [child.poll() for child in children] == [None] * 3
    kept = present(store, range(60))
    assert (len(kept) > 0, store.stats()["damaged"]) == (True, 0)
    assert (put(store, range(100, 124)), len(store)) == ([True] * 24, 24)
    store.close()
    (folders[0] / "kv-directory.bin").unlink()
    assert present(gs.KvStore(folders), range(124)) == [*range(100, 124)]


def test_the_lock_of_the_first_release_and_a_shared_store_exclude_each_other(tmp_path):
    store = gs.KvStore(tmp_path, block_bytes=8)
    with (tmp_path / "kv-index.bin").open("rb") as index:
        with store, pytest.raises(BlockingIOError):
            fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(OSError, match="earlier release") as caught:
            gs.KvStore(tmp_path)
    assert caught.value.errno == errno.EBUSY


def test_a_file_system_that_cannot_share_it_refuses_the_second_opener(tmp_path):
    program = """
        import errno, sys, pathlib, pytest, fuse, gpusluice as gs
        from kv.samples import present, put

        folder = pathlib.Path(sys.argv[1])
        (folder / "backing").mkdir()
        with fuse.mounted(fuse.Disk(folder / "backing"), folder / "kv"):
            with gs.KvStore(folder / "kv", block_bytes=100) as store:
                put(store, [1])
                with pytest.raises(OSError, match="own drives") as caught:
                    gs.KvStore(folder / "kv")
            with gs.KvStore(folder / "kv") as store:
                assert (caught.value.errno, present(store, [1])) == (errno.EBUSY, [1])
    """
    processes.run(program, tmp_path, mounts=True)


@pytest.mark.parametrize("seed", range(6))
def test_a_damaged_directory_gives_no_wrong_block_and_no_hang(tmp_path, seed):
    with gs.KvStore(tmp_path, 3000, 100) as store:
        put(store, range(25))
    directory, draw = tmp_path / "kv-directory.bin", random.Random(seed)
    data = bytearray(directory.read_bytes())
    for _ in range(10 * 2**seed):
        data[draw.randrange(8, 2000)] = draw.choice([0, 1, 7, 255])
    directory.write_bytes(data)
    with gs.KvStore(tmp_path) as store:
        for first in range(0, 90, 3):
            put(store, range(first, first + 3))
            present(store, range(90))
        assert present(store, range(87, 90))


def test_a_directory_that_is_cut_short_is_an_error_while_open_and_is_rebuilt_afterwards(tmp_path):
    store = gs.KvStore(tmp_path, block_bytes=8)
    put(store, range(200))
    os.truncate(tmp_path / "kv-directory.bin", 0)
    with pytest.raises(OSError, match="cut short"):
        present(store, range(200))
    with pytest.raises(OSError, match="once they have closed"):
        gs.KvStore(tmp_path)
    store.close()
    assert len(present(gs.KvStore(tmp_path), range(200))) == 200


def test_a_copy_of_an_open_store_is_a_store_of_its_own(tmp_path):
    with gs.KvStore(tmp_path / "kv", 200, 100) as store:
        put(store, [0, 1])
        with store.hold(keys_of([0, 1])):
            copy = gs.KvStore(shutil.copytree(tmp_path / "kv", tmp_path / "copy"))
        assert (put(copy, [2]), present(copy, range(3)), present(store, range(3))) == ([True], [0, 2], [0, 1])


def test_blocks_are_dealt_among_folders_which_must_be_named_in_their_order(tmp_path):
    a, b, c = folders = [tmp_path / name for name in "abc"]
    with gs.KvStore(folders, 700, 100) as store:
        assert put(store, range(8)) == [True] * 7 + [False]
        with pytest.raises(ValueError, match="folder"):
            store.pager(device="cpu")
    assert [(folder / "kv-blocks.bin").read_bytes() for folder in folders] == [
        blocks_of(range(first, 7, 3), 100).tobytes() for first in range(3)
    ]
    for wrong, message in [
        (a, "made with 3"),
        ([a, c, b], "another place"),
        ([b, a, c], "further folder"),
        ([a, b, b], "twice"),
        ([tmp_path / "new", a], "another store's"),
        ([tmp_path / "d", tmp_path / "e", tmp_path / "f/../e"], "twice"),
        ([], "needs a folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            gs.KvStore(wrong, block_bytes=100)
    with pytest.raises(FileNotFoundError, match="unmounted"):
        gs.KvStore([a, b, tmp_path / "unmounted"])
    moved = (b / "kv-blocks.bin").rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="kv-blocks"):
        gs.KvStore(folders)
    moved.rename(b / "kv-blocks.bin")
    assert present(gs.KvStore(folders), range(8)) == [*range(7)]


@pytest.mark.parametrize("names", ["a", "abc"])
def test_a_smaller_capacity_keeps_the_most_recently_used_blocks(tmp_path, names):
    folders = [tmp_path / name for name in names]
    with gs.KvStore(folders, 2000, 100) as store:
        put(store, range(20))
        present(store, [19, 2, 11, 17])
    with gs.KvStore(folders, 400) as store:
        assert present(store, range(20)) == [2, 11, 17, 19]
    assert sum(file.stat().st_size for file in tmp_path.glob("*/kv-blocks.bin")) == 400


def test_a_shrinking_that_ended_before_its_files_were_cut_keeps_its_blocks(tmp_path):
    with gs.KvStore(tmp_path, block_bytes="64k") as store:
        put(store, range(20))
        present(store, range(10, 20))
    whole = {path: path.read_bytes() for path in (tmp_path / "kv-index.bin", tmp_path / "kv-blocks.bin")}
    gs.KvStore(tmp_path, 10 << 16).close()
    for path, old in whole.items():
        with path.open("ab") as file:
            file.write(old[file.tell() :])
    (tmp_path / "kv-directory.bin").unlink()
    with gs.KvStore(tmp_path) as store:
        assert present(store, range(20)) == [*range(10, 20)]


def test_a_kill_while_it_shrinks_leaves_the_kept_blocks_whole(tmp_path):
    with gs.KvStore(tmp_path / "full", block_bytes="64k") as store:
        put(store, range(200))
        present(store, range(100, 200))
    for delay in (0, 0.002, 0.005, 0.01, 0.03):
        folder = shutil.copytree(tmp_path / "full", tmp_path / str(delay))
        with python("print(flush=True); gs.KvStore(sys.argv[1], 100 << 16)", folder) as child:
            child.stdout.readline()
            time.sleep(delay)
            child.kill()
        with gs.KvStore(folder, 100 << 16) as store:
            assert (present(store, range(200)), store.stats()["damaged"]) == ([*range(100, 200)], 0)


def test_stats_count_hits_and_misses_of_gets_and_of_lookups(tmp_path):
    with gs.KvStore(tmp_path, 300, 100) as store:
        put(store, [0, 1, 2])
        present(store, [0, 1, 7])
        store.longest_prefix(keys_of([0, 7, 1]))
        store.hold(keys_of([0, 7, 1])).release()
        put(store, [3])
    counts = {"hits": 2, "misses": 1, "lookup_hits": 3, "lookup_misses": 3, "evicted": 1, "damaged": 0}
    assert store.stats() == {"blocks": 3, "capacity": 3, **counts}
