"""G1: rows of 512 B from a table of 16 GiB, through Table."""

import mmap
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import gpusluice as gs
from benchmarks import arrays, pagecache
from benchmarks.measure import Sample, in_turn
from benchmarks.report import US, Result, Row
from benchmarks.rig import Rig

ROW_BYTES = 512
# Where `gpusluice pack` puts the first row.
DATA_START = 4096


def table_file(rig: Rig) -> Path:
    size, step = rig.scaled(16 << 30), 64 << 20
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


def uniform(rig: Rig) -> Result:
    path, count = table_file(rig), int(2_000_000 * rig.scale)
    out, expected = (rig.arrays.empty(count * ROW_BYTES).reshape(count, ROW_BYTES) for _ in range(2))
    peer, select = host_gather(rig, path, count)

    start = time.perf_counter()
    with gs.Table(path, device=rig.device, cache=0) as table:
        opening = time.perf_counter() - start
        batches = [rig.arrays.put(np.random.default_rng(n).integers(0, len(table), count)) for n in range(rig.rounds)]

        def theirs(number: int) -> Sample:
            return rig.time(lambda: select(batches[number], expected))

        def ours(number: int) -> Sample:
            # The peer's threads spin for a while after their work, which would count as our CPU time.
            time.sleep(0.25)
            sample = rig.checked(out, expected, lambda: rig.time(lambda: table.gather(batches[number], out=out)))
            sample.receipt = table.receipt()
            return sample

        # The peer goes first: its rows are what ours are compared with.
        series = in_turn(rig.rounds, {peer: theirs, US: ours, "link": rig.link(out.reshape(-1))})
    result = Result(series, count, "M/s", notes={"opening the table, s": opening})
    result.speed(peer, floor=3)
    result.thrift(peer, floor=10)
    result.speed("link", aim=0.97)
    return result


ROWS = [Row("G1", "2 million uniform ids, warm", uniform)]
