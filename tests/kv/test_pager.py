"""Pins, with the device runtime compiled for the host as the kernel."""

import numpy as np
import pytest

import gpusluice as gs
from c_programs import host_kernel
from kv.samples import blocks_of, flip, keys_of, present, put

SIZE = 5000


@pytest.fixture(scope="module")
def fetch(tmp_path_factory):
    kernel = host_kernel(tmp_path_factory.mktemp("kernel"))

    def fetch(pager, numbers):
        rows = np.zeros((len(numbers), SIZE), np.uint8)
        return rows[
            [kernel(pager.handle, n * SIZE, row.ctypes.data, SIZE) for n, row in zip(numbers, rows, strict=True)]
        ]

    return fetch


@pytest.mark.parametrize("cache", [0, "1MiB"])
@pytest.mark.parametrize("route", ["auto", "buffered", "odirect"])
def test_pinned_blocks_outlast_puts_and_a_reused_block_is_never_read_stale(tmp_path, fetch, route, cache):
    with gs.KvStore(tmp_path, 6 * SIZE, SIZE, route=route) as store, store.pager("cpu", cache=cache) as pager:
        handle = pager.handle
        put(store, [0, 1])
        kept = pager.pin(keys_of([1, 0]))
        for first in range(10, 40, 4):
            store.put_async(
                keys := keys_of(range(first, first + 4)), blocks := blocks_of(range(first, first + 4), SIZE)
            )
            assert np.array_equal(fetch(pager, kept), blocks_of([1, 0], SIZE))
            assert np.array_equal(fetch(pager, pager.pin(keys)), blocks)
            assert (put(store, [99]), pager.pin(keys_of([99]))) == ([False], [-1])
            pager.unpin(keys)
        pager.check()
        assert (pager.handle, pager.receipt().bytes) == (handle, 8 * 6 * SIZE)


def test_a_damaged_block_is_not_pinned_and_a_read_outside_the_blocks_is_an_error(tmp_path, fetch):
    with gs.KvStore(tmp_path, block_bytes=SIZE) as store:
        put(store, range(3))
    flip(tmp_path / "kv-blocks.bin", SIZE)
    with gs.KvStore(tmp_path) as store:
        pager = store.pager("cpu")
        assert pager.pin(keys_of(range(3))) == [0, -1, 2]
        assert len(fetch(pager, [3])) == 0
        for call in (pager.check, lambda: pager.pin([]), pager.close):
            with pytest.raises(EOFError):
                call()


def test_pins_end_with_their_pager_and_pagers_with_their_store(tmp_path, fetch):
    with gs.KvStore(tmp_path, SIZE, SIZE) as store:
        put(store, [0])
        for number, end in enumerate([lambda pagers: pagers[0].close(), list.clear]):
            pagers = [store.pager("cpu")]
            assert pagers[0].pin(keys_of([number, number])) == [0, 0]
            store.remove(keys_of([number]))
            assert put(store, [number + 1]) == [False]
            end(pagers)
            assert (put(store, [number + 1]), present(store, range(3))) == ([True], [number + 1])
        pager = store.pager("cpu")
        pager.pin(keys_of([2]))
    assert len(fetch(pager, [0])) == 0
    with pytest.raises(ValueError, match="closed"):
        pager.pin([])
