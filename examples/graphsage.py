"""Trains GraphSAGE twice through PyG's NeighborLoader: with the features in their file, and with them in memory.

NeighborLoader needs pyg-lib or torch-sparse.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

from gpusluice.pyg import FeatureStore

NODES, WIDTH, CLASSES = 10_000, 128, 4


def train(data: Any) -> list[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = GraphSAGE(WIDTH, 32, num_layers=2, out_channels=CLASSES).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    # The workers only sample. This process gathers the features, straight into GPU memory.
    loader = NeighborLoader(
        data, [10, 5], input_nodes=torch.arange(4096), batch_size=512, num_workers=2, filter_per_worker=False
    )
    losses = []
    for batch in loader:
        batch, seeds = batch.to(device), batch.batch_size
        loss = torch.nn.functional.cross_entropy(model(batch.x, batch.edge_index)[:seeds], batch.y[:seeds])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    x = torch.randn(NODES, WIDTH, generator=torch.manual_seed(1))
    y, edges = x[:, :CLASSES].argmax(1), torch.randint(NODES, (2, 8 * NODES))
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "x.npy"), x.numpy())
        with FeatureStore({"x": Path(folder, "x.npy"), "y": y}, cache="1MiB") as features:
            # A Data is also a GraphStore, which is all that is asked of it here.
            graph = Data()
            graph.put_edge_index(tuple(edges), layout="coo", size=(NODES, NODES))
            print("from the file:", train((features, graph)))
            print("in memory:", train(Data(x=x, y=y, edge_index=edges)))
            print(features.table("x").receipt())
