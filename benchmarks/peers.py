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
printf 'I:1\\nE:ID_FS_USAGE=filesystem\\nE:ID_FS_TYPE=%s\\n' "$(findmnt -fno FSTYPE -T "$2" || echo ext4)" \
>"/run/udev/data/$0" && exec "$@"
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


def _cufile_flags() -> list[str] | None:
    """How to build against libcufile from NVIDIA's wheels, or else from the CUDA toolkit."""
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*"))]
    roots = [*wheels, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    found = [
        next((path for root in roots for path in root.glob(pattern)), None)
        for pattern in ("include/cufile.h", "include/cuda.h", "lib*/libcufile.so.0")
    ]
    header, cuda, library = found
    if not (header and cuda and library):
        return None
    return [f"-I{header.parent}", f"-I{cuda.parent}", str(library), f"-Wl,-rpath,{library.parent}", "-ldl"]


@contextmanager
def cufile_batch(rig: Rig, path: Path, size: int) -> Iterator[Callable[[Any], Sample] | None]:
    """Gives a function that has cuFile's batch calls read and verify `size` bytes at each of some offsets."""
    if not (rig.on_gpu and (flags := _cufile_flags())):
        print("cuFile's batch needs a GPU, libcufile and its header", flush=True)
        yield None
        return
    command = [str(rig.compile("cufile_batch", *flags)), str(path), str(size)]
    disk = f"b{os.major(path.stat().st_dev)}:{os.minor(path.stat().st_dev)}"
    if not Path("/run/udev/data").is_dir():
        command = ["unshare", "-m" if os.geteuid() == 0 else "-rm", "sh", "-c", WITH_UDEV, disk, *command]
    offsets_file = rig.folder / "offsets.bin"
    # It leaves its log in the working folder.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=rig.folder) as child:

        def read(offsets: Any) -> Sample:
            assert child.stdin
            assert child.stdout
            offsets.astype("<i8").tofile(offsets_file)
            with suppress(BrokenPipeError):
                os.write(child.stdin.fileno(), bytes(offsets_file) + b"\n")
            for line in child.stdout:
                if line.startswith("seconds "):
                    return Sample(float(line.split()[1]))
            raise RuntimeError(f"cufile_batch ended with status {child.wait()}")

        yield read
