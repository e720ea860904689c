"""Work that is larger than the staging, or than 32 bits."""

import os

import numpy as np
import pytest

import gpusluice as gs
from frameworks import POISON, same

MIB = 1 << 20


def poisoned(torch, size):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 3 * size:
        pytest.skip(f"needs {3 * size >> 30} GiB of free GPU memory")
    return torch.full((size,), POISON, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(("count", "ordered"), [(65, False), (65, True), (257, False), (257, True), (10_000, False)])
def test_many_large_ranges_pass_through_the_smallest_pool(torch, path, data, count, ordered):
    array, blocks = poisoned(torch, count * MIB), np.random.default_rng(count).integers(0, 17, count)
    with gs.open(path, route="buffered", staging="2MiB") as file:
        (file.read_ranges_async if ordered else file.read_ranges)(array, blocks * MIB, np.arange(count) * MIB, MIB)
    truth = torch.tensor(data[: 17 * MIB], device="cuda").reshape(17, MIB)
    assert torch.equal(array.reshape(count, MIB), truth[torch.tensor(blocks, device="cuda")])


def test_one_range_above_4_gib_arrives_whole(torch, tmp_path, data):
    size = (4 << 30) + 4097
    array, expected = poisoned(torch, size), torch.zeros(size, dtype=torch.uint8, device="cuda")
    # The file is sparse, so that making it takes no time. Its marks all differ.
    with open(tmp_path / "large", "wb") as file:
        for number, start in enumerate([*range(0, size - MIB, 255 * MIB), size - MIB]):
            mark = data[number : number + MIB]
            os.pwrite(file.fileno(), mark, 3 + start)
            expected[start : start + MIB] = torch.tensor(mark, device="cuda")
    for route, ordered in [("buffered", False), ("mapped", False), ("auto", True)]:
        array.fill_(POISON)
        with gs.open(tmp_path / "large", route=route) as file:
            receipt = file.read_into_async(array, 3).wait() if ordered else file.read_into(array, 3)
        assert receipt.bytes == size
        assert torch.equal(array, expected), route
    (tmp_path / "large").unlink()


def test_a_read_larger_than_the_pinned_budget_stays_within_it(torch, tmp_path, data):
    np.tile(data, 12).tofile(tmp_path / "large")
    array, before = poisoned(torch, 12 * len(data)), gs.pinned_bytes()
    with gs.open(tmp_path / "large", pinned="64MiB") as file:
        file.read_into(array)
        assert gs.pinned_bytes() - before <= 64 * MIB
    assert same(array, np.tile(data, 12))
