"""Calls take their place in a stream's order. Each test makes the wrong order certain with a kernel that waits."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

import gpusluice as gs
from frameworks import POISON, OnlyDlpack, OnlyInterface, same, to_numpy
from search import synthetic

# Far longer than a call that did not wait would take.
DELAY = 0.1


@pytest.fixture
def side(framework, cupy, torch):
    """A side stream: as CuPy's object, as the framework's, and a `with` that makes it the framework's current one."""
    raw = cupy.cuda.Stream(non_blocking=True)
    if framework.name == "cupy":
        return SimpleNamespace(raw=raw, own=raw, current=lambda: raw)
    own = torch.cuda.ExternalStream(raw.ptr)
    return SimpleNamespace(raw=raw, own=own, current=lambda: torch.cuda.stream(own))


def ready(cupy, *arrays):
    """Side streams are not ordered with the default one, which made these."""
    cupy.cuda.runtime.deviceSynchronize()
    return arrays


def queue_copy(cupy, stream, to, source):
    """With no kernel, whose first launch would wait for the gate."""
    pointers = (array.data_ptr() if hasattr(array, "data_ptr") else array.data.ptr for array in (to, source))
    cupy.cuda.runtime.memcpyAsync(*pointers, to.nbytes, cupy.cuda.runtime.memcpyDefault, stream.ptr)


@pytest.mark.parametrize("ordered", [False, True], ids=["blocking", "ordered"])
@pytest.mark.parametrize("protocol", [lambda array: array, OnlyDlpack], ids=["native", "dlpack"])
def test_a_write_waits_for_the_work_that_fills_its_source(
    framework, cupy, gate, side, tmp_path, data, ordered, protocol
):
    array, source = ready(cupy, framework.poisoned(len(data)), framework.put(data))
    with gs.open(tmp_path / "out", "w") as file, side.current():
        gate.hold(side.raw, DELAY)
        queue_copy(cupy, side.raw, array, source)
        (file.write_async if ordered else file.write)(protocol(array))
    assert same(np.fromfile(tmp_path / "out", np.uint8), data)


def test_the_stream_in_an_array_interface_is_waited_for(cupy, gate, tmp_path, data):
    array, source = ready(cupy, cupy.zeros(len(data), "uint8"), cupy.asarray(data))
    producer, consumer = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    with gs.open(tmp_path / "out", "w") as file:
        with producer:
            exported = OnlyInterface(array)
        gate.hold(producer, DELAY)
        queue_copy(cupy, producer, array, source)
        file.write_async(exported, stream=consumer)
    assert same(np.fromfile(tmp_path / "out", np.uint8), data)


@pytest.mark.parametrize("size", [4096, 16 << 20])
@pytest.mark.parametrize("ordered", [False, True], ids=["blocking", "ordered"])
def test_a_read_waits_for_the_last_user_of_a_fresh_tensor(torch, cupy, gate, path, data, size, ordered):
    stream = cupy.cuda.Stream(non_blocking=True)
    with gs.open(path) as file, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        old, zeros = torch.empty(size, dtype=torch.uint8, device="cuda"), cupy.zeros(size, "uint8")
        address = ready(cupy, old)[0].data_ptr()
        gate.hold(stream, DELAY)
        queue_copy(cupy, stream, old, zeros)
        del old
        fresh = torch.empty(size, dtype=torch.uint8, device="cuda")
        assert fresh.data_ptr() == address
        (file.read_into_async if ordered else file.read_into)(fresh)
        assert same(fresh, data[:size])


@pytest.mark.parametrize("spelling", ["current", "object", "handle", "protocol"])
def test_an_ordered_read_returns_at_once_and_later_work_sees_its_bytes(
    framework, cupy, gate, side, path, data, spelling
):
    array, copy = ready(cupy, framework.poisoned(len(data)), framework.poisoned(len(data)))
    protocol = SimpleNamespace(__cuda_stream__=lambda: (0, side.raw.ptr))
    stream = {"current": None, "object": side.own, "handle": side.raw.ptr, "protocol": protocol}[spelling]
    with gs.open(path) as file:
        gate.hold(side.raw)
        with side.current() if stream is None else cupy.cuda.Stream.null:
            job = file.read_into_async(array, stream=stream)
        queue_copy(cupy, side.raw, copy, array)
        with pytest.raises(TimeoutError):
            job.wait(timeout=0.02)
        assert (to_numpy(array) == POISON).all()
        assert gate.open()
        side.raw.synchronize()
        assert same(copy, data)
        assert job.wait().bytes == len(data)


def test_a_host_buffer_is_ordered_on_a_cuda_stream(torch, cupy, gate, path, data):
    host = torch.zeros(len(data), dtype=torch.uint8).pin_memory()
    stream, (array,) = cupy.cuda.Stream(non_blocking=True), ready(cupy, cupy.zeros(len(data), "uint8"))
    with gs.open(path) as file:
        gate.hold(stream, DELAY)
        file.read_into_async(host, stream=stream)
        queue_copy(cupy, stream, array, host)
        stream.synchronize()
        assert same(array, data)


def test_256_jobs_queue_behind_a_kernel_and_are_all_whole(cupy, gate, path, data):
    size, stream = 65_537, cupy.cuda.Stream(non_blocking=True)
    (array,) = ready(cupy, cupy.zeros(256 * size, "uint8"))
    with gs.open(path) as file:
        gate.hold(stream)
        for start in range(0, 256 * size, size):
            file.read_into_async(array[start : start + size], start, stream)
        assert gate.open()
        stream.synchronize()
        assert same(array, data[: 256 * size])


def test_a_held_stream_does_not_starve_another_of_the_smallest_pool(cupy, gate, path, data):
    held, free = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    first, second = ready(cupy, cupy.zeros(len(data), "uint8"), cupy.zeros(len(data), "uint8"))
    with gs.open(path, route="buffered", staging="2MiB") as file:
        gate.hold(held)
        file.read_into_async(first, stream=held)
        file.read_into_async(second, stream=free).wait()
        assert gate.open()
    assert same(first, data)
    assert same(second, data)


def test_a_job_keeps_an_array_that_the_program_has_dropped(framework, cupy, gate, side, tmp_path, data):
    with gs.open(tmp_path / "out", "w") as file:
        (array,) = ready(cupy, framework.put(data))
        gate.hold(side.raw, DELAY)
        file.write_async(array, stream=side.own)
        del array
        framework.poisoned(len(data))
    assert same(np.fromfile(tmp_path / "out", np.uint8), data)


def test_a_failed_job_lets_its_stream_go_on(cupy, path, data):
    stream, (array,) = cupy.cuda.Stream(non_blocking=True), ready(cupy, cupy.zeros(4096, "uint8"))
    with gs.open(path) as file:
        failed = file.read_into_async(array, len(data), stream)
        file.read_into_async(array, 0, stream)
        stream.synchronize()
        assert same(array, data[:4096])
        with pytest.raises(EOFError):
            failed.wait()


@pytest.fixture
def rows(tmp_path, data):
    np.save(tmp_path / "table.npy", rows := data[: 1000 * 129].reshape(1000, 129))
    return rows


@pytest.mark.parametrize("ordered", [False, True], ids=["blocking", "ordered"])
def test_a_gather_waits_for_the_work_that_makes_its_ids(framework, cupy, gate, side, tmp_path, rows, ordered):
    wanted = np.arange(999, 0, -3)
    ids, source, out = ready(cupy, framework.put(wanted * 0), framework.put(wanted), framework.put(rows[wanted] * 0))
    with gs.Table(tmp_path / "table.npy", device="cuda") as table, side.current():
        gate.hold(side.raw, DELAY)
        queue_copy(cupy, side.raw, ids, source)
        (table.gather_async if ordered else table.gather)(ids, out=out)
        side.raw.synchronize()
        assert same(out, rows[wanted])


def test_a_captured_gather_replays_with_new_ids(torch, tmp_path, rows):
    ids, out = (
        torch.zeros(5000, dtype=torch.int64, device="cuda"),
        torch.empty((5000, 129), dtype=torch.uint8, device="cuda"),
    )
    graph = torch.cuda.CUDAGraph()
    with gs.Table(tmp_path / "table.npy", device=ids.device) as table:
        table.gather_async(ids, out=out)
        with torch.cuda.graph(graph):
            table.gather_async(ids, out=out)
        for _ in range(3):
            ids.random_(0, 1000)
            graph.replay()
            assert same(out, rows[to_numpy(ids)])


def test_a_file_call_inside_a_capture_is_refused_and_spoils_nothing(torch, path):
    array, graph = torch.zeros(4096, dtype=torch.uint8, device="cuda"), torch.cuda.CUDAGraph()
    with gs.open(path) as file, torch.cuda.graph(graph):
        array += 1
        for call in (file.read_into, file.read_into_async):
            with pytest.raises(ValueError, match="captured"):
                call(array)
    graph.replay()
    assert (to_numpy(array) == 1).all()


def test_another_threads_capture_survives_our_calls(torch, cupy, path, data):
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    arrays, stream = (
        ready(cupy, *(cupy.zeros(len(data), "uint8") for _ in range(3))),
        cupy.cuda.Stream(non_blocking=True),
    )

    def read():
        with stream:
            for route, array in zip(("mapped", "buffered"), arrays, strict=False):
                with gs.open(path, route=route) as file:
                    file.read_into(array)
            with gs.open(path) as file:
                file.read_into_async(arrays[2])

    reader = threading.Thread(target=read)
    with torch.cuda.graph(graph):
        counter += 1
        reader.start()
        reader.join()
        counter += 1
    graph.replay()
    assert counter.item() == 2
    assert all(same(array, data) for array in arrays)


def test_a_search_inside_a_capture_is_refused_and_spoils_nothing(torch, tmp_path):
    prefix = synthetic.Index(synthetic.vectors(300, 16), chunks=4).write(tmp_path / "ann")
    queries, graph = torch.zeros((2, 16), device="cuda"), torch.cuda.CUDAGraph()
    with gs.VectorIndex(prefix, device="cuda") as index, torch.cuda.graph(graph):
        queries += 1
        with pytest.raises(ValueError, match="captured"):
            index.search(queries)
    graph.replay()
    assert (to_numpy(queries) == 1).all()
