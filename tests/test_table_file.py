"""A Table and the file under it: what others do to the file, and what the file system does to the table's writes."""

import contextlib
import errno
import os
import shutil
import subprocess
import tempfile

import numpy as np
import pytest

import gpusluice as gs
from c_programs import build, libgpusluice
from processes import run

ROWS, WIDTH = 4096, 16


@pytest.fixture
def path(tmp_path):
    np.save(path := tmp_path / "table.npy", np.zeros((ROWS, WIDTH), "f4"))
    return path


def filled(count, value):
    return np.full((count, WIDTH), value, "f4")


@contextlib.contextmanager
def stale(match=None):
    with pytest.raises(OSError, match=match) as raised:
        yield
    assert raised.value.errno == errno.ESTALE


def write_row(path):
    with path.open("r+b") as file:
        file.seek(128 + 4 * WIDTH)
        file.write(filled(1, 5).tobytes())


def store_to_mapping(path):
    np.load(path, mmap_mode="r+")[1] = 5


def write_in_another_process(path):
    dd = ["dd", f"of={path}", f"bs={4 * WIDTH}", "seek=3", "conv=notrunc", "status=none"]
    subprocess.run(dd, input=filled(1, 5).tobytes(), check=True)


def copy_over(path):
    shutil.copy2(path, other := path.with_name("other.npy"))
    write_row(other)
    shutil.copy2(other, path)


CHANGES = [write_row, store_to_mapping, write_in_another_process, copy_over]


def apply(change, path, restores_mtime):
    before = path.stat()
    change(path)
    if restores_mtime:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("restores_mtime", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_reader_sees_a_change_of_the_same_length(path, device, change, restores_mtime):
    with gs.Table(path, device=device) as table:
        assert not table[1].any()
        apply(change, path, restores_mtime)
        path.chmod(0o600)
        with stale():
            table[1]
        table.invalidate()
        assert (table[1] == 5).all()


@pytest.mark.parametrize("restores_mtime", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_a_write_back_is_seen_and_not_undone(path, device, change, restores_mtime):
    table = gs.Table(path, device=device, mode="r+", cache="8KiB")
    table[8:] = filled(ROWS - 8, 1)
    table[2] = filled(1, 2)
    apply(change, path, restores_mtime)
    theirs = path.read_bytes()
    with stale():
        table[0] = filled(1, 3)
    with stale("were not applied"):
        table.flush()
    assert path.read_bytes() == theirs
    table.invalidate()
    table[0] = filled(1, 3)
    table.close()
    assert np.load(path)[:2, 0].tolist() == [3, 5]


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_store_to_a_page_that_was_dirty_at_the_opening_is_seen(path, device, mode):
    if subprocess.check_output(["stat", "-fc%T", path], text=True).strip() in ("tmpfs", "ramfs", "v9fs"):
        pytest.skip("this file system does not track stores to mappings")
    mapping = np.load(path, mmap_mode="r+")
    mapping[1] = 1
    with gs.Table(path, device=device, mode=mode) as table:
        for value in (1, 2):
            assert (table[1] == value).all()
            mapping[1] = value + 1
            with stale():
                table[1]
            table.invalidate()


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_new_mode_link_or_name_stops_nothing(path, device, mode):
    link, moved, expected = path.with_name("link"), path.with_name("moved"), np.load(path)
    steps = [lambda: path.chmod(0o600)] * 2 + [lambda: os.link(path, link), link.unlink, lambda: path.rename(moved)]
    with gs.Table(path, device=device, mode=mode, cache="8KiB") as table:
        table.check()
        for number, step in enumerate(steps):
            if mode == "r+":
                table[number::7] = expected[number::7] = np.full_like(expected[number::7], number + 1)
            step()
            assert np.array_equal(table[:], expected)
    assert np.array_equal(np.load(moved), expected)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_new_file_at_a_renamed_tables_path_fails_only_invalidate(path, device, mode):
    moved, expected = path.with_name("moved"), np.load(path)
    with gs.Table(path, device=device, mode=mode, cache="8KiB") as table:
        table.check()
        path.rename(moved)
        np.save(path, filled(ROWS, 9))
        for value in (1, 2):
            if mode == "r+":
                table[::7] = expected[::7] = np.full_like(expected[::7], value)
            with stale("taken its name"):
                table.invalidate()
            assert np.array_equal(table[:], expected)
            table.flush()
    assert np.array_equal(np.load(moved), expected)
    assert (np.load(path) == 9).all()


def test_a_reader_outlasts_its_files_name_but_not_a_new_file_of_that_name(path, device):
    table = gs.Table(path, device=device)
    table.check()
    path.unlink()
    assert not table[1].any()
    np.save(path, filled(ROWS, 1))
    with stale("taken its name"):
        table[1]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_writes_to_a_file_that_has_lost_its_name_are_not_called_durable(path, device, is_replaced):
    table = gs.Table(path, device=device, mode="r+", cache="8KiB")
    table[:] = filled(ROWS, 1)
    np.save(other := path.with_name("other.npy"), filled(ROWS, 9))
    other.replace(path) if is_replaced else path.unlink()
    with stale() if is_replaced else contextlib.nullcontext():
        table[0] = filled(1, 2)
    for call in (table.flush, table.flush, table.close):
        with stale():
            call()
    assert (np.load(path if is_replaced else other) == 9).all()


def test_a_file_that_never_had_a_name_can_be_written(tmp_path, device):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        file.truncate(64)
        with gs.Table(f"/proc/self/fd/{file.fileno()}", device=device, mode="r+", row_bytes=32) as table:
            table[1] = np.full(32, 7, "u1")
        assert file.read() == bytes(32) + bytes([7] * 32)


@pytest.mark.parametrize("rows", [ROWS // 2, ROWS, 2 * ROWS])
def test_closing_leaves_a_file_that_was_saved_anew_as_it_is(path, device, rows):
    table = gs.Table(path, device=device, mode="r+")
    table[1] = filled(1, 7)
    np.save(path, filled(rows, 1))
    with stale("were not applied"):
        table.close()
    assert np.array_equal(np.load(path), filled(rows, 1))


def test_a_second_writer_that_is_refused_does_not_disturb_the_first(path):
    with gs.Table(path, device="cpu", mode="r+", cache="8KiB") as table:
        table.scatter_async(np.arange(ROWS), filled(ROWS, 1))
        for _ in range(50):
            with pytest.raises(OSError, match="other writer"):
                gs.Table(path, device="cpu", mode="r+")
    assert (np.load(path) == 1).all()


PRELUDE = """
import errno, multiprocessing, os, subprocess, sys
from pathlib import Path
import numpy as np, pytest
import fuse, gpusluice as gs

def mount(*words):
    subprocess.run(["mount", *words], check=True)
"""

FULL_DISK = """
folder, device = sys.argv[1:]
mount("-t", "tmpfs", "-o", "size=2m", "tmpfs", folder)
rows = np.random.default_rng(0).integers(1, 256, (2048, 512), "u1")
for _ in range(10):
    with open(path := folder + "/table", "wb") as sparse, open(folder + "/filler", "wb") as filler:
        sparse.truncate(rows.nbytes)
        filler.write(bytes(1800 << 10))
    with gs.Table(path, device=device, mode="r+", row_bytes=512) as table:
        table[:] = rows
        try:
            table.flush()
            sys.exit("the flush succeeded")
        except OSError as error:
            assert error.errno == errno.ENOSPC, error
        os.remove(folder + "/filler")
        table.flush()
        assert open(path, "rb").read() == rows.tobytes()
"""


def test_many_evictions_reach_the_file_and_its_other_readers(path, device):
    expected, random = np.zeros((ROWS, WIDTH), "f4"), np.random.default_rng(0)
    with gs.Table(path, mode="r+", device=device, cache="8KiB") as table, gs.Table(path, device=device) as reader:
        for value in range(1, 4):
            reader.invalidate()
            table[ids] = expected[ids] = filled(len(ids := random.permutation(ROWS)[:3000]), value)
            with pytest.raises(OSError, match="changed"):
                reader[0]
            assert np.array_equal(table[:], expected)
        table.flush()
        reader.invalidate()
        assert np.array_equal(reader[:], expected)
    assert np.array_equal(np.load(path), expected)


def test_a_flush_names_a_full_disk_and_succeeds_once_there_is_room(tmp_path, device):
    run(PRELUDE + FULL_DISK, tmp_path, device, mounts=True)


OVERLAY = """
os.chdir(sys.argv[1])
for name in ("lower", "upper", "work", "merged"):
    os.mkdir(name)
for route in ("mapped", "buffered"):
    np.save(f"lower/{route}.npy", np.zeros((999, 16)))
mount("-t", "overlay", "-o", "lowerdir=lower,upperdir=upper,workdir=work", "overlay", "merged")
for route in ("mapped", "buffered"):
    with gs.Table(path := f"merged/{route}.npy", device="cpu", route=route) as table:
        assert not table[:].any()
        if route == "buffered":
            os.chmod(path, 0o600)
            assert not table[:].any()
        np.save(path, np.ones((999, 16)))
        try:
            table[1]
            sys.exit("the change was not seen")
        except OSError as error:
            assert error.errno == errno.ESTALE, error
        table.invalidate()
        assert table[:].all(), route
"""


def test_a_lower_file_of_an_overlay_gives_its_new_bytes_once_it_is_rewritten(tmp_path):
    run(PRELUDE + OVERLAY, tmp_path, mounts=True)


REMOTE = """
class Disk(fuse.Disk):
    def open(self, path, handle):
        return fuse.KEEP_CACHE * int(sys.argv[2])

path = Path(sys.argv[1])
with fuse.mounted(Disk(path.parent), path.parent / "mount") as mounted:
    for value, (mode, route) in enumerate([("r", "mapped"), ("r", "buffered"), ("r+", "auto")]):
        with gs.Table(mounted / path.name, device="cpu", mode=mode, route=route, cache="8KiB") as table:
            if mode == "r+":
                table[:] = np.full(table.shape, value, "f4")
                table.flush()
            assert (table[:] == value).all()
            np.save(path, np.full(table.shape, value + 1, "f4"))
            with pytest.raises(OSError, match="has changed"):
                table[1]
            table.invalidate()
            assert (table[:] == value + 1).all()
"""


@pytest.mark.parametrize("keeps_cache", [0, 1])
def test_a_change_by_another_client_of_a_remote_file_system_is_seen(path, keeps_cache):
    run(PRELUDE + REMOTE, path, keeps_cache, mounts=True)


FAILS_AT_CLOSE = """
class Disk(fuse.Disk):
    written = set()

    def write(self, path, handle, offset, data):
        self.written.add(handle)
        return super().write(path, handle, offset, data)

    def flush(self, path, handle):
        if handle in self.written:
            raise OSError(errno.EDQUOT, "over quota")

path = Path(sys.argv[1])
with fuse.mounted(Disk(path.parent), path.parent / "mount") as mounted:
    table = gs.Table(mounted / path.name, device="cpu", mode="r+")
    table[1] = np.ones(16, "f4")
    if sys.argv[2] == "close":
        with pytest.raises(OSError) as raised:
            table.close()
        assert raised.value.errno == errno.EDQUOT
    del table
"""


@pytest.mark.parametrize(("ending", "status"), [("close", 0), ("collect", 1)])
def test_an_error_that_only_closing_the_file_reports_is_not_dropped(path, ending, status):
    ended = run(PRELUDE + FAILS_AT_CLOSE, path, ending, mounts=True, status=status)
    assert ("quota" in ended.stderr) == bool(status)


LEFT_OPEN = """
def scatter():
    global table
    table = gs.Table(sys.argv[1], device="cpu", mode="r+")
    table[1] = np.ones(16, "f4")
    if "flush" in sys.argv:
        table.flush()
    if "change" in sys.argv:
        np.save(sys.argv[1], np.zeros(table.shape, "f4"))
    if "catch" in sys.argv:
        pytest.raises(OSError, table.flush)

if "fork" in sys.argv:
    child = multiprocessing.get_context("fork").Process(target=scatter)
    child.start()
    child.join()
    sys.exit(child.exitcode)
scatter()
"""


@pytest.mark.parametrize("process", ["main", "fork"])
@pytest.mark.parametrize(("steps", "status"), [("", 0), ("change", 1), ("flush change", 0), ("change catch", 0)])
def test_a_table_left_open_is_written_back_or_fails_the_exit_status(path, process, steps, status):
    ended = run(PRELUDE + LEFT_OPEN, path, process, *steps.split(), status=status)
    assert ("were not applied" in ended.stderr) == bool(status)
    assert np.load(path).sum() == (0 if steps else WIDTH)


def test_a_volume_that_a_c_program_leaves_open_is_written_back_or_fails_the_exit_status(tmp_path):
    program, path = build("volume_left_open.cpp", tmp_path, *libgpusluice()), tmp_path / "data"
    for arguments, status, expected in [([], 0, b"kept...."), (["cut"], 1, b"..")]:
        path.write_bytes(b"........")
        assert subprocess.run([program, path, *arguments], check=False, timeout=40).returncode == status
        assert path.read_bytes() == expected


def test_a_ring_lets_go_of_the_file_at_close_although_the_ring_stays_open(tmp_path):
    program = """
        import glob, os, subprocess, sys, numpy as np, gpusluice as gs

        def rings_with(name):
            rings = [it for it in glob.glob("/proc/self/fd/*") if "io_uring" in os.path.realpath(it)]
            return [ring for ring in rings if name in open(ring.replace("/fd/", "/fdinfo/")).read()]

        np.save(path := sys.argv[1], rows := np.arange(1 << 18).reshape(-1, 64))
        kind = subprocess.check_output(["stat", "-fc%t", path], text=True).strip()
        with gs.Table(path, device="cpu", route="odirect") as table:
            assert np.array_equal(table[::7], rows[::7])
            assert bool(rings_with(path)) == (kind in ("ef53", "58465342") and not table.receipt().fallbacks)
            kept = [os.dup(int(os.path.basename(ring))) for ring in rings_with(path)]
        assert rings_with(path) == []
    """
    run(program, tmp_path / "rows.npy")
