"""What the rows share: the device, the data files, and the rule that a timed transfer is also a checked one."""

import os
import platform
import subprocess
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import gpusluice as gs
from benchmarks import arrays
from benchmarks.measure import Sample, timed


class Rig:
    def __init__(self, device: str, folder: Path, scale: float | None, rounds: int) -> None:
        self.arrays = arrays.on(device)
        self.on_gpu = isinstance(self.arrays, arrays.Gpu)
        self.device = "cuda" if self.on_gpu else "cpu"
        self.scale = scale or (1 if self.on_gpu else 1 / 32)
        self.rounds = rounds
        self.folder = folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)

    def describe(self) -> dict[str, Any]:
        return {
            "gpusluice": gs.__version__,
            "device": self.arrays.name,
            "cores": len(os.sched_getaffinity(0)),
            "kernel": platform.release(),
            "scale": self.scale,
            "rounds": self.rounds,
        }

    def scaled(self, size: int) -> int:
        """In whole MiB."""
        return int(size * self.scale) >> 20 << 20

    def data_file(self, name: str, parts: Iterable[Any], header: bytes = b"") -> Path:
        """The file of these device arrays, of 1 GiB at most each, written unless an earlier run left it."""
        path = self.folder / f"{self.device}-{name}"
        if not path.exists():
            unfinished = path.with_suffix(".part")
            with unfinished.open("wb") as file:
                file.write(header)
                for part in parts:
                    file.write(self.arrays.get(part))
            unfinished.rename(path)
        return path

    @cached_property
    def truth(self) -> Any:
        """The bulk file's bytes, on the device."""
        return self.arrays.random(self.scaled(4 << 30), seed=1)

    @cached_property
    def bulk_file(self) -> Path:
        size, step = len(self.truth), 64 << 20
        path = self.data_file(f"bulk-{size}.bin", (self.truth[start : start + step] for start in range(0, size, step)))
        # Write-back in the background would disturb what is timed.
        with path.open("rb") as file:
            os.fsync(file.fileno())
        return path

    @cached_property
    def destination(self) -> Any:
        return self.arrays.empty(len(self.truth))

    def time(self, work: Callable[[], Any]) -> Sample:
        return timed(work, self.arrays.settle)

    def checked(self, to: Any, expected: Any, measure: Callable[[], Sample]) -> Sample:
        """Poisons `to`, takes the sample, and refuses it unless `to` then holds what it should."""
        to[:] = arrays.POISON
        self.arrays.settle()
        sample = measure()
        if not self.arrays.equal(to, expected):
            raise RuntimeError("the bytes that arrived are not the file's")
        return sample

    def link(self, to: Any) -> Callable[[int], Sample]:
        """The ceiling for filling `to`: a copy from pinned host memory."""
        self.arrays.copy_over_link(to)
        return lambda _: self.time(lambda: self.arrays.copy_over_link(to))

    def compile(self, name: str, *flags: str) -> Path:
        """Builds one of the C++ programs beside this file."""
        source, program = Path(__file__).with_name(f"{name}.cpp"), self.folder / name
        if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
            subprocess.run(
                [os.environ.get("CXX", "c++"), "-O1", "-std=c++17", source, "-o", program, *flags], check=True
            )
        return program
