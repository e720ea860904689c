"""NVIDIA's files, the doubles, and `gpusluice run`, for the tests of programs that speak cuFile."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

import gpusluice as gs
from benchmarks.peers import nvidia_file
from c_programs import SOURCES, build

GPUSLUICE = os.environ.get("GPUSLUICE", Path(sys.executable).with_name("gpusluice"))
STAND_IN = Path(gs.library_dir(), "dropin/libcufile.so.0")
TESTS = Path(__file__).parent


def nvidias(pattern):
    return nvidia_file(pattern) or pytest.skip(f"needs NVIDIA's {pattern}; see tests/peers.txt")


def client(folder, library=None):
    """The C client, linked as any program is: against NVIDIA's library."""
    library = library or nvidias("lib*/libcufile.so.0")
    headers = [f"-isystem{nvidias(f'include/{name}').parent}" for name in ("cufile.h", "cuda.h")]
    return build("cufile_client.c", folder, *headers, library, f"-Wl,-rpath,{library.parent}", "-ldl", "-pthread")


def shared_library(source, library, *flags):
    library.parent.mkdir(exist_ok=True)
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, f"-Wl,-soname,{library.name}", *flags], check=True)
    return library


def double(folder):
    source = TESTS.parent / "crates/gpusluice/tests/cufile/double.c"
    return shared_library(source, folder / "libcufile.so.0", "-DVERSION=1150")


def need_kvikio():
    if not find_spec("kvikio"):
        pytest.skip("needs KvikIO; see tests/peers.txt")


def pretended_cuda(folder):
    """The variables with which KvikIO starts without a GPU."""
    shared_library(SOURCES / "pretend_cuda.cpp", folder / "libcuda.so.1")
    return {"LD_LIBRARY_PATH": str(folder)}


def run(*command, options=(), env=None, status=0, through=(), **settings):
    """Gives the receipt and the ended process."""
    with tempfile.TemporaryDirectory() as folder:
        receipt = Path(folder, "receipt.json")
        settings = {"capture_output": True, "text": True, "timeout": 40, "cwd": folder, **settings}
        words = [*through, GPUSLUICE, "run", "--receipt", receipt, *options, "--", *command]
        ended = subprocess.run(words, env={**os.environ, **(env or {})}, check=False, **settings)
        assert ended.returncode == status, (ended.stdout, ended.stderr)
        return json.loads(receipt.read_text()), ended


def legs(receipt):
    return {leg["route"]: (leg["bytes"], leg["operations"]) for leg in receipt["legs"]}


def reasons(receipt):
    return [fallback["reason"] for fallback in receipt["fallbacks"]]
