import numpy as np
import pytest

from frameworks import NAMES, Framework


@pytest.fixture(params=NAMES)
def framework(request):
    return Framework(request.param)


@pytest.fixture(scope="session")
def data():
    """Long enough to be split into tasks, and of an odd length."""
    data = np.random.default_rng(1).integers(0, 256, (17 << 20) + 1234, np.uint8)
    data.flags.writeable = False
    return data


@pytest.fixture(scope="session")
def path(tmp_path_factory, data):
    """A file of `data`. Tests only read it."""
    path = tmp_path_factory.mktemp("data") / "data.bin"
    data.tofile(path)
    return path
