"""R1 and R2: a checkpoint and a table's rows from S3, which is MinIO behind a relay with a cloud's delay and rate."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import numpy as np

import gpusluice as gs
from benchmarks import checkpoint, loaders, minio, peers
from benchmarks.gather import ROW_BYTES
from benchmarks.measure import Contender, Sample, in_turn
from benchmarks.report import US, Result, Row, Unavailable
from benchmarks.rig import Rig

URL = f"s3://{minio.BUCKET}/model.safetensors"
# Requests in flight, and the bytes of each. A peer is measured with the one that suits it best.
TUNINGS = [(32, 16 << 20), (64, 8 << 20), (128, 4 << 20), (128, 16 << 20), (256, 4 << 20), (256, 16 << 20)]


@contextmanager
def bucket(rig: Rig) -> Iterator[str]:
    """Stores `rig.truth` as a checkpoint at `URL`, and points every client at the relay, whose endpoint it gives."""
    if not (program := minio.find()):
        raise Unavailable("it needs `minio` on the PATH")
    variables = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    variables |= {"AWS_ACCESS_KEY_ID": minio.KEY, "AWS_SECRET_ACCESS_KEY": minio.SECRET}
    variables |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "us-east-1", "AWS_DEFAULT_REGION": "us-east-1"}
    variables |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    with (
        tempfile.TemporaryDirectory(dir=rig.folder) as folder,
        minio.serving(program, Path(folder)) as server,
        mock.patch.dict(os.environ, variables | {"AWS_ENDPOINT_URL": server}, clear=True),
        subprocess.Popen(
            [rig.compile("relay", "-pthread"), str(urlsplit(server).port)], stdout=subprocess.PIPE
        ) as relay,
    ):
        try:
            assert relay.stdout
            gs.checkpoint.save_file(tensors_in(rig.truth), URL)
            os.environ["AWS_ENDPOINT_URL"] = endpoint = f"http://127.0.0.1:{int(relay.stdout.readline())}"
            yield endpoint
        finally:
            relay.kill()


def tensors_in(data: Any) -> dict[str, Any]:
    return {name: data[span] for name, span in checkpoint.spans(len(data)).items()}


def by_kvikio(rig: Rig, start: int, size: int, requests: int | None, request_bytes: int, url: str) -> dict[str, Any]:
    """It and obstore are spared the header, and read the tensors as one stretch."""
    data, kvikio = rig.arrays.empty(size), peers.kvikio()
    with peers.kvikio_threads(requests), kvikio.defaults.set("task_size", request_bytes):
        kvikio.RemoteFile.open_s3_url(url).read(data, file_offset=start)
    return tensors_in(data)


def by_obstore(rig: Rig, start: int, size: int, requests: int, request_bytes: int, url: str) -> dict[str, Any]:
    store = loaders.module("obstore.store").S3Store(minio.BUCKET, client_options={"allow_http": True})
    data, offsets = rig.arrays.empty(size), iter(range(0, size, request_bytes))

    def place(offset: int, part: Any) -> None:
        values = np.frombuffer(part, np.uint8)
        data[offset : offset + len(values)] = rig.arrays.put(values) if rig.on_gpu else values

    async def fetch() -> None:
        for offset in offsets:
            length = min(request_bytes, size - offset)
            part = await store.get_range_async(urlsplit(url).path[1:], start=start + offset, length=length)
            await asyncio.to_thread(place, offset, part)

    async def fetch_all() -> None:
        await asyncio.gather(*(fetch() for _ in range(requests)))

    asyncio.run(fetch_all())
    return tensors_in(data)


def by_runai(rig: Rig, requests: int, request_bytes: int, url: str) -> dict[str, Any]:
    settings = {"CONCURRENCY": max(1, requests // 8), "CHUNK_BYTESIZE": max(request_bytes, 5 << 20)}
    variables = {f"RUNAI_STREAMER_{name}": str(value) for name, value in settings.items()}
    with (
        mock.patch.dict(os.environ, variables | {"RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}),
        loaders.module("runai_model_streamer").SafetensorsStreamer() as streamer,
    ):
        streamer.stream_file(url, owned=False)
        return {name: it.to("cuda:0") if rig.on_gpu else it.numpy().copy() for name, it in streamer.get_tensors()}


def load(rig: Rig) -> Result:
    size, expected = len(rig.truth), tensors_in(rig.truth)

    def contender(loader: loaders.Loader | None) -> Callable[[int], Sample]:
        return checkpoint.load(rig, URL, loader, lambda _: None, expected)

    def tuned(loader: Callable[..., dict[str, Any]]) -> Contender:
        return min((contender(partial(loader, *tuning)) for tuning in TUNINGS), key=lambda turn: turn(0).seconds)

    def untuned_kvikio(_: int) -> Sample:
        """Its requests go one after another, so a part of the file shows its rate."""
        part = min(size, 64 << 20)
        return Sample(rig.time(lambda: by_kvikio(rig, start, part, None, 4 << 20, URL)).seconds * size / part)

    with bucket(rig), gs.open(URL) as file:
        start, contenders = file.size - size, dict[str, Contender]({US: contender(None)})
        if peers.kvikio():
            contenders |= {"tuned KvikIO": tuned(partial(by_kvikio, rig, start, size)), "KvikIO": untuned_kvikio}
        if loaders.module("obstore"):
            contenders["tuned obstore"] = tuned(partial(by_obstore, rig, start, size))
        if loaders.module("runai_model_streamer_s3"):
            contenders["tuned Run:ai"] = tuned(partial(by_runai, rig))
        result = Result(in_turn(rig.rounds, contenders), size)
    result.speed_over_best("tuned", floor=1.1, called="the best tuned peer")
    result.speed("KvikIO", floor=20)
    return result


def rows(rig: Rig) -> Result:
    truth, count = rig.truth.reshape(-1, ROW_BYTES), int(4096 * min(1, 8 * rig.scale))
    out = rig.arrays.empty(count * ROW_BYTES).reshape(count, ROW_BYTES)

    def ids_of(number: int) -> Any:
        return np.random.default_rng(number).choice(len(truth), count, replace=False)

    def gather(number: int) -> Sample:
        ids = rig.arrays.put(ids_of(number))
        with gs.Table(URL, device=rig.device, row_bytes=ROW_BYTES, offset=start) as table:
            sample = rig.checked(out, truth[ids], lambda: rig.time(lambda: table.gather(ids, out=out)))
            sample.receipt = table.receipt()
        return sample

    def one_at_a_time(number: int) -> Sample:
        """They take equally long, so a few show the rate."""
        ids, row = ids_of(number)[:32], bytearray(ROW_BYTES)
        sample = rig.time(lambda: [file.read_into(row, start + int(id) * ROW_BYTES) for id in ids])
        return Sample(sample.seconds * count / len(ids))

    with bucket(rig), gs.open(URL) as file:
        start = file.size - len(rig.truth)
        result = Result(in_turn(rig.rounds, {US: gather, "one at a time": one_at_a_time}), count, "k/s")
    result.speed("one at a time", floor=50)
    return result


ROWS = [Row("R1", "a checkpoint of 4 GiB from S3", load), Row("R2", "4,096 cold rows of a table in S3", rows)]
