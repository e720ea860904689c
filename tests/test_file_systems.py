"""Files on file systems that are unlike ext4: FUSE disks that act as object stores and NFS do, and overlayfs."""

import textwrap

import pytest

from processes import run

PRELUDE = """
import errno, os, subprocess, sys, time, numpy as np, pytest, fuse, gpusluice as gs
from pathlib import Path
from frameworks import Framework, same
backing, framework = Path(sys.argv[1]), Framework(sys.argv[2])
data = np.random.default_rng(0).integers(0, 256, (64 << 20) + 77, np.uint8)
"""
FAILS_AT_CLOSE = """
class Disk(fuse.Disk):
    written = set()

    def write(self, path, handle, offset, data):
        self.written.add(path)
        return super().write(path, handle, offset, data)

    def flush(self, path, handle):
        if path in self.written:
            self.written.remove(path)
            raise OSError(errno.EDQUOT, "the upload failed")
"""
# As Mountpoint for S3: one writer, in order, and a new request for each jump of a reader.
STREAMS_OBJECTS = """
class Disk(fuse.Disk):
    ends, writer = {}, {}

    def open(self, path, handle):
        return fuse.DIRECT_IO

    def read(self, path, handle, offset, size):
        if self.ends.get(handle) != offset:
            os.write(1, b"request\\n")
        self.ends[handle] = offset + size
        return super().read(path, handle, offset, size)

    def write(self, path, handle, offset, data):
        if self.writer.setdefault(path, handle) != handle or offset != path.stat().st_size:
            raise OSError(errno.EINVAL, "out of order")
        return super().write(path, handle, offset, data)
"""
only_two_frameworks = pytest.mark.parametrize("framework", ["numpy", "torch-cuda"], indirect=True)


def on(disk, program, folder, framework="numpy", status=0):
    body = textwrap.indent(textwrap.dedent(program), "    ")
    program = f"{PRELUDE}{disk}\nwith fuse.mounted(Disk(backing), backing / 'disk') as disk:\n{body}"
    return run(program, folder, framework, mounts=True, status=status)


@pytest.mark.parametrize("route", ["auto", "odirect"])
@pytest.mark.parametrize("write", ["write", "write_async"])
def test_close_raises_what_the_file_system_reports_on_closing(tmp_path, route, write):
    program = f"""
        with pytest.raises(OSError) as caught, gs.open(disk / "out", "w", route={route!r}) as file:
            file.{write}(data[: 5 << 20])
        assert (caught.value.errno, caught.value.filename) == (errno.EDQUOT, str(disk / "out"))
        file.close()
    """
    assert on(FAILS_AT_CLOSE, program, tmp_path).stderr == ""


def test_that_failure_fails_the_exit_status_if_the_file_is_dropped(tmp_path):
    ended = on(FAILS_AT_CLOSE, 'gs.open(disk / "out", "w").write(b"data")', tmp_path, status=1)
    assert "disk/out: cannot close it: Disk quota exceeded" in ended.stderr


def test_small_files_that_pass_the_page_cache_by_are_fetched_once(tmp_path):
    program = """
        for number in range(8):
            data[:100_000].tofile(backing / str(number))
        out = np.zeros((8, 100_000), "u1")
        gs.read_many([(disk / str(number), to) for number, to in enumerate(out)])
        assert (out == data[:100_000]).all()
    """
    assert on(STREAMS_OBJECTS, program, tmp_path).stdout.count("request") == 8


@only_two_frameworks
def test_writes_under_fuse_arrive_in_order_through_one_descriptor(tmp_path, framework):
    program = """
        with gs.open(disk / "out", "w", threads=8) as file:
            file.write(framework.put(data[:5]))
            file.write(framework.put(data[5 : 9 << 20]), 5)
            file.write_async(framework.put(data[9 << 20 :]), 9 << 20)
        assert same(np.fromfile(backing / "out", np.uint8), data)
    """
    on(STREAMS_OBJECTS, program, tmp_path, framework.name)


@only_two_frameworks
@pytest.mark.parametrize("route", ["auto", "buffered", "odirect"])
def test_each_thread_reads_a_run_in_order_under_fuse(tmp_path, framework, route):
    program = f"""
        data.tofile(backing / "object")
        with gs.open(disk / "object", route={route!r}, threads=4) as file:
            file.read_into(found := framework.poisoned(len(data)))
        assert same(found, data)
    """
    # One for each thread. Tasks taken in turn on one descriptor would make hundreds.
    assert 1 <= on(STREAMS_OBJECTS, program, tmp_path, framework.name).stdout.count("request") <= 4


READ_ALL_WAYS = """
def read(file):
    '''The file's first MiB, read whole and as a list of small ranges, often enough for the list to be mapped.'''
    file.read_into(whole := framework.poisoned(1 << 20))
    offsets = np.arange(0, 1 << 20, 1 << 14)
    for _ in range(40):
        file.read_ranges(parts := framework.poisoned(len(offsets) * 16), offsets, offsets // 1024, 16)
    return whole, parts

def check(file, expected):
    whole, parts = read(file)
    assert same(whole, expected) and same(parts, expected.reshape(-1, 1 << 14)[:, :16].ravel())

old, new = data[: 1 << 20], data[1 << 20 : 2 << 20]
"""


@only_two_frameworks
@pytest.mark.parametrize("route", ["auto", "mapped"])
def test_a_lower_file_of_overlayfs_that_is_rewritten_gives_its_new_bytes(tmp_path, framework, route):
    program = f"""{PRELUDE}{READ_ALL_WAYS}
os.chdir(backing)
[os.mkdir(name) for name in ("lower", "upper", "work", "merged")]
old.tofile("lower/file")
options = "lowerdir=lower,upperdir=upper,workdir=work"
if subprocess.run(["mount", "-t", "overlay", "overlay", "-o", options, "merged"]).returncode:
    print("no overlayfs")
    sys.exit()
time.sleep(0.02)
with gs.open("merged/file", route={route!r}) as file:
    check(file, old)
    with open("merged/file", "r+b") as writer:
        writer.write(new)
    check(file, new)
    time.sleep(0.02)
    check(file, new)
"""
    if run(program, tmp_path, framework.name, mounts=True).stdout:
        pytest.skip("overlayfs cannot be mounted here")
