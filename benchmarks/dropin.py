"""D1 and D2: unchanged programs under `gpusluice run`, beside the same programs on NVIDIA's libcufile.

As a program, this is D1's: for each line of its input, it reads the bulk file with KvikIO and checks the bytes.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import bulk, peers
from benchmarks.measure import Contender, Sample, in_turn
from benchmarks.report import US, Result, Row
from benchmarks.rig import Rig

REAL, RUN = "libcufile", ["gpusluice", "run", "--"]


def kvikio_on_one_thread(rig: Rig) -> Result:
    path, series = bulk.warm_file(rig), {}
    if rig.on_gpu and peers.kvikio():
        search = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        settings = ["KVIKIO_COMPAT_MODE=OFF", "KVIKIO_NTHREADS=1"]
        program = ["env", f"PYTHONPATH={search}", *settings, sys.executable, "-m", __name__, str(rig.scale)]
        with (
            peers.timing_child([*RUN, *program], rig.folder) as ours,
            peers.timing_child([*peers.with_udev(path), *program], rig.folder) as theirs,
        ):

            def turn(ask: Callable[[str], Sample], _: int) -> Sample:
                bulk.warm_file(rig)
                return ask("")

            # The peer goes first, so that its start does not overlap our turn.
            series = in_turn(rig.rounds, {REAL: partial(turn, theirs), US: partial(turn, ours)})
    result = Result(series, len(rig.truth))
    result.speed(REAL, floor=3, aim=10)
    return result


def batches(rig: Rig) -> Result:
    path, count, size = bulk.warm_file(rig), 50_000, 512

    def turn(read: Any, seed: int, number: int) -> Sample:
        sample: Sample = read(np.random.default_rng([seed, number]).integers(0, len(rig.truth) // size, count) * size)
        return sample

    with peers.cufile_batch(rig, path, size) as theirs, peers.cufile_batch(rig, path, size, RUN) as ours:
        contenders: dict[str, Contender] = {
            name: partial(turn, read, seed) if read else None
            for seed, (name, read) in enumerate({REAL: theirs, US: ours}.items())
        }
        result = Result(in_turn(rig.rounds, contenders), count, "M/s")
    result.speed(REAL, floor=10)
    return result


ROWS = [
    Row("D1", "KvikIO on one thread under `run`, warm, from open until the data is there", kvikio_on_one_thread),
    Row("D2", "cuFile's batch calls under `run`, 128 warm ranges of 512 B at a time", batches),
]

if __name__ == "__main__":
    own = Rig("cuda", Path(), float(sys.argv[1]), 1)
    for _ in sys.stdin:
        print(f"\nseconds {bulk.load(own, peers.kvikio().CuFile, 'read', to_close=False).seconds}", flush=True)
