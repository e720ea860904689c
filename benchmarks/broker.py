"""N1: the kernel of Q1, reading through a broker in another process, over a grant that the same file backs."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.gather import table_file
from benchmarks.measure import Sample, in_turn
from benchmarks.report import US, Result, Row
from benchmarks.rig import Rig
from benchmarks.volume import probe, queued

IN_PROCESS = "Q1"


@contextmanager
def granted(path: Path, access: str = "read", socket: Path | None = None, route: str = "buffered") -> Iterator[str]:
    """Runs a broker that grants `path` to this user, and gives the grant's address."""
    with tempfile.TemporaryDirectory() as folder:
        grants, socket = Path(folder, "grants.toml"), socket or Path(folder, "socket")
        name, where = (json.dumps(str(text), ensure_ascii=False) for text in (path, socket))
        grant = f"user = {os.geteuid()}\nfile = {name}\naccess = '{access}'\nroute = '{route}'"
        grants.write_text(f"socket = {where}\n[grants.table]\n{grant}\n", "utf-8")
        command = ["gpusluice", "broker", "--config", str(grants)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as broker:
            try:
                if not (broker.stdout and broker.stdout.readline()):
                    raise RuntimeError(f"the broker did not start: {broker.communicate()[1]}")
                yield f"nvme://table?broker={socket}"
            finally:
                broker.terminate()


def through_the_broker(rig: Rig) -> Result:
    path, count = table_file(rig), int(4_000_000 * rig.scale)
    with granted(path) as grant, queued(rig, path) as own, queued(rig, grant) as relayed:
        contenders: dict[str, Callable[[int], Sample] | None] = {
            IN_PROCESS: lambda number: probe(own, "random", count, 2 * number),
            US: lambda number: probe(relayed, "random", count, 2 * number + 1, str(path)),
        }
        # Fills the caches, and the servers' page tables.
        for volume in (own, relayed):
            probe(volume, "random", count, 2 * rig.rounds, str(path))
        result = Result(in_turn(rig.rounds, contenders), count, "M/s")
    result.speed(IN_PROCESS, floor=0.8, aim=1)
    return result


ROWS = [Row("N1", "misses from a full grid through a broker in another process, warm", through_the_broker)]
