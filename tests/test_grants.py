"""Grants from Python, through a broker of the test's own over a file."""

import pickle
import subprocess
import sys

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
