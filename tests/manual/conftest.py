import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from cufile_programs import GPUSLUICE
from manual.pages import example
from search import synthetic


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, data):
    """The files that the examples name, in the working folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("weights.bin", "model.bin", "next.bin", "features.bin", "nodes.bin", "graph.bin"):
        data[: 4 << 20].tofile(name)
    for name in ("embeddings.npy", "weights.npy", "features.npy", "table.npy"):
        np.save(name, np.arange(2000, dtype="f4").repeat(128).reshape(-1, 128))
    np.save("batch.npy", [5, 1])
    Path("index").mkdir()
    synthetic.Index(synthetic.vectors(300, 16), chunks=4).write(Path("index/ann"))
    Path("queries.fbin").write_bytes(synthetic.matrix(synthetic.vectors(20, 16, seed=1)))
    Path("direct.toml").write_text(example("docs/policies.md", "toml"))


@pytest.fixture
def broker(tmp_path, monkeypatch):
    """Grants `features` and `scratch`, with files in place of the drives."""
    socket = str(tmp_path / "socket")
    text = f"socket = {json.dumps(socket)}\n"
    for name in ("features", "scratch"):
        (file := tmp_path / f"{name}.drive").write_bytes(bytes(4 << 20))
        text += f"[grants.{name}]\nuser = {os.geteuid()}\nfile = {json.dumps(str(file))}\naccess = 'write'\n"
    Path("grants.toml").write_text(text)
    monkeypatch.setenv("GPUSLUICE_BROKER", socket)
    with subprocess.Popen([GPUSLUICE, "broker", "--config", "grants.toml"], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.terminate()
