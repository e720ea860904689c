import pytest

from frameworks import Framework, require_gpu
from gpu.gate import Gate


@pytest.fixture(scope="session", autouse=True)
def _needs_gpu():
    require_gpu()


@pytest.fixture(params=["torch-cuda", "cupy"])
def framework(request):
    return Framework(request.param)


@pytest.fixture
def torch():
    return Framework("torch-cuda").module


@pytest.fixture
def cupy():
    return Framework("cupy").module


@pytest.fixture
def gate(cupy):
    gate = Gate()
    yield gate
    gate.open()
    cupy.cuda.runtime.deviceSynchronize()
