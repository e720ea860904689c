"""kvikio_calls.py PACKAGE ARRAYS: makes seeded calls on a KvikIO in the working folder, and prints what each did.

It leaves out what KvikIO leaves undefined: overrunning a buffer, filling a read-only one, the contents of a buffer
after a failed read, and a future that has given its count.
"""

import importlib
import random
import sys
import zlib
from pathlib import Path

import numpy as np

package, arrays = sys.argv[1:]
kvikio, xp = importlib.import_module(package), importlib.import_module(arrays)
for module in ("defaults", "numpy"):
    importlib.import_module(f"{package}.{module}")
CuFile, Mmap, defaults, rng = kvikio.CuFile, kvikio.Mmap, kvikio.defaults, random.Random(6)
LENGTH = (5 << 20) + 77
SIZES = [0, 1, 10, 4095, 4096, 16385, 300_000, (4 << 20) + 1]
# A future may be all that keeps its file open.
kept = []


def noise(size):
    return xp.asarray(np.random.default_rng(rng.getrandbits(32)).integers(0, 256, size, np.uint8))


def digest(value):
    if isinstance(value, Path):
        return zlib.crc32(value.read_bytes()), oct(value.stat().st_mode)
    if isinstance(value, xp.ndarray):
        return value.shape, str(value.dtype), zlib.crc32(value.tobytes())
    return value


def show(call, *results):
    """Runs the text `call`. Unless that raises, its value and `results` are printed."""
    try:
        value = eval(call)
        outcome = [digest(value), *map(digest, results)]
    except Exception as error:
        outcome = type(error).__name__
    print(call, "->", outcome, flush=True)


def opened(*arguments):
    kept.append(CuFile(*arguments))
    return kept[-1]


def closed(file):
    file.close()
    return file


def fresh(flags):
    """A file that has some bytes already."""
    out.write_bytes(b"earlier" * 1000)
    return opened(out, flags)


path, empty, out = Path("in.bin"), Path("empty.bin"), Path("out.bin")
path.write_bytes(noise(LENGTH).tobytes())
empty.touch()
stream = xp.cuda.Stream() if arrays == "cupy" else None
handle = stream.ptr if stream else 0

for _ in range(150):
    room = rng.choice(SIZES)
    buf, size = noise(room), rng.choice([None, None, room, room // 3, room + 1])
    offset = rng.choice([0, 0, 1, 4096, rng.randrange(LENGTH), LENGTH - room, LENGTH - room + 1, LENGTH])
    verb, task = rng.choice(["read", "write"]), rng.choice([None, 0, 4096, 1 << 20])
    shift = rng.choice([0, (room - size) // 2]) if size is not None and size <= room else 0
    flags = rng.choice(["r", "r", "r+", "rb", "rb+"] if verb == "read" else ["w", "w", "w+", "r+", "wb", "r"])
    file = f"opened(path, {flags!r})" if verb == "read" else f"fresh({flags!r})"
    forms = [f"{verb}(buf, {size}, {offset}, {task})", f"p{verb}(buf, {size}, {offset}, {task}).get()"]
    # KvikIO takes an empty GPU array, which has no address, for the host's.
    forms += [f"raw_{verb}(buf, {size}, {offset}, {shift})"] * bool(room)
    forms += [f"raw_{verb}_async(buf, handle, {size}, {offset}, {shift}).check_bytes_done()"] * bool(room)
    if stream:
        xp.cuda.runtime.deviceSynchronize()
    show(
        f"{room} and {file}.{rng.choice(forms)}" if room else f"{file}.{rng.choice(forms)}",
        buf,
        *[out] * (verb == "write"),
    )

for _ in range(60):
    start, extent = rng.choice([0, 0, 1, 5000, LENGTH]), rng.choice([None, None, 0, 70_000, LENGTH])
    size, offset = rng.choice([None, 0, 9, 69_999]), rng.choice([0, 1, 5000, LENGTH - 9, LENGTH, LENGTH + 1])
    buf, form = noise(LENGTH if size is None else 70_000), rng.choice(["read(buf, {}, {})", "pread(buf, {}, {}).get()"])
    show(f"(kept.append(Mmap(path, 'r', {extent}, {start})) or kept[-1]).{form.format(size, offset)}", buf)

buf = noise(100)
for line in """
CuFile("missing")
CuFile("missing", "r+")
CuFile("missing/file", "w")
CuFile(".", "w")
CuFile(path, "a")
CuFile(path, "x")
CuFile(path, "")
CuFile(3)
[fresh(flags).open_flags() for flags in ("r", "r+", "w", "w+", "rb+")]
[fresh(flags) and out.stat().st_size for flags in ("r", "r+", "w", "w+")]
opened("new.bin", "w").write(buf), digest(Path("new.bin"))
open(opened(path).fileno(), "rb", closefd=False).read(5), opened(path).closed, opened(path).is_direct_io_supported()
fresh("w").read(buf)
closed(opened(path)).read(buf)
closed(opened(path)).pread(buf).get()
closed(opened(path)).open_flags()
closed(closed(opened(path))).closed, closed(opened(path)).fileno(), closed(opened(path)).is_direct_io_supported()
opened(path).read(buf, -1)
opened(path).read(buf, "1")
opened(path).read(buf, np.int64(3), 2.0)
opened(path).read(buf, None, -1)
opened(path).read(buf, None, 2**63)
opened(path).read(buf, None, 2**64)
opened(path).read(buf, None, 0, -1)
opened(path).read(buf[::2])
opened(path).read([1, 2])
opened(path).read(None)
opened(path).read(host := bytearray(9)), host
opened(path).raw_read(bytearray(9))
opened(path).read(columns := xp.zeros((4, 5), "u4", order="F")), digest(columns)
opened(path).read(scalar := xp.zeros((), "u8")), digest(scalar)
fresh("w").write(b"bytes"), digest(out)
(future := opened(path).pread(buf)).done() in (False, True), future.get()
Mmap("missing")
Mmap(out, "w")
Mmap(path, "a")
Mmap(path, "r", None, -1)
Mmap(empty).file_size(), Mmap(empty).initial_map_size(), Mmap(empty).read(buf)
(part := Mmap(path, "r", None, 100)).initial_map_size(), part.initial_map_offset(), part.file_size(), part.closed()
(part := closed(Mmap(path))).closed(), part.file_size(), part.initial_map_size()
closed(Mmap(path)).read(buf, 10)
Mmap(path).read(buf, 101)
kvikio.numpy.fromfile(path, "u4", like=buf)
kvikio.numpy.fromfile(str(path), "u2", 10, offset=7, like=buf)
kvikio.numpy.fromfile(open(path), "u8", 10**9, like=buf)
kvikio.numpy.fromfile(path, "u4", offset=LENGTH + 9, like=buf)
kvikio.numpy.fromfile(path, "u4", offset=-4, like=buf)
kvikio.numpy.fromfile(path, "u4", sep=",", like=buf)
kvikio.numpy.fromfile("missing", like=buf)
np.fromfile(path, "u1", like=kvikio.numpy.LikeWrapper(buf))
kvikio.numpy.tofile(buf, out), digest(out)
kvikio.numpy.tofile(buf[::3], out), digest(out)
kvikio.numpy.tofile(buf.reshape(10, 10).T, out), digest(out)
[kvikio.get_page_cache_info(path, *part) for part in ((), (4000, 200), (5000, 10**9), (LENGTH,))]
kvikio.get_page_cache_info(opened(path).fileno()), kvikio.get_page_cache_info(open(path))
kvikio.get_page_cache_info(empty)
kvikio.get_page_cache_info("missing")
kvikio.get_page_cache_info(9999)
kvikio.get_page_cache_info(1.5)
kvikio.get_page_cache_info(path, -1)
kvikio.drop_file_page_cache("missing")
kvikio.drop_file_page_cache([])
kvikio.drop_file_page_cache(out), kvikio.get_page_cache_info(out)
kvikio.memory_register(np.zeros(9))
kvikio.memory_deregister(np.zeros(9))
kvikio.memory_register(buf), kvikio.memory_deregister(buf)
[defaults.get(key) for key in ("compat_mode", "num_threads", "thread_pool_nthreads", "task_size", "gds_threshold")]
[defaults.get(key) for key in ("bounce_buffer_size", "auto_direct_io_read", "auto_direct_io_write")]
[defaults.get(key) for key in ("http_max_attempts", "http_status_codes", "http_timeout", "remote_io_backend")]
[defaults.get(f"remote_io_{key}") for key in ("num_reactors", "max_concurrent_requests", "reactor_dispatch")]
defaults.is_compat_mode_preferred(), list(kvikio.CompatMode), list(kvikio.RemoteEndpointType)
list(kvikio.RemoteIOBackend), list(kvikio.RemoteReactorDispatch)
defaults.get("unknown")
defaults.set("unknown", 1)
defaults.set("task_size")
defaults.set({"task_size": 1}, 2)
defaults.set("task_size", 0)
defaults.set("task_size", -1)
defaults.set("task_size", "1")
defaults.set("num_threads", 0)
defaults.set("num_threads", 2**32)
defaults.set("bounce_buffer_size", 0)
defaults.set("http_timeout", -1)
defaults.set("http_status_codes", 500)
defaults.set("http_status_codes", ["a"])
defaults.set("compat_mode", "ON")
(undo := defaults.set({"num_threads": 3, "task_size": 9})) and defaults.get("thread_pool_nthreads")
undo.__enter__(), undo.__exit__(None, None, None), defaults.get("num_threads"), defaults.get("task_size")
""".strip().splitlines():
    show(line.replace("(undo := ", "globals().setdefault('undo', "))
