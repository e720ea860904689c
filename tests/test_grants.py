"""Grants from Python, through a broker of the test's own over a file."""

import pickle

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
