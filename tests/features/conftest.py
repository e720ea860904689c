import numpy as np
import pytest


@pytest.fixture
def rows():
    return np.random.default_rng(0).standard_normal((500, 24), np.float32)


@pytest.fixture
def file(rows, tmp_path):
    np.save(tmp_path / "x.npy", rows)
    return tmp_path / "x.npy"
