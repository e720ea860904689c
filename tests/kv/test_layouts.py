"""Caches as servers lay them out."""

import numpy as np
import pytest

import gpusluice as gs
from frameworks import POISON, same, to_numpy
from kv.samples import keys_of

# Five blocks, K and V, and 300 bytes of each.
TRUTH = np.random.default_rng(0).integers(0, 256, (5, 2, 300), np.uint8)


def callers(store, name):
    blocking, ordered = getattr(store, name), getattr(store, f"{name}_async")
    return {
        "blocking": blocking,
        "background": lambda *given, **layout: blocking(*given, **layout, background=True).wait(),
        "ordered": lambda *given, **layout: ordered(*given, **layout).wait(),
    }


@pytest.mark.parametrize("way", ["blocking", "background", "ordered"])
def test_halves_and_a_named_axis_give_the_blocks_of_a_plain_array(tmp_path, framework, way):
    keys, slots = keys_of(range(3)), [4, 0, 2]
    with gs.KvStore([tmp_path / "a", tmp_path / "b"], block_bytes=600) as store:
        put, get, cache = callers(store, "put")[way], callers(store, "get")[way], framework.put(TRUTH)
        assert all(put(keys[:1], [cache[:, 0], cache[:, 1]], slots[:1]))
        assert all(put(keys[1:], [framework.put(TRUTH.swapaxes(0, 1).copy())], slots[1:], axis=1))

        rows, split, halves = map(framework.poisoned, [(3, 600), (2, 3, 300), (5, 3, 300)])
        assert all(get(keys, rows) + get(keys, split, axis=-2) + get(keys, [halves[:, 2], halves[:, 0]], slots))
    assert same(rows, TRUTH[slots].reshape(3, 600))
    assert same(split, TRUTH[slots].swapaxes(0, 1))
    expected = np.full((5, 3, 300), POISON)
    expected[slots, 2], expected[slots, 0] = TRUTH[slots, 0], TRUTH[slots, 1]
    assert np.array_equal(to_numpy(halves), expected)


def test_two_keys_and_two_halves_need_their_axis(tmp_path):
    keys, out = keys_of(range(2)), np.zeros((2, 600), np.uint8)
    with gs.KvStore(tmp_path, block_bytes=600) as store:
        with pytest.raises(ValueError, match="give axis="):
            store.put(keys, TRUTH[:2])
        with pytest.raises(ValueError, match="no axis 3"):
            store.put(keys, TRUTH[:2], axis=3)
        store.put(keys, TRUTH[:2].swapaxes(0, 1).copy(), axis=1)
        store.get(keys, out)
    assert same(out, TRUTH[:2].reshape(2, 600))


def test_a_short_block_comes_back_only_at_its_own_length(tmp_path, framework):
    with gs.KvStore(tmp_path, block_bytes=4096) as store:
        store.put(keys_of(range(5)), framework.put(TRUTH), short=True)
        assert store.get(keys_of(range(5)), out := framework.poisoned(TRUTH.shape), short=True) == [True] * 5
        assert same(out, TRUTH)
        assert store.get(keys_of([0]), framework.poisoned((1, 4096))) == [False]


@pytest.mark.parametrize("length", [9, 11, 16])
def test_a_short_block_does_not_pass_for_one_with_more_or_fewer_zeros(tmp_path, framework, length):
    with gs.KvStore(tmp_path, block_bytes=16) as store:
        store.put([b"a"], framework.put(np.eye(1, 10, dtype=np.uint8)), short=True)
        assert store.get([b"a"], framework.poisoned((1, length)), short=True) == [False]


def test_the_first_typed_put_decides_the_type_and_bytes_always_pass(tmp_path):
    halves, keys = np.arange(8, dtype=np.float16).reshape(2, 4), keys_of(range(2))
    with gs.KvStore(tmp_path, block_bytes=8) as store, gs.KvStore(tmp_path) as other:
        store.put(keys[:1], halves[:1].view(np.uint8))
        store.put(keys[1:], halves[1:])
        with pytest.raises(ValueError, match="hold float16, not int16"):
            other.put([b"new"], halves[:1].view(np.int16))
    with gs.KvStore(tmp_path) as store:
        with pytest.raises(ValueError, match="hold float16, not float32"):
            store.get(keys, np.zeros((2, 2), np.float32))
        for out in (np.zeros((2, 4), np.float16), np.zeros((2, 8), np.int8), bytearray(16)):
            assert (store.get(keys, out), bytes(out), len(store)) == ([True, True], halves.tobytes(), 2)


def test_a_mask_is_not_taken_for_slots(tmp_path):
    with gs.KvStore(tmp_path, block_bytes=300) as store, pytest.raises(TypeError, match="not bools"):
        store.put([b"a", b"b"], [np.ascontiguousarray(TRUTH[:, 0])], slots=[True, False])
