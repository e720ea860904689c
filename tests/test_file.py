"""File's calls, on the arrays of each framework, against numpy's own reads and writes."""

import errno
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpusluice as gs
from frameworks import POISON, same, to_numpy

SPANS = [(0, 0), (0, 1), (3, 4093), (4096, 4096), (511, 70_001), (1, (16 << 20) + 1)]


@pytest.mark.parametrize("route", ["auto", "mapped", "buffered", "odirect"])
@pytest.mark.parametrize("ordered", [False, True], ids=["blocking", "ordered"])
def test_a_read_fills_the_view_and_nothing_around_it(framework, path, data, route, ordered):
    with gs.open(path, route=route) as file:
        for offset, size in SPANS:
            array = framework.poisoned(size + 14)
            view = array[5 : 5 + size]
            receipt = file.read_into_async(view, offset).wait() if ordered else file.read_into(view, offset)
            expected = np.full(size + 14, POISON, np.uint8)
            expected[5 : 5 + size] = data[offset : offset + size]
            assert same(array, expected), (offset, size)
            assert receipt.bytes == size
            assert route == "auto" or size == 0 or receipt.routes == {route: size}


@pytest.mark.parametrize("route", ["auto", "buffered", "odirect"])
@pytest.mark.parametrize("ordered", [False, True], ids=["blocking", "ordered"])
def test_a_write_changes_its_range_and_no_other(framework, tmp_path, data, route, ordered):
    expected = np.zeros(1 + (16 << 20) + 1, np.uint8)
    with gs.open(tmp_path / "out", "wb", route=route) as file:
        for number, (offset, size) in enumerate(reversed(SPANS)):
            expected[offset : offset + size] = part = data[number : number + size]
            array = framework.put(part)
            receipt = file.write_async(array, offset).wait() if ordered else file.write(array, offset=offset)
            assert receipt.bytes == size
        file.sync()
        assert file.size == len(expected)
    assert same(np.fromfile(tmp_path / "out", np.uint8), expected)


def test_sizes_count_bytes_whatever_the_dtype_and_shape(framework, path, data):
    array = framework.put(np.zeros((3, 1, 5), np.int32))
    with gs.open(path) as file:
        assert file.read_into(array, 8).bytes == 60
    assert same(array, data[8:68].view(np.int32).reshape(3, 1, 5))


def test_a_short_file_is_an_error_unless_less_is_allowed(framework, tmp_path):
    (tmp_path / "ten").write_bytes(b"0123456789")
    array = framework.poisoned(4096 + 64)
    with gs.open(tmp_path / "ten") as file:
        with pytest.raises(EOFError, match=r"ten.*10 bytes"):
            file.read_into(array[:4096])
        with pytest.raises(EOFError):
            file.read_into_async(array[:4096]).wait()
        assert (to_numpy(array) == POISON).all()
        assert file.read_into(array[:4096], 99, partial=True).bytes == 0
        assert file.read_into(array[:4096], 2, partial=True).bytes == 8
    assert to_numpy(array).tobytes() == b"23456789" + bytes([POISON]) * (4096 + 56)


def test_a_file_that_shrinks_while_open_is_an_error(framework, tmp_path, data):
    data.tofile(tmp_path / "shrinks")
    array = framework.poisoned(len(data))
    with gs.open(tmp_path / "shrinks", route="mapped") as file:
        file.read_into(array)
        os.truncate(tmp_path / "shrinks", 5000)
        with pytest.raises(EOFError):
            file.read_into(array)


@pytest.mark.parametrize("ordered", [False, True], ids=["blocking", "ordered"])
def test_ranges_are_read_and_written_back(framework, path, data, tmp_path, ordered):
    random = np.random.default_rng(2)
    sizes = random.integers(0, 3000, 2000)
    places, offsets = np.cumsum(sizes) - sizes, random.permutation(2000) * 4001
    array = framework.poisoned(sizes.sum())
    with gs.open(path) as source, gs.open(tmp_path / "out", "w") as target:
        if ordered:
            source.read_ranges_async(array, offsets, places, sizes)
            receipt = target.write_ranges_async(array, offsets, places, sizes).wait()
        else:
            source.read_ranges(array, offsets, places, sizes)
            receipt = target.write_ranges(array, offsets, places, sizes)
    assert receipt.bytes == sizes.sum()
    pieces = [slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
    expected, written = np.concatenate([data[piece] for piece in pieces]), np.fromfile(tmp_path / "out", np.uint8)
    assert same(array, expected)
    assert same(np.concatenate([written[piece] for piece in pieces]), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_offsets_may_be_strided_integer_arrays(framework, path, data, dtype):
    columns = framework.put(np.array([[100, 0, 3], [7, 3, 2], [50, 5, 1]], dtype))
    array = np.zeros(6, np.uint8)
    with gs.open(path) as file:
        file.read_ranges(array, columns[:, 0], columns[:, 1], columns[:, 2])
    assert same(array, data[[100, 101, 102, 7, 8, 50]])


def test_long_columns_may_differ_in_kind_and_leave_nothing_to_the_next_call(framework, path, data):
    with gs.open(path) as file:
        for count in (5000, 3001):
            offsets, array = np.random.default_rng(count).integers(0, len(data), count), np.zeros(count, np.uint8)
            receipt = file.read_ranges(array, framework.put(offsets), range(count)[::-1], np.ones(count, np.int16))
            assert receipt.bytes == count
            assert same(array[::-1], data[offsets])


@pytest.mark.parametrize(
    "columns",
    [
        ([9, 4], [0, 2], [2, 2]),
        ((9, np.int64(4)), range(0, 4, 2), 2),
        (np.array([4, 9], np.uint64)[::-1], np.array([0, 2], np.uint32), np.broadcast_to(np.uint16(2), 2)),
        ([9, 4], [0, 2], np.int64(2)),
    ],
)
def test_offsets_may_be_sequences_and_sizes_one_integer(path, data, columns):
    array = np.zeros(4, np.uint8)
    with gs.open(path) as file:
        file.read_ranges(array, *columns)
        assert file.read_ranges(array, [], np.array([]), []).bytes == 0
    assert same(array, data[[9, 10, 4, 5]])


@pytest.mark.parametrize(
    ("columns", "error", "words"),
    [
        (([0, -1], [0, 1], 1), ValueError, r"file_offsets\[1\] is negative"),
        (([0, 1], np.array([0, -1]), 1), ValueError, r"buf_offsets\[1\] is negative"),
        (([0] * 1301, [0] * 1301, np.arange(1299, -2, -1)), ValueError, r"sizes\[1300\] is negative"),
        (([0, 1, 9], [0, 1, 1], 1), ValueError, "both write byte 1"),
        (([0], [0], -1), ValueError, "negative"),
        (([0, 1], [0], [1, 1]), ValueError, "buf_offsets has 1 entries"),
        ((np.array([0.0]), [0], [1]), TypeError, "integers"),
        ((np.array([1], ">i8"), [0], [1]), TypeError, "byte order"),
        (([0.5], [0], [1]), TypeError, "integer"),
        ((np.zeros((1, 1), int), [0], [1]), ValueError, "one dimension"),
        (([0, 0], [0, 8], [8, 9]), ValueError, "buffer"),
        (([0, 1 << 40], [0, 8], 8), EOFError, "past the end"),
        ((np.array([2**64 - 1], np.uint64), [0], 8), (EOFError, ValueError), "data.bin"),
        ((range(1 << 60), range(1 << 60), 1), MemoryError, "ranges"),
    ],
)
def test_bad_ranges_are_refused_before_anything_moves(path, columns, error, words):
    array = np.full(16, POISON, np.uint8)
    with gs.open(path) as file, pytest.raises(error, match=words):
        file.read_ranges(array, *columns)
    assert (array == POISON).all()


def test_threads_share_a_file(framework, path, data):
    size = (1 << 20) + 17
    arrays = [framework.poisoned(size) for _ in range(16)]
    with gs.open(path) as file, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: file.read_into(arrays[number], number * size), range(16)))
        assert file.progress == 16 * size
    assert same(np.concatenate([to_numpy(array) for array in arrays]), data[: 16 * size])


def test_256_jobs_are_all_whole(framework, path, data):
    size = 65_537
    array = framework.poisoned(256 * size)
    with gs.open(path) as file:
        jobs = [file.read_into_async(array[start : start + size], start) for start in range(0, 256 * size, size)]
        assert [job.wait(float("inf")).bytes for job in jobs] == [size] * 256
        assert all(job.done() for job in jobs)
    assert same(array, data[: 256 * size])


def test_a_read_follows_an_ordered_write_of_its_range(framework, tmp_path, data):
    first, second = framework.poisoned(len(data)), framework.poisoned(len(data))
    with gs.open(tmp_path / "out", "w") as file:
        file.write_async(framework.put(data))
        file.read_into_async(first)
        file.read_into(second)
    assert same(first, data)
    assert same(second, data)


def test_a_job_keeps_its_array_and_then_lets_go(tmp_path, data):
    with gs.open(tmp_path / "out", "w") as file:
        array = data.copy()
        alive = weakref.ref(array)
        file.write_async(array)
        del array
        gc.collect()
        np.zeros_like(data)
    assert same(np.fromfile(tmp_path / "out", np.uint8), data)
    assert alive() is None


def test_close_raises_the_error_of_a_job_that_nobody_waited_for(framework, path, data):
    file = gs.open(path)
    file.read_into_async(framework.poisoned(10), len(data))
    with pytest.raises(EOFError):
        file.close()
    file.close()


@pytest.mark.parametrize(
    ("name", "mode", "error", "number"),
    [
        ("missing", "r", FileNotFoundError, errno.ENOENT),
        ("missing", "r+", FileNotFoundError, errno.ENOENT),
        ("", "r", IsADirectoryError, errno.EISDIR),
        ("there", "x", FileExistsError, errno.EEXIST),
        ("there/below", "w", NotADirectoryError, errno.ENOTDIR),
    ],
)
def test_opening_fails_as_the_built_in_open_does(tmp_path, name, mode, error, number):
    (tmp_path / "there").touch()
    with pytest.raises(error) as raised:
        gs.open(tmp_path / name, mode)
    assert (raised.value.errno, raised.value.filename) == (number, str(tmp_path / name))


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "a"},
        {"route": "maped"},
        {"pinned": "lots"},
        {"pinned": -1},
        {"threads": -1},
        {"deadline": float("nan")},
    ],
    ids=str,
)
def test_a_bad_option_leaves_the_file_as_it_was(tmp_path, options):
    (tmp_path / "kept").write_bytes(b"kept")
    with pytest.raises(ValueError, match=str(*options.values()).replace("nan", "NaN")):
        gs.open(tmp_path / "kept", **{"mode": "w", **options})
    assert (tmp_path / "kept").read_bytes() == b"kept"


def test_a_name_may_be_bytes_that_are_not_text(tmp_path):
    name = os.fsencode(tmp_path) + b"/\xff"
    with gs.open(name, "w", pinned="1.5 GiB") as file:
        file.write(b"abc")
        assert (file.name, file.mode, file.closed) == (os.fsdecode(name), "w", False)
    assert os.path.getsize(name) == 3


def test_misuse_is_a_value_error(path):
    with gs.open(path) as file:
        with pytest.raises(ValueError, match="only for reading"):
            file.write(b"x")
        with pytest.raises(ValueError, match="negative"):
            file.read_into(bytearray(1), -1)
    assert file.closed
    with pytest.raises(ValueError, match="closed"):
        file.read_into(bytearray(1))


def test_a_named_route_that_cannot_be_used_fails_with_the_reason(tmp_path):
    with pytest.raises(OSError, match="mapped") as raised, gs.open(tmp_path / "out", "w", route="mapped") as file:
        file.write(b"x")
    assert raised.value.errno == errno.ENOTSUP
