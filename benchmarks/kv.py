"""K1: 2 GiB of KV blocks of 2 MiB, checksummed, into 32 paged layers."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import gpusluice as gs
from benchmarks import disk, pagecache
from benchmarks.measure import Sample, in_turn
from benchmarks.report import US, Result, Row
from benchmarks.rig import Rig

BLOCK, LAYERS = 2 << 20, 32


def restore(rig: Rig) -> Result:
    count, folder = rig.scaled(2 << 30) // BLOCK, rig.folder / "kv-store"
    size, file = count * BLOCK, folder / "kv-blocks.bin"
    keys = [number.to_bytes(8) for number in range(count)]
    blocks, to = rig.truth[:size].reshape(count, LAYERS, -1), rig.destination[:size].reshape(LAYERS, count, -1)
    # The keys' slots are scattered, as a server's are.
    slots = np.random.default_rng(0).permutation(count)
    expected, layers = blocks[rig.arrays.put(np.argsort(slots))].swapaxes(0, 1), list(to)

    def put_and_flush(store: gs.KvStore) -> None:
        store.put(keys, blocks)
        store.flush()

    def get(store: gs.KvStore) -> None:
        if not all(store.get(keys, layers, slots=slots)):
            raise RuntimeError("a block was not found")

    def turn(prepare: Callable[[Path], None], _: int) -> Sample:
        # Each turn opens the store anew, so that its receipt is of this get and no page stays pinned.
        prepare(file)
        with gs.KvStore(folder) as store:
            sample = rig.checked(to, expected, lambda: rig.time(partial(get, store)))
        return Sample(sample.seconds, sample.cpu_seconds, store.receipt())

    shutil.rmtree(folder, ignore_errors=True)
    try:
        with gs.KvStore(folder, size, BLOCK) as store:
            put = rig.time(lambda: put_and_flush(store))
        ceiling = disk.ceiling(rig, "read", file, size)
        cold = in_turn(rig.rounds, {f"{US}, cold": partial(turn, pagecache.evict), "disk": ceiling})
        warm = in_turn(rig.rounds, {f"{US}, warm": partial(turn, pagecache.warm), "link": rig.link(to.reshape(-1))})
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    result = Result(warm | cold, size, notes={"one put and flush, GB/s": size / put.seconds / 1e9})
    result.speed("link", floor=0.4, aim=0.9, us=f"{US}, warm")
    result.speed("disk", floor=0.85, aim=0.98, us=f"{US}, cold")
    return result


ROWS = [Row("K1", "KV blocks into 32 paged layers, checksummed", restore)]
