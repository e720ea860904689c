"""Grants from Python, through a broker of the test's own over a file."""

import errno
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import gpusluice as gs
from benchmarks.broker import granted


def test_a_table_on_a_grant_gives_numpy_s_rows_and_so_does_its_copy(tmp_path):
    array = np.random.default_rng(0).random((300, 129), np.float32)
    np.save(tmp_path / "table.npy", array)
    ids = np.array([299, 0, 7, 7])
    with granted(tmp_path / "table.npy") as grant, gs.Table(grant) as table:
        assert table.shape == array.shape
        np.testing.assert_array_equal(table[ids], array[ids])
        with pickle.loads(pickle.dumps(table)) as copy:
            np.testing.assert_array_equal(copy[ids], array[ids])


def test_a_volume_on_a_grant_reads_its_file_and_refusals_are_the_usual_errors(path, data):
    with granted(path) as grant:
        with gs.Volume(grant, cache=0) as volume:
            assert volume.size == len(data)
            assert volume._volume.probe("random", 500, 256, 0, str(path)).routes == {"buffered": 500 * 256}
        with pytest.raises(PermissionError, match="for reading only"):
            gs.Volume(grant, mode="r+")
        with pytest.raises(FileNotFoundError, match="has no grant"):
            gs.Volume(grant.replace("table", "other", 1))
        with pytest.raises(ValueError, match="as a Volume or a Table"):
            gs.open(grant)
    with pytest.raises(ConnectionRefusedError, match="no broker is listening"):
        gs.Volume(grant)


def test_lines_from_before_a_restart_of_the_broker_overwrite_nothing(tmp_path):
    np.save(path := tmp_path / "table.npy", np.zeros((99, 8)))
    with granted(path, "write", tmp_path / "socket") as grant:
        table = gs.Table(grant, device="cpu", mode="r+")
        table.scatter([0], np.ones((1, 8)))
    with granted(path, "write", tmp_path / "socket"):
        with gs.Table(grant, device="cpu", mode="r+") as other:
            other.scatter([1], np.full((1, 8), 2.0))
        with pytest.raises(OSError, match=r"restarted.*dropped"):
            table.invalidate()
        table.invalidate()
        assert table[[0, 1]][:, 0].tolist() == [0, 2]
        table.close()
    assert np.load(path)[:2, 0].tolist() == [0, 2]


@contextmanager
def is_stale(words):
    with pytest.raises(OSError, match=words) as raised:
        yield
    assert raised.value.errno == errno.ESTALE


@pytest.fixture
def zeros(tmp_path):
    np.save(path := tmp_path / "table.npy", np.zeros((999, 8)))
    return path


def test_an_outside_write_is_seen_and_never_overwritten(zeros, device):
    with (
        granted(zeros, "write") as grant,
        gs.Table(grant, device=device) as reader,
        gs.Table(grant, device=device, mode="r+") as writer,
    ):
        assert not reader[[1]].any()
        writer.scatter([0], np.ones((1, 8)))
        np.save(zeros, np.full((999, 8), 5.0))
        with is_stale("changed"):
            reader[[1]]
        with is_stale("dropped"):
            writer.flush()
        for table in (reader, writer):
            table.invalidate()
            assert (table[[0, 1]] == 5).all()
    assert (np.load(zeros) == 5).all()


def test_a_write_through_the_broker_stops_no_reader(zeros, device):
    with granted(zeros, "write") as grant, gs.Table(grant, device=device) as reader:
        reader.check()
        for row in range(100, 999, 50):
            with gs.Table(grant, device=device, mode="r+") as writer:
                writer.scatter(np.arange(row, row + 40), np.ones((40, 8)))
            assert reader[[row + 20]].all()


@pytest.mark.parametrize("route", ["buffered", "odirect"])
def test_a_new_mode_or_name_stops_nothing(zeros, tmp_path, route):
    with granted(zeros, "write", route=route) as grant, gs.Table(grant, device="cpu") as reader:
        gs.Table(grant, device="cpu", mode="r+").close()
        zeros.chmod(0o600)
        assert not reader[[500]].any()
        with gs.Table(grant, device="cpu", mode="r+") as writer:
            zeros.rename(moved := tmp_path / "moved.npy")
            zeros.touch()
            with is_stale("restart the broker"):
                writer.invalidate()
            writer.scatter([0], np.ones((1, 8)))
    assert np.load(moved)[0].all()


@pytest.mark.parametrize("is_replaced", [False, True])
def test_writes_to_a_file_that_has_lost_its_name_fail(zeros, tmp_path, is_replaced):
    with granted(zeros, "write") as grant:
        table = gs.Table(grant, device="cpu", mode="r+")
        table.scatter([0], np.ones((1, 8)))
        np.save(new := tmp_path / "new.npy", np.zeros((999, 8)))
        new.replace(zeros) if is_replaced else zeros.unlink()
        with is_stale("replaced"):
            table.close()
        if is_replaced:
            with is_stale("restart the broker"):
                gs.Volume(grant, device="cpu")
        else:
            with gs.Table(grant, device="cpu") as reader:
                assert not reader[[1]].any()


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_shrinks_gives_no_zeros_and_invalidate_finds_its_length(tmp_path, mode):
    (path := tmp_path / "rows.bin").write_bytes(b"\3" * 64_000)
    with granted(path, "write") as grant:
        volume, table = gs.Volume(grant, device="cpu", mode=mode), gs.Table(grant, device="cpu", row_bytes=64)
        assert table[:500].all()
        os.truncate(path, 50_000)
        with is_stale("changed"):
            table[[790]]
        volume.invalidate()
        assert volume.size == 50_000
        volume.close()
        with is_stale("changed"):
            table.close()


def test_a_receipt_has_what_was_fetched_after_the_broker_has_gone(zeros):
    with granted(zeros) as grant:
        (table := gs.Table(grant, device="cpu"))[:]
    assert table.receipt().fetched_bytes >= 999 * 64
    with pytest.raises(OSError, match="the broker has gone"):
        table.close()


def test_a_killed_writer_s_child_does_not_keep_its_grant(tmp_path):
    (path := tmp_path / "data.bin").write_bytes(bytes(4096))
    program = """if True:
        import os, sys, gpusluice as gs
        volume = gs.Volume(sys.argv[1], device="cpu", mode="r+")
        os.kill(os.getpid(), 9) if os.fork() else (sys.stdin.read(), os._exit(0))"""
    with (
        granted(path, "write") as grant,
        subprocess.Popen([sys.executable, "-c", program, grant], stdin=subprocess.PIPE) as writer,
    ):
        assert writer.wait(60) == -9
        with gs.Volume(grant, device="cpu", mode="r+") as volume:
            assert volume.size == 4096


def test_a_table_that_opens_only_when_used_finds_a_grant_s_shape(tmp_path, monkeypatch):
    np.save(tmp_path / "table.npy", array := np.arange(60.0).reshape(20, 3))
    monkeypatch.setattr(gs._frameworks, "in_loader_worker", lambda: True)
    with granted(tmp_path / "table.npy") as grant, gs.Table(grant) as table:
        assert (table.shape, table._opened) == ((20, 3), {})
        np.testing.assert_array_equal(table[[7]], array[[7]])
