"""Makes `indexes/` with the `diskann-disk` crate, which takes too long to compile for every test run.

Run it from the repository's root, with that on PYTHONPATH.
"""

import subprocess
from pathlib import Path

import numpy as np

from benchmarks.vectors import peer_program, write_fbin

folder, random = Path(__file__).with_name("indexes"), np.random.default_rng(0)
for name, count in [("points", 300), ("queries", 50)]:
    write_fbin(folder / f"{name}.fbin", random.standard_normal((count, 12), np.float32))
for metric in ("mips", "cosine"):
    build = [peer_program(), "build", folder / "points.fbin", folder / metric, metric, "12", "40", "6"]
    subprocess.run(build, check=True)
    request = f"{folder}/queries.fbin\t10\t20\t4\t{folder}/{metric}_answers.u32\n"
    subprocess.run([peer_program(), "serve", folder / metric, metric], input=request, text=True, check=True)
