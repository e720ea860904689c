"""soak.py FOLDER FRAMEWORK SECONDS: every kind of call at once, on a sound disk, a stormy one and a stormy server.

Every answer is right or is an error, errors come only from faults, and the process ends with what it began with.
Run it in a mount namespace of its own. It prints what happened as JSON.
"""

import errno
import faulthandler
import gc
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

import gpusluice as gs
from frameworks import Framework, same, to_numpy

MIB = 1 << 20
folder, framework, seconds = Path(sys.argv[1]), Framework(sys.argv[2]), float(sys.argv[3])
sound, backing, stormy = (folder / name for name in ("sound", "backing", "stormy"))
truth = np.random.default_rng(0).integers(0, 256, 12 * MIB + 77, np.uint8)
events = Counter()


def read(rng, place):
    name, route = rng.choice(["data.bin", "data.direct"]), rng.choice(["auto", "auto", "buffered", "odirect"])
    size = rng.choice([1, 5000, 300_000, 9 * MIB if place == sound else MIB])
    offset, to = rng.randrange(len(truth) - size), framework.poisoned(size)
    with gs.open(place / name, route=route, deadline=0.2 if place == stormy else None) as file:
        file.read_into(to, offset) if rng.random() < 0.5 else file.read_into_async(to, offset).wait()
    assert same(to, truth[offset : offset + size]), f"{name} by {route}: {size} bytes at {offset} are wrong"


def write(rng, place):
    size, shift, offset = rng.choice([7, 70_000, MIB]), rng.randrange(MIB), rng.choice([0, 5, 4096])
    values = framework.put(truth[shift : shift + size])
    with gs.open(place / "written.bin", "w", route=rng.choice(["auto", "buffered", "odirect"])) as file:
        file.write(values, offset) if rng.random() < 0.5 else file.write_async(values, offset)
        file.sync()
    stored = ((backing if place == stormy else place) / "written.bin").read_bytes()
    assert stored == bytes(offset) + truth[shift : shift + size].tobytes(), "a write that was synced is wrong"


def background(rng, place):
    """Jobs on several files at once, and a save whose tensor changes as soon as the call has returned."""
    offsets, size = [rng.randrange(len(truth) - MIB) for _ in range(4)], rng.choice([100, 70_000])
    arrays = [framework.poisoned(size) for _ in offsets]
    entries = [(place / rng.choice(["data.bin", "data.direct"]), *pair) for pair in zip(arrays, offsets, strict=True)]
    gs.read_many(entries, background=True).wait()
    assert all(same(array, truth[offset:][:size]) for _, array, offset in entries), "a background read is wrong"
    saving = gs.checkpoint.save_file({"values": arrays[0]}, sound / "saved.safetensors", background=True)
    arrays[0][:] = 0
    saving.wait()
    saved = gs.checkpoint.load_file(sound / "saved.safetensors", "cpu", "numpy")["values"]
    assert np.array_equal(saved, truth[offsets[0] :][:size]), "a background save is wrong"


def remote(rng, place):
    """On the stormy side nothing is retried, so that faults reach the caller."""
    options = {"timeout": 0.25, "retries": 0} if place == stormy else {"retries": 20}
    size, ids = rng.choice([1, 300_000, 5 * MIB]), np.array(rng.sample(range(10_000), 20))
    offset, to = rng.randrange(len(truth) - size), framework.poisoned(size)
    with gs.open(url, storage_options=options) as file:
        file.read_into(to, offset) if rng.random() < 0.5 else file.read_into(to, offset, background=True).wait()
    assert same(to, truth[offset : offset + size]), "a remote read is wrong"
    device = "cuda" if framework.on_gpu else "cpu"
    with gs.Table(url, device=device, dtype="u1", shape=(10_000, 600), cache=0, storage_options=options) as rows:
        assert same(rows[framework.put(ids)], truth[:6_000_000].reshape(-1, 600)[ids]), "a remote gather is wrong"


def read_as_it_shrinks(rng, _):
    truth.tofile(path := sound / "shrinking.bin")
    # A cut near the end spoils few bytes, and so is the hardest to notice.
    kept = len(truth) - rng.randrange(1, rng.choice([70_000, len(truth)]))
    cutter = threading.Timer(rng.random() * 0.01, os.truncate, [path, kept])
    to = framework.poisoned(len(truth))
    with gs.open(path, route=rng.choice(["auto", "mapped", "buffered"])) as file:
        cutter.start()
        try:
            file.read_into(to)
            assert same(to, truth), "a file that shrank gave wrong bytes"
        except (EOFError, OSError):
            events["shrunken"] += 1
        finally:
            cutter.join()


def table(rng, place):
    model = truth[: 500 * 600].reshape(500, 600).copy()
    name = rng.choice(["table.bin", "table.direct"])
    model.tofile(stored := (backing if place == stormy else place) / name)
    device = "cuda" if framework.on_gpu else "cpu"
    with gs.Table(place / name, device=device, row_bytes=600, cache="128KiB", mode="r+", deadline=20) as rows:
        for _ in range(3):
            changed, asked = (np.array(rng.sample(range(500), 20)) for _ in range(2))
            model[changed] += 1
            rows.scatter(framework.put(changed), framework.put(model[changed]))
            assert same(rows[framework.put(asked)], model[asked]), "a gather is wrong"
    assert stored.read_bytes() == model.tobytes(), "a table that was closed is wrong"


def volume(rng, place):
    name, device = rng.choice(["data.bin", "data.direct"]), "cuda" if framework.on_gpu else "cpu"
    route = rng.choice(["auto", "buffered", "odirect"])
    with gs.Volume(place / name, device=device, route=route, cache=rng.choice([0, "128KiB"]), deadline=20) as opened:
        for pattern, reads in [("random", 40), ("chase", 8)]:
            try:
                # A kernel reads through the handle, and its digest is compared with that of the sound copy.
                opened._volume.probe(pattern, reads, rng.choice([8, 200]), rng.randrange(1 << 30), sound / name)
            except OSError as error:
                if error.errno == errno.ESTALE:
                    raise AssertionError("a kernel's reads are wrong") from error
                raise


def kv_store(rng, place):
    def blocks_of(keys):
        return np.stack([truth[key[0] * 999 :][: 260 << 10] for key in keys])

    with gs.KvStore(place, capacity=8 * MIB, block_bytes=260 << 10) as store:
        put, asked = ([bytes([number]) for number in rng.sample(range(60), 4)] for _ in range(2))
        calls = [store.put, store.put_async, partial(store.put, background=True)]
        rng.choice(calls)(put, framework.put(blocks_of(put)))
        to = framework.poisoned(4 * 260 << 10).reshape(4, -1)
        get = rng.choice([store.get, store.get_async, partial(store.get, background=True)])
        found = np.array(get(asked, to) if get == store.get else get(asked, to).wait())
        assert np.array_equal(to_numpy(to)[found], blocks_of(asked)[found]), "a block is wrong"
        events["blocks found"] += int(found.sum())


def shared_store(rng, _):
    """Opens the sound disk's store while `kv_store` may have it open. FUSE allows only one opener."""
    kv_store(rng, sound)


WORKS = [read, read, write, background, remote, read_as_it_shrinks, table, volume, kv_store, shared_store]


def own_stream():
    return framework.module.cuda.stream(framework.module.cuda.Stream()) if framework.on_gpu else nullcontext()


def work(seed, job, is_over):
    rng = random.Random(seed)
    with own_stream():
        while not is_over.is_set():
            place = rng.choice([sound, stormy])
            try:
                job(rng, place)
                events[job.__name__] += 1
            except OSError as error:
                # Host memory has one stream, so a put may be behind another thread's failed read.
                if (place == sound or job == shared_store) and error.errno != errno.ECANCELED:
                    raise
                events["errors"] += 1


def run(seed, seconds):
    end, is_over = time.monotonic() + seconds, threading.Event()
    with ThreadPoolExecutor(len(WORKS), "soak") as pool:
        works = [pool.submit(work, seed + number, job, is_over) for number, job in enumerate(WORKS)]
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("soak")]
        while not all(work.done() for work in works):
            if time.monotonic() > end or any(work.done() for work in works):
                is_over.set()
            signal.pthread_kill(random.choice(threads).ident, signal.SIGUSR1)
            os.kill(os.getpid(), signal.SIGUSR1)
            events["signals"] += 2
            time.sleep(0.003)
    for each in works:
        each.result()


def fill_pools():
    """Staging grows to its limit only when enough long calls meet, and is then kept, with a CUDA stream a slot.

    So is the GPU memory through which a background job's short pieces pass.
    """

    def read_all(_):
        with own_stream(), gs.open(sound / "data.bin", route="buffered") as file:
            to = framework.poisoned(len(truth))
            for _ in range(10):
                file.read_into(to)
            for _ in range(10):
                file.read_into_async(to).wait()
            starts = np.arange(0, len(truth) - 4096, 4096)
            for _ in range(3):
                file.read_ranges(to, starts, starts, np.full_like(starts, 4000), background=True).wait()

    with ThreadPoolExecutor(len(WORKS)) as pool:
        list(pool.map(read_all, WORKS))


def resources():
    gc.collect()
    gs.open(sound / "data.bin").close()
    gs.checkpoint.release_snapshots()
    counts = {"descriptors": len(os.listdir("/proc/self/fd")), "threads": len(os.listdir("/proc/self/task"))}
    if framework.on_gpu:
        framework.module.cuda.empty_cache()
        free, total = framework.module.cuda.mem_get_info()
        counts["GPU bytes"] = total - free
    return {**counts, "pinned bytes": gs.pinned_bytes()}


faulthandler.dump_traceback_later(seconds + 90, exit=True)
signal.signal(signal.SIGUSR1, lambda *_: None)
for place in (sound, backing, stormy):
    place.mkdir()
for name in ("data.bin", "data.direct"):
    truth.tofile(sound / name)
    truth.tofile(backing / name)
command = [sys.executable, Path(__file__).with_name("stormy_disk.py"), backing, stormy]
serve = [sys.executable, Path(__file__).with_name("stormy_server.py"), backing / "data.bin"]
with (
    (folder / "faults").open("w+") as faults,
    subprocess.Popen(command, stdin=subprocess.PIPE, stdout=faults) as disk,
    subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server,
):
    url = server.stdout.readline().strip()
    while not (folder / "faults").stat().st_size:
        assert disk.poll() is None, "the stormy disk did not start"
        time.sleep(0.01)
    fill_pools()
    # Kernels are loaded once, and are kept.
    run(100, min(seconds / 4, 10))
    before = resources()
    run(0, seconds)
    # Idle threads take a moment to end, and idle connections up to half a minute.
    patience = time.monotonic() + 35
    while any((after := resources())[name] > before[name] for name in before) and time.monotonic() < patience:
        time.sleep(0.1)
events["retries"] = gs.stats()["remote_retries"]
events.update((folder / "faults").read_text().split())
print(json.dumps({"events": events, "before": before, "after": after}))
