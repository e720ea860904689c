"""The peers, each as its users would call it. One that is not installed is None, and its ratios go unmeasured."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.measure import Sample
from benchmarks.rig import Rig

# libcufile registers no file unless udev describes its disk. This describes it to one process, in a mount namespace.
WITH_UDEV = """mount -t tmpfs tmpfs /run && mkdir -p /run/udev/data &&
printf 'I:1\\nE:ID_FS_USAGE=filesystem\\nE:ID_FS_TYPE=%s\\n' "$(findmnt -fno FSTYPE -T "$1" || echo ext4)" \
>"/run/udev/data/$0" && shift && exec "$@"
"""


@cache
def kvikio() -> Any:
    try:
        # It needs the driver even for host memory.
        ctypes.CDLL("libcuda.so.1")
        import kvikio.defaults
    except (ImportError, OSError, RuntimeError) as error:
        print(f"KvikIO cannot be used: {error}", flush=True)
        return None
    return kvikio


@contextmanager
def kvikio_threads(count: int | None) -> Iterator[None]:
    """None leaves KvikIO's defaults."""
    if count is None or not kvikio():
        yield
    else:
        with kvikio().defaults.set("num_threads", count):
            yield


def nvidia_file(pattern: str) -> Path | None:
    """A file from NVIDIA's wheels, or else from the CUDA toolkit."""
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*"))]
    roots = [*wheels, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    return next((path for root in roots for path in root.glob(pattern)), None)


def with_udev(path: Path) -> list[str]:
    """What to put before a command so that libcufile takes the files on the disk of `path`."""
    if Path("/run/udev/data").is_dir():
        return []
    disk = f"b{os.major(path.stat().st_dev)}:{os.minor(path.stat().st_dev)}"
    return ["unshare", "-m" if os.geteuid() == 0 else "-rm", "sh", "-c", WITH_UDEV, disk, str(path)]


@contextmanager
def timing_child(command: list[str], folder: Path) -> Iterator[Callable[[str], Sample]]:
    """Runs a program that answers each line of its input with `seconds S`. libcufile leaves its log in `folder`."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder) as child:

        def ask(request: str) -> Sample:
            assert child.stdin
            assert child.stdout
            with suppress(BrokenPipeError):
                os.write(child.stdin.fileno(), os.fsencode(request) + b"\n")
            for line in child.stdout:
                if line.startswith("seconds "):
                    return Sample(float(line.split()[1]))
            raise RuntimeError(f"the program ended with status {child.wait()}")

        yield ask


@contextmanager
def cufile_batch(
    rig: Rig, path: Path, size: int, through: list[str] | None = None
) -> Iterator[Callable[[Any], Sample] | None]:
    """Gives a function that has cuFile's batch calls read and verify `size` bytes at each of some offsets.

    The program is linked against NVIDIA's library. `through` is a command that starts it.
    """
    header, cuda, library = map(nvidia_file, ("include/cufile.h", "include/cuda.h", "lib*/libcufile.so.0"))
    if not (rig.on_gpu and header and cuda and library):
        print("cuFile's batch needs a GPU, libcufile and its header", flush=True)
        yield None
        return
    flags = [f"-I{header.parent}", f"-I{cuda.parent}", str(library), f"-Wl,-rpath,{library.parent}", "-ldl"]
    command = [*(through or with_udev(path)), str(rig.compile("cufile_batch", *flags)), str(path), str(size)]
    offsets_file = rig.folder / "offsets.bin"
    with timing_child(command, rig.folder) as ask:

        def read(offsets: Any) -> Sample:
            offsets.astype("<i8").tofile(offsets_file)
            return ask(str(offsets_file))

        yield read
