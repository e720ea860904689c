import errno
import os
import shutil
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpusluice as gs
from c_programs import host_kernel
from frameworks import same
from kv.samples import blocks_of, flip, keys_of, present, put, python, sealed


@pytest.mark.parametrize("is_async", [False, True])
def test_one_damaged_block_of_a_hundred_is_absent_until_it_is_put_again(tmp_path, framework, is_async, caplog):
    keys, out = keys_of(range(100)), framework.poisoned((100, 5000))
    with gs.KvStore(tmp_path, block_bytes=5000) as store:
        put(store, range(100))
        flip(tmp_path / "kv-blocks.bin", 38 * 5000 - 1)
        found = store.get_async(keys, out).wait() if is_async else store.get(keys, out)
        assert (found, store.longest_prefix(keys)) == ([number != 37 for number in range(100)], 37)
        assert same(out[38:], blocks_of(range(38, 100), 5000))
    assert store.stats()["damaged"] == 1
    assert "1 damaged block" in caplog.text
    with gs.KvStore(tmp_path) as store:
        assert store.longest_prefix(keys) == 37
        put(store, range(100))
        assert len(present(store, range(100))) == 100


def test_a_file_that_is_cut_short_or_has_a_damaged_record_loses_only_those_blocks(tmp_path):
    blocks = tmp_path / "kv-blocks.bin"
    with gs.KvStore(tmp_path, block_bytes=100) as store:
        put(store, range(8))
        os.truncate(blocks, 799)
        with pytest.raises(EOFError, match=r"kv-blocks\.bin"):
            present(store, range(8))
        assert present(store, range(8)) == [*range(7)]
    os.truncate(blocks, 699)
    flip(tmp_path / "kv-index.bin", 64 * 3 + 33)
    with gs.KvStore(tmp_path) as store:
        assert (len(store), present(store, range(8))) == (5, [0, 1, 3, 4, 5])
        put(store, range(8))
        assert len(present(store, range(8))) == 8


def test_a_job_that_failed_unasked_is_raised_by_flush_once(tmp_path):
    with gs.KvStore(tmp_path, block_bytes=100) as store:
        put(store, [0])
        os.truncate(tmp_path / "kv-blocks.bin", 99)
        store.get_async(keys_of([0]), np.zeros(100, np.uint8))
        with pytest.raises(EOFError):
            store.flush()


def test_threads_that_put_get_and_evict_at_once_never_mix_up_keys(tmp_path, framework):
    size = 9000
    truth = blocks_of(range(60), size)

    def work(seed):
        random, hits = np.random.default_rng(seed), 0
        for _ in range(60):
            numbers, is_async = random.integers(0, 60, 4), random.random() < 0.5
            if random.random() < 0.5:
                keys, blocks = keys_of(numbers), framework.put(truth[numbers])
                assert all(store.put_async(keys, blocks).wait() if is_async else store.put(keys, blocks))
                continue
            keys, out = keys_of(numbers), framework.poisoned((4, size))
            found = store.get_async(keys, out).wait() if is_async else store.get(keys, out)
            assert all(same(out[row], truth[numbers[row]]) for row in np.flatnonzero(found).tolist())
            hits += sum(found)
        return hits

    with gs.KvStore(tmp_path, 16 * size, size) as store, ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(work, range(4))) > 40
    assert (store.stats()["damaged"], store.stats()["evicted"] > 100) == (0, True)


def test_three_times_the_capacity_keeps_the_newest_blocks_and_those_in_use(tmp_path):
    with gs.KvStore(tmp_path, 10 * 1000 + 999, 1000) as store:
        for first in range(0, 30, 3):
            assert all(put(store, range(first, first + 3)))
            assert store.longest_prefix(keys_of([0])) == 1
        assert store.stats().items() >= {"blocks": 10, "capacity": 10, "evicted": 20, "damaged": 0}.items()
    assert (tmp_path / "kv-blocks.bin").stat().st_size == 10_000
    with gs.KvStore(tmp_path) as store:
        # The order of use survives, and a sequence loses its end first.
        put(store, [99])
        assert present(store, range(30)) == [0, 21, 22, *range(24, 30)]
        assert put(store, range(100, 130)) == [True] * 10 + [False] * 20
    with gs.KvStore(tmp_path, capacity=4000) as store:
        assert len(present(store, range(130))) == 4
    assert (tmp_path / "kv-blocks.bin").stat().st_size == 4000


FILL = """
with gs.KvStore(sys.argv[1], "1GiB", "64k") as store:
    assert all(all(put(store, range(first, first + 5))) for first in range(0, 100, 5))
    kept = present(store, range(100))
    print(len(kept), kept[-5:] == [*range(95, 100)])
try:
    put(gs.KvStore(sys.argv[1] + "/large", "1GiB", "2MiB"), [0])
except OSError as error:
    print(error.errno)
"""


def test_a_limit_on_the_files_size_makes_the_store_full_early(tmp_path):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    assert python(limit + FILL, tmp_path).communicate()[0].split() == ["16", "True", str(errno.EFBIG)]


def test_a_full_disk_makes_the_store_full_early(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"', tmp_path]
    if subprocess.run(["env", *mount, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs a mount namespace, for a small file system")
    assert python(FILL, tmp_path, within=mount).communicate()[0].split() == ["15", "True", str(errno.ENOSPC)]


@pytest.mark.parametrize("call", ["put(keys, blocks)", "put_async(keys, blocks).wait()"])
def test_after_a_kill_at_any_moment_each_block_is_whole_or_absent(tmp_path, call):
    program = f"""
store = gs.KvStore(sys.argv[1], "3MiB", "256k")
truth = blocks_of(range(40), store.block_bytes)
for first in range(int(sys.argv[2]), 1 << 30, 4):
    keys, blocks = keys_of(range(first % 40, first % 40 + 4)), truth[first % 40 :][:4]
    store.{call}
    print(first % 40, flush=True)
"""
    for round_, delay in enumerate(np.random.default_rng(0).uniform(0, 0.05, 6)):
        with python(program, tmp_path, 4 * round_) as child:
            first = child.stdout.readline()
            time.sleep(delay)
            child.kill()
            last = int((first + child.stdout.read()).split()[-1])
        with gs.KvStore(tmp_path) as store:
            claimed, kept = len(store), present(store, range(40))
            assert (len(kept), store.stats()["damaged"]) == (claimed, 0)
            assert set(kept) >= set(range(last, last + 4))


def test_a_store_that_is_not_what_was_asked_for_is_refused_and_left_alone(tmp_path):
    for options, message in [({}, "needs block_bytes"), ({"block_bytes": 0}, "above zero")]:
        with pytest.raises(ValueError, match=message):
            gs.KvStore(tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())
    with gs.KvStore(tmp_path, block_bytes=8) as store:
        put(store, [0])
    index = tmp_path / "kv-index.bin"
    whole = index.read_bytes()
    for header, options, message in [
        (whole[:64], {"block_bytes": 16}, "have 8 bytes, not 16"),
        (whole[:64], {"capacity": 7}, "holds no block"),
        (sealed(whole[:8] + struct.pack("<Q", 3) + whole[16:56], 0), {}, "version 3"),
        (whole[:16] + b"\x09" + whole[17:64], {}, "damaged"),
        (b"notes".ljust(64), {"block_bytes": 8}, "not the index"),
    ]:
        index.write_bytes(header + whole[64:])
        with pytest.raises(ValueError, match=message):
            gs.KvStore(tmp_path, **options)
        assert index.read_bytes() == header + whole[64:]
    index.write_bytes(whole)
    assert present(gs.KvStore(tmp_path), [0]) == [0]


def test_a_policy_judges_each_call_and_an_excluded_put_stores_nothing(tmp_path):
    rule = {"routes_other_than": ["odirect"]}
    with gs.KvStore(tmp_path, block_bytes=8, policy={"exclude": rule}) as store, pytest.raises(gs.Excluded):
        put(store, [0])
    assert (len(store), store.receipt().verdict["outcome"]) == (0, "exclude")
    with pytest.warns(gs.Flagged), gs.KvStore(tmp_path, policy={"flag": rule}) as store:
        assert put(store, [0]) == [True]


def test_an_open_that_fails_discards_nothing(tmp_path):
    with gs.KvStore(tmp_path, block_bytes=64) as store:
        store.put([b"a", b"b"], np.ones((2, 64), np.uint8))
    with pytest.raises(OSError, match="nvme"):
        gs.KvStore(tmp_path, capacity=64, route="nvme")
    with gs.KvStore(tmp_path) as store:
        assert len(store) == 2


@pytest.mark.parametrize("call", ["flush", "close"])
@pytest.mark.parametrize("removed", ["", "kv-index.bin", "kv-blocks.bin"])
def test_flush_and_close_fail_once_the_stores_files_have_been_removed(tmp_path, call, removed):
    store = gs.KvStore(tmp_path / "kv", block_bytes=100)
    put(store, [1])
    (tmp_path / "kv" / removed).unlink() if removed else shutil.rmtree(tmp_path / "kv")
    put(store, [2])
    with pytest.raises(OSError, match="removed") as caught:
        getattr(store, call)()
    assert caught.value.errno == errno.ESTALE


@pytest.mark.parametrize("call", ["flush", "close"])
def test_flush_and_close_fail_once_the_stores_index_has_been_emptied(tmp_path, call):
    store = gs.KvStore(tmp_path, block_bytes=100)
    put(store, [1])
    os.truncate(tmp_path / "kv-index.bin", 0)
    put(store, [2])
    with pytest.raises(OSError, match="overwritten") as caught:
        getattr(store, call)()
    assert caught.value.errno == errno.ESTALE


def test_a_file_that_nfs_keeps_only_while_it_is_open_counts_as_removed(tmp_path):
    store = gs.KvStore(tmp_path, block_bytes=100)
    (tmp_path / "kv-blocks.bin").rename(tmp_path / ".nfs000000000000000100000001")
    with pytest.raises(OSError, match="removed"):
        store.close()


def test_a_store_whose_folder_is_renamed_goes_on_in_its_own_files(tmp_path):
    with gs.KvStore(tmp_path / "kv", block_bytes=512) as store:
        put(store, [1])
        (tmp_path / "kv").rename(tmp_path / "moved")
        with gs.KvStore(tmp_path / "kv", block_bytes=512) as other:
            put(other, [2])
        with store.pager(device="cpu") as pager:
            (number,), block = pager.pin(keys_of([1])), np.zeros(512, np.uint8)
            assert host_kernel(tmp_path)(pager.handle, number * 512, block.ctypes.data, 512)
        assert np.array_equal(block, blocks_of([1], 512)[0])
    with gs.KvStore(tmp_path / "moved") as store:
        assert present(store, [1, 2]) == [1]


def test_a_put_behind_a_failed_read_on_its_stream_stores_nothing(tmp_path, framework):
    (tmp_path / "short").write_bytes(bytes(99))
    block = framework.poisoned(100)
    with gs.KvStore(tmp_path / "kv", block_bytes=100) as store, gs.open(tmp_path / "short") as file:
        read, job = file.read_into_async(block), store.put_async([b"key"], block)
        with pytest.raises(OSError, match="a read before it on the stream failed") as caught:
            job.wait()
        assert (caught.value.errno, len(store)) == (errno.ECANCELED, 0)
        with pytest.raises(EOFError):
            read.wait()
        assert store.put_async([b"key"], block).wait() == [True]


def test_the_receipt_has_the_time_of_whole_calls(tmp_path):
    keys, block = keys_of(range(1000)), blocks_of([0], 64 << 10)
    with gs.KvStore(tmp_path, block_bytes=block.size) as store:
        start, cpu = time.perf_counter(), time.thread_time()
        for key in keys:
            store.put([key], block)
        seconds, cpu = time.perf_counter() - start, time.thread_time() - cpu
        receipt = store.receipt()
    # The rest is the interpreter's. On a busy machine its share of the elapsed time has no bound.
    assert 0.7 * cpu < receipt.seconds <= seconds
    assert 0.7 * cpu < receipt.cpu_seconds <= cpu
