"""A Table and the processes around it: who starts CUDA, and when."""

import os
import subprocess
import sys

import numpy as np
import pytest

import gpusluice as gs
from frameworks import require_gpu


class Rows:
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return 4

    def __getitem__(self, number):
        return self.table[[number, 499]], self.table.device


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_loaders_workers_gather_on_the_cpu(start, file, rows):
    torch = pytest.importorskip("torch", reason="needs torch")
    with gs.Table(file) as table:
        # On a GPU this starts CUDA, which a forked worker then cannot use.
        assert np.array_equal(table[0], rows[0])
        loader = torch.utils.data.DataLoader(Rows(table), None, num_workers=1, multiprocessing_context=start)
        assert [(found.tolist(), device) for found, device in loader] == [
            (rows[[number, 499]].tolist(), "cpu") for number in range(4)
        ]
        assert np.array_equal(table[1], rows[1])


@pytest.mark.parametrize("driver", ["stand-in", "real"])
def test_a_table_starts_cuda_only_when_it_is_used(driver, file, tmp_path):
    environment = dict(os.environ)
    if driver == "real":
        require_gpu()
    else:
        # It finds no GPU, and remembers having been started.
        source = """extern "C" { static int started;
            int cuInit() { return started = 1, 100; }
            int cuCtxGetDevice() { return started ? 201 : 3; }
            int cuCtxGetCurrent() { return 3; }
            int cuDriverGetVersion() { return 0; }
            int cuGetErrorString() { return 1; } }"""
        build = ["c++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
        subprocess.run(build, input=source, text=True, check=True)
        (tmp_path / "libcuda.so").symlink_to("libcuda.so.1")
        environment["LD_LIBRARY_PATH"] = str(tmp_path)
    program = """if True:
        import ctypes, pickle, sys, numpy as np, pytest, gpusluice as gs
        cuda, path = ctypes.CDLL("libcuda.so.1"), sys.argv[1]
        def is_started():
            return cuda.cuCtxGetDevice(ctypes.byref(ctypes.c_int())) != 3  # CUDA_ERROR_NOT_INITIALIZED

        table = gs.Table(path)
        assert (pickle.loads(pickle.dumps(table)).shape, len(table), table.dtype) == ((500, 24), 500, np.float32)
        gs.Table(path, device="cuda:0").close()
        pytest.raises(FileNotFoundError, gs.Table, path + "x")
        pytest.raises(ValueError, gs.Table, path, line=1000)
        pytest.raises(ValueError, gs.Table, path, mode="w")
        assert not is_started()
        assert np.array_equal(table[[7, 2]], np.load(path)[[7, 2]])
        assert is_started()
        print(table.device)
    """
    ended = subprocess.run([sys.executable, "-c", program, file], env=environment, capture_output=True, text=True)
    assert ended.stdout.strip() == ("cuda:0" if driver == "real" else "cpu"), ended.stderr
