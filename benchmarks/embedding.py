"""E1: a training step on an Embedding of 8 GiB, beside torch's sparse Embedding."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks import pagecache
from benchmarks.gather import zipf_batches
from benchmarks.measure import Sample, in_turn
from benchmarks.report import US, Result, Row, Unavailable
from benchmarks.rig import Rig

# After the warming steps the cache is full, so that each timed step writes rows back.
WIDTH, RATE, WARMING_STEPS = 128, 0.1, 40
ON_HOST, ON_DEVICE = "torch, in host memory", "torch, in device memory"


def training_step(rig: Rig) -> Result:
    try:
        import torch
    except ImportError as error:
        raise Unavailable("it needs torch") from error
    from gpusluice.torch import Embedding

    rows, count = rig.scaled(8 << 30) // (4 * WIDTH), int(262_144 * rig.scale)
    weights = torch.rand((rows, WIDTH), device=rig.device)
    targets = torch.rand((count, WIDTH), device=rig.device)
    batches = [torch.as_tensor(ids) for ids in islice(zipf_batches(rig, rows, count), WARMING_STEPS + rig.rounds)]

    def step(embedding: Any, home: str, update: Callable[[], None], ids: Any) -> None:
        found = embedding(ids.to(home)).to(rig.device)
        (found - targets).square().mean().backward()
        update()
        embedding.zero_grad()

    with TemporaryDirectory(dir=rig.folder) as folder:
        np.save(path := Path(folder, "weights.npy"), weights.cpu().numpy())
        pagecache.warm(path)
        # The loss is a mean, and with this rate the commonest row moves by a visible part of the way.
        rate, steps, theirs = RATE * WIDTH, {}, {}
        for name, home in {ON_HOST: "cpu", **({ON_DEVICE: "cuda"} if rig.on_gpu else {})}.items():
            theirs[name] = peer = torch.nn.Embedding.from_pretrained(weights.to(home), freeze=False, sparse=True)
            steps[name] = partial(step, peer, home, torch.optim.SGD(peer.parameters(), lr=rate).step)
        with Embedding(path, freeze=False, lr=rate, device=rig.device, cache=rig.scaled(1 << 30)) as ours:
            steps[US] = partial(step, ours, rig.device, ours.step)

            def turn(work: Callable[[Any], None], first: int, number: int) -> Sample:
                return rig.time(lambda: work(batches[first + number]))

            in_turn(WARMING_STEPS, {name: partial(turn, work, 0) for name, work in steps.items()})
            contenders = {name: partial(turn, work, WARMING_STEPS) for name, work in steps.items()}
            result = Result(in_turn(rig.rounds, contenders), count, "M/s")
            if US in result.series:
                result.series[US].samples[-1].receipt = ours.table.receipt()
            touched = batches[-1].cpu()
            torch.testing.assert_close(ours.table[touched], theirs[ON_HOST].weight[touched], rtol=0, atol=1e-3)
            result.notes["the flush of all steps, s"] = rig.time(ours.flush).seconds
    result.speed(ON_HOST, floor=3)
    result.speed(ON_DEVICE, aim=0.5)
    return result


ROWS = [Row("E1", "a step of SGD on 262,144 Zipf ids, warm", training_step)]
