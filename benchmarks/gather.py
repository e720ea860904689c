"""G1 to G3 and G5: large batches of rows of 512 B, through Table."""

import mmap
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import gpusluice as gs
from benchmarks import arrays, pagecache
from benchmarks.measure import Contender, Sample, in_turn
from benchmarks.report import US, Result, Row
from benchmarks.rig import Rig

ROW_BYTES = 512
# Where `gpusluice pack` puts the first row.
DATA_START = 4096
NO_CACHE, UNIFORM, PINNED = "no cache", "uniform ids, no cache", "the pinned kernel"
# Enough to fill the cache more than twice over.
WARMING_BATCHES = 40


def table_file(rig: Rig, size: int = 16 << 30) -> Path:
    size, step = rig.scaled(size), 64 << 20
    fields = {"descr": "|u1", "fortran_order": False, "shape": (size // ROW_BYTES, ROW_BYTES)}
    header = b"\x93NUMPY\x01\x00" + (DATA_START - 10).to_bytes(2, "little") + repr(fields).encode()
    parts = (rig.arrays.random(min(step, size - start), seed=2 + start // step) for start in range(0, size, step))
    path = rig.data_file(f"table-{size}.npy", parts, header.ljust(DATA_START - 1) + b"\n")
    pagecache.warm(path)
    return path


def host_gather(rig: Rig, path: Path, count: int) -> tuple[str, Callable[[Any, Any], Any]]:
    """The usual way: select rows on the host, from a mapping that is already faulted in, and copy them over."""
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
    rows = np.frombuffer(mapping, np.uint8, offset=DATA_START).reshape(-1, ROW_BYTES)
    if not isinstance(rig.arrays, arrays.Gpu):
        return "numpy's take", lambda ids, out: np.take(rows, ids, axis=0, out=out, mode="clip")
    torch = rig.arrays.torch
    with warnings.catch_warnings(action="ignore"):  # that the mapping is read-only
        table = torch.from_numpy(rows)
    staging = torch.empty((count, ROW_BYTES), dtype=torch.uint8, pin_memory=True)
    return "torch's index_select", lambda ids, out: out.copy_(torch.index_select(table, 0, ids.cpu(), out=staging))


def pinned_gather(rig: Rig, path: Path) -> Callable[[Any, Any], None]:
    """What users write when a table fits in host memory: a plain kernel over a pinned copy."""
    rows = rig.arrays.empty_pinned(path.stat().st_size - DATA_START)
    with path.open("rb") as file:
        file.seek(DATA_START)
        file.readinto(np.asarray(rows).data)
    return partial(rig.arrays.select, rows.reshape(-1, ROW_BYTES))


def row_arrays(rig: Rig) -> tuple[int, Any, Any]:
    """The length of a batch, and room for our rows and for the right ones."""
    count = int(2_000_000 * rig.scale)
    out, expected = (rig.arrays.empty(count * ROW_BYTES).reshape(count, ROW_BYTES) for _ in range(2))
    return count, out, expected


def gathering(rig: Rig, table: gs.Table, batches: list[Any], out: Any, expected: Any, pause: float = 0) -> Contender:
    """Gathers each round's batch, and compares it with `expected`, which an earlier contender has filled."""

    def gather(number: int) -> Sample:
        time.sleep(pause)
        sample = rig.checked(out, expected, lambda: rig.time(lambda: table.gather(batches[number], out=out)))
        sample.receipt = table.receipt()
        return sample

    return gather


def uniform_batches(rig: Rig, rows: int, count: int, batches: int) -> list[Any]:
    return [rig.arrays.put(np.random.default_rng(seed).integers(0, rows, count)) for seed in range(batches)]


def uniform(rig: Rig) -> Result:
    path, (count, out, expected) = table_file(rig), row_arrays(rig)
    peer, select = host_gather(rig, path, count)
    start = time.perf_counter()
    with gs.Table(path, device=rig.device, cache=rig.scaled(1 << 30)) as table:
        opening = time.perf_counter() - start
        batches = uniform_batches(rig, len(table), count, rig.rounds + 2)
        # A full cache has to evict for every miss.
        for ids in batches[-2:]:
            table.gather(ids, out=out)
        with gs.Table(path, device=rig.device, cache=0) as plain:
            contenders = {
                peer: lambda number: rig.time(lambda: select(batches[number], expected)),
                # The peer's threads spin for a while after their work, which would count as our CPU time.
                US: gathering(rig, table, batches, out, expected, pause=0.25),
                NO_CACHE: gathering(rig, plain, batches, out, expected),
                "link": rig.link(out.reshape(-1)),
            }
            result = Result(in_turn(rig.rounds, contenders), count, "M/s", notes={"opening the table, s": opening})
    result.speed(peer, floor=3)
    result.thrift(peer, floor=10)
    result.speed("link", aim=0.97, us=NO_CACHE)
    return result


def beside_pinned(rig: Rig) -> Result:
    path, (count, out, expected) = table_file(rig, 4 << 30), row_arrays(rig)
    select = pinned_gather(rig, path)
    with gs.Table(path, device=rig.device, cache=rig.scaled(1 << 30)) as table:
        batches = uniform_batches(rig, len(table), count, rig.rounds + 2)
        for ids in batches[-2:]:
            table.gather(ids, out=out)
            select(ids, expected)
        contenders = {
            PINNED: lambda number: rig.time(lambda: select(batches[number], expected)),
            US: gathering(rig, table, batches, out, expected),
            "link": rig.link(out.reshape(-1)),
        }
        result = Result(in_turn(rig.rounds, contenders), count, "M/s")
    result.speed(PINNED, floor=3, aim=5)
    result.speed("link")
    return result


def cached(rig: Rig) -> Result:
    path, (count, out, expected) = table_file(rig), row_arrays(rig)
    with gs.Table(path, device=rig.device, cache=rig.scaled(16 << 30)) as table, gs.open(path) as file:
        in_memory = rig.arrays.empty(len(table) * ROW_BYTES)
        file.read_into(in_memory, DATA_START)
        table.prefetch(range(len(table)))
        table.check()
        prefetched, batches = table.receipt().fetched_bytes, uniform_batches(rig, len(table), count, rig.rounds)
        table.gather(batches[0], out=out)
        select = partial(rig.arrays.select, in_memory.reshape(-1, ROW_BYTES), out=expected)
        select(batches[0])
        contenders = {
            "a plain gather": lambda number: rig.time(lambda: select(batches[number])),
            US: gathering(rig, table, batches, out, expected),
        }
        result = Result(in_turn(rig.rounds, contenders), count, "M/s")
        if table.receipt().fetched_bytes != prefetched:
            raise RuntimeError("some rows were not in the cache")
    result.speed("a plain gather", floor=0.4, aim=0.85)
    return result


def zipf_batches(rig: Rig, rows: int, count: int) -> Iterator[Any]:
    """Rank k has a probability in proportion to 1/k, and the ranks are dealt to the rows at random."""
    random = np.random.default_rng(0)
    row_of = rig.arrays.put(random.permutation(rows))
    # The harmonic number of k is close to log(k + 1/2) + gamma, which can be inverted.
    harmonic = np.log(rows + 0.5) + np.euler_gamma
    while True:
        ranks = np.ceil(np.exp(random.random(count) * harmonic - np.euler_gamma) - 0.5)
        yield row_of[rig.arrays.put(ranks.clip(1, rows).astype(np.int64) - 1)]


def skewed(rig: Rig) -> Result:
    path, (count, out, expected) = table_file(rig), row_arrays(rig)
    peer, select = host_gather(rig, path, count)
    with (
        gs.Table(path, device=rig.device, cache=rig.scaled(2 << 30)) as table,
        gs.Table(path, device=rig.device, cache=0) as plain,
    ):
        fresh = zipf_batches(rig, len(table), count)
        for ids in islice(fresh, WARMING_BATCHES):
            table.gather(ids, out=out)
        batches, even = list(islice(fresh, rig.rounds)), uniform_batches(rig, len(table), count, rig.rounds)
        contenders = {
            peer: lambda number: rig.time(lambda: select(batches[number], expected)),
            US: gathering(rig, table, batches, out, expected),
            NO_CACHE: gathering(rig, plain, batches, out, expected),
            # G1 again, so that the ratio is of one run.
            UNIFORM: lambda number: rig.time(lambda: plain.gather(even[number], out=out)),
        }
        result = Result(in_turn(rig.rounds, contenders), count, "M/s")
    result.speed(UNIFORM, floor=2.5, aim=6)
    result.speed(NO_CACHE, floor=1.5, aim=2)
    return result


ROWS = [
    Row("G1", "2 million uniform ids, warm", uniform),
    Row("G2", "every row in the cache", cached),
    Row("G3", "Zipf ids, fresh each batch, through a cache of an eighth", skewed),
    Row("G5", "2 million uniform ids of a table that fits in pinned memory", beside_pinned),
]
