"""A registration pins pages and not the file, so a read after a change could show the old bytes."""

import subprocess

import numpy as np
import pytest

import gpusluice as gs
from frameworks import same

SIZE = 8 << 20


def by_our_writer(route, ordered=False):
    def change(framework, path, new):
        with gs.open(path, "r+", route=route) as file:
            (file.write_async if ordered else file.write)(framework.put(new))

    return change


def by_another_process(*flags):
    def change(_, path, new):
        command = ["dd", f"of={path}", "bs=1M", "iflag=fullblock", "status=none", *flags]
        subprocess.run(command, input=new.tobytes(), check=True)

    return change


CHANGES = {
    "our odirect write": by_our_writer("odirect"),
    "our buffered write": by_our_writer("buffered"),
    "our ordered write": by_our_writer("auto", ordered=True),
    "another's O_DIRECT write": by_another_process("oflag=direct", "conv=notrunc"),
    "another's truncation": by_another_process(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("ordered", [False, True], ids=["blocking", "ordered"])
def test_a_read_after_a_change_gives_the_new_bytes(framework, tmp_path, data, change, ordered):
    old, new, array = data[:SIZE], data[SIZE : 2 * SIZE], framework.poisoned(SIZE)
    old.tofile(tmp_path / "file")
    with gs.open(tmp_path / "file", route="mapped") as file:
        assert file.read_into(array).routes == {"mapped": SIZE}
        CHANGES[change](framework, tmp_path / "file", new)
        (file.read_into_async if ordered else file.read_into)(array)
        assert same(array, new)


def test_one_file_reads_writes_and_reads_again(framework, tmp_path, data):
    expected, array = np.tile(data, 5), framework.poisoned(5 * len(data))
    expected.tofile(tmp_path / "file")
    with gs.open(tmp_path / "file", "r+") as file:
        for offset in (0, 4096, 70 << 20):
            file.read_into(array)
            assert same(array, expected)
            expected[offset : offset + SIZE] ^= 0xFF
            file.write(framework.put(expected[offset : offset + SIZE]), offset)
        file.read_into(array)
        assert same(array, expected)
