"""One of two ranks over gloo: saves under one sharding, and loads under others."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from gpusluice.torch import StorageReader, StorageWriter

folder, rank = sys.argv[1], int(sys.argv[2])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
weight = torch.arange(301 * 203, dtype=torch.float32).reshape(301, 203)


def state(values, placement, step):
    return {"weight": distribute_tensor(values, mesh, [placement]), "bias": values[0].bfloat16(), "step": step}


writer = StorageWriter(f"{folder}/saved", receipts=f"{folder}/receipts")
dcp.save(state(-weight, Shard(1), 6), storage_writer=writer)
dcp.async_save(state(weight, Shard(0), 7), storage_writer=writer).result()

for placement in (Replicate(), Shard(0), Shard(1)):
    loaded = state(torch.zeros_like(weight), placement, 0)
    dcp.load(loaded, storage_reader=StorageReader(f"{folder}/saved", receipts=f"{folder}/receipts"))
    assert torch.equal(loaded["weight"].full_tensor(), weight), placement
    assert torch.equal(loaded["bias"], weight[0].bfloat16())
    assert loaded["step"] == 7
dist.destroy_process_group()
