"""W1: the kernels of examples/graph.cu over a warm graph of 8 GiB, from opening its file to the answer."""

import os
import runpy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpusluice as gs
from benchmarks import pagecache
from benchmarks.measure import Contender, Sample, in_turn
from benchmarks.report import US, Result, Row, Unavailable
from benchmarks.rig import Rig

MEAN_DEGREE, PART, PINNED = 32, 64 << 20, "pinned"
# Given the kernels, the edges' handle or address, and what raises after a failed read.
Algorithm = Callable[[Any, int, Callable[[], None]], Any]


def random_graph(rig: Rig) -> tuple[Any, Path]:
    """Where each vertex's edges start, and the file of edges. Degrees and targets are uniform.

    No edge leads to the last sixteenth of the vertices, so that there are several components.
    """
    vertices = rig.scaled(8 << 30) // (4 * MEAN_DEGREE)
    first = np.random.default_rng(0).integers(0, 2 * MEAN_DEGREE + 1, vertices + 1, np.uint64)
    first[0] = 0
    edges, random = int(first.cumsum(out=first)[-1]), np.random.default_rng(1)
    counts = (min(PART // 4, edges - start) for start in range(0, edges, PART // 4))
    parts = (random.integers(0, vertices * 15 // 16, count, np.uint32).view(np.uint8) for count in counts)
    path = rig.data_file(f"edges-{vertices}.bin", map(rig.arrays.put, parts))
    pagecache.warm(path)
    return first, path


def search_and_components(rig: Rig) -> Result:
    try:
        example = runpy.run_path(str(Path(__file__).parents[1] / "examples/graph.py"))
    except ImportError as error:
        raise Unavailable("it needs CuPy and a GPU") from error
    starts, path = random_graph(rig)
    first, answers = example["cupy"].asarray(starts), {}
    # The peer is spared the making of this, which takes longer than filling it.
    pinned = np.asarray(rig.arrays.empty_pinned(path.stat().st_size))
    algorithms: dict[str, Algorithm] = {
        "BFS": lambda kernels, edges, check: example["search"](kernels, edges, first, 0, check),
        "components": lambda kernels, edges, check: example["components"](kernels, edges, first, check),
    }

    def theirs(name: str, _: int) -> Sample:
        def load_and_run() -> None:
            with path.open("rb") as file, ThreadPoolExecutor(16) as pool:
                parts = range(0, len(pinned), PART)
                list(pool.map(lambda start: os.preadv(file.fileno(), [pinned[start:][:PART].data], start), parts))
            answers[name] = algorithms[name](example["kernels"]("-DIN_MEMORY"), pinned.ctypes.data, lambda: None)

        return rig.time(load_and_run)

    def ours(name: str, route: str, _: int) -> Sample:
        opened = []

        def open_and_run() -> None:
            volume = gs.Volume(path, device=rig.device, route=route, line=4096, cache=rig.scaled(1 << 30))
            opened.append((volume, algorithms[name](example["kernels"](), volume.handle, volume.check)))

        sample = rig.time(open_and_run)
        volume, answer = opened[0]
        with volume:
            sample.receipt = volume.receipt()
        if (answer != answers[name]).any():
            raise RuntimeError("the answer is not that of the same kernels over memory")
        return sample

    contenders: dict[str, Contender] = {}
    for name in algorithms:
        contenders |= {f"{PINNED}, {name}": partial(theirs, name), f"{US}, {name}": partial(ours, name, "auto")}
    contenders["queued, components"] = partial(ours, "components", "buffered")
    # Compiles the kernels.
    in_turn(1, contenders)
    result = Result(in_turn(rig.rounds, contenders), len(pinned))
    for name, floor, aim in [("BFS", 1, 1.5), ("components", 1.2, 2)]:
        result.speed(f"{PINNED}, {name}", floor, aim, us=f"{US}, {name}")
    return result


ROWS = [Row("W1", "breadth-first search and connected components", search_and_components)]
