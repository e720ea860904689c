"""The library with libcufile's ABI, as a C program that was built for NVIDIA's sees it."""

import re
import sys

import pytest

from c_programs import cases, succeeds
from cufile_programs import STAND_IN, client, legs, need_kvikio, nvidias, pretended_cuda, reasons, run
from frameworks import require_gpu


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return client(tmp_path_factory.mktemp("client"))


@pytest.mark.parametrize("memory", ["host", "gpu"])
@pytest.mark.parametrize("case", cases("cufile_client.c"))
def test_from_c(program, case, memory, path):
    if memory == "gpu":
        require_gpu()
    receipt, _ = run(program, case, path, *["gpu"] * (memory == "gpu"))
    assert receipt["run"]["processes"] == (501 if "forked" in case and memory == "host" else 1)
    assert set(legs(receipt)) <= {"mapped", "buffered", "odirect"}


def test_it_can_be_linked_and_run_alone(path, tmp_path):
    program = client(tmp_path, STAND_IN)
    assert succeeds(program, "writes_land_where_they_are_told", path, cwd=tmp_path).stderr == ""


def test_it_exports_every_function_of_the_header_and_no_other_librarys():
    header = re.sub(r"/\*.*?\*/|//.*?\n", "", nvidias("include/cufile.h").read_text(), flags=re.DOTALL)
    declared = set(re.findall(r"\b(cuFile[A-Z]\w+)\(", header))
    assert len(declared) > 40
    exported = set(succeeds("nm", "--dynamic", "--defined-only", "-j", STAND_IN).stdout.split())
    assert declared <= exported
    assert [name for name in exported if not name.startswith(("cuFile", "gpusluice_", "la_"))] == []


def test_the_receipt_has_the_first_failure(program, path):
    facts = run(program, "wrong_calls_get_cufiles_errors", path)[0]["run"]
    assert facts["failed_calls"] > 10
    assert facts["first_failure"].startswith("cuFileHandleRegister: the file is registered already")
    facts = run(program, "a_deregistered_handle_reads_nothing", path)[0]["run"]
    assert facts["first_failure"].startswith("cuFileRead: the handle has been deregistered")


@pytest.mark.parametrize("route", ["buffered", "mapped"])
def test_a_named_route_is_taken(program, path, data, route):
    receipt, _ = run(program, "threads_share_a_handle", path, options=["--route", route])
    assert (receipt["requested"], list(legs(receipt)), receipt["bytes"]) == (route, [route], len(data))


COPY_BY_KVIKIO = """
import sys, kvikio, numpy
array = numpy.empty(int(sys.argv[2]), "u1")
with kvikio.CuFile(sys.argv[1]) as source, kvikio.CuFile("copy.bin", "w") as target:
    assert source.read(array) == target.write(array) == len(array)
"""


def test_kvikio_finds_it_and_copies_a_file(path, data, tmp_path):
    need_kvikio()
    env = {
        **pretended_cuda(tmp_path),
        "PRETEND_DEVICE_MEMORY": "1",
        "KVIKIO_COMPAT_MODE": "OFF",
        "KVIKIO_NTHREADS": "3",
    }
    receipt, _ = run(sys.executable, "-c", COPY_BY_KVIKIO, path, str(len(data)), env=env, cwd=tmp_path)
    assert (tmp_path / "copy.bin").read_bytes() == data.tobytes()
    assert (receipt["bytes"], receipt["run"]["failed_calls"]) == (2 * len(data), 0)
    assert "cufile-never-called" not in reasons(receipt)
