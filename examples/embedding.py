"""Trains a classifier on top of an embedding table that stays in its file."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from gpusluice.torch import Embedding

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

with tempfile.TemporaryDirectory() as folder:
    weights = np.random.default_rng(0).standard_normal((100_000, 64), np.float32)
    labels = torch.from_numpy(weights[:, :4].argmax(1)).to(device)
    np.save(Path(folder, "weights.npy"), weights)

    with Embedding(Path(folder, "weights.npy"), cache="8MiB") as embedding:
        model = torch.nn.Sequential(embedding, torch.nn.Linear(embedding.embedding_dim, 4)).to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        for step in range(21):
            ids = torch.randint(embedding.num_embeddings, (1024,), device=device)
            loss = torch.nn.functional.cross_entropy(model(ids), labels[ids])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 10 == 0:
                print(f"step {step}: loss {loss.item():.3f}")
        print(embedding.table.receipt())
