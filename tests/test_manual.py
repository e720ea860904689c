"""The manual's examples, run as they are printed, with `cuda` changed to the device under test."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import gpusluice as gs
from cufile_programs import GPUSLUICE
from frameworks import require_gpu
from search import synthetic

ROOT = Path(__file__).parent.parent
torch = pytest.importorskip("torch", reason="needs torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.distributed is disabled")


def example(page, language, number=0):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)[number]


def run(page, number, device, *before, **names):
    """Gives the names that the example leaves."""
    code = re.sub(r'"cuda(:0)?"', repr(device), example(page, "python", number))
    code = code.replace(".cuda()", f".to({device!r})").replace("4 << 30", "4 << 20")
    names = {"gs": gs, "np": np, "torch": torch, **names}
    exec("\n".join([*before, code]), names)
    return names


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    for name in ("weights.bin", "model.bin", "next.bin", "features.bin"):
        data[: 4 << 20].tofile(name)
    for name in ("embeddings.npy", "weights.npy", "features.npy", "table.npy"):
        np.save(name, np.arange(2000, dtype="f4").repeat(128).reshape(-1, 128))
    np.save("batch.npy", [5, 1])
    Path("index").mkdir()
    synthetic.Index(synthetic.vectors(300, 16), chunks=4).write(Path("index/ann"))
    Path("queries.fbin").write_bytes(synthetic.matrix(synthetic.vectors(20, 16, seed=1)))
    Path("direct.toml").write_text(example("docs/policies.md", "toml"))


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_first_example(page, device, data):
    left = run(page, 0, device)
    assert left["weights"].cpu().numpy().tobytes() == data[: 4 << 20].tobytes()
    assert left["rows"].shape[1] == 128


def test_a_stream(data):
    require_gpu()
    assert run("docs/python.md", 1, "cuda")["batch"].cpu().numpy().tobytes() == data[: 4 << 20].tobytes()


def test_checkpoints(device):
    saved, model = (torch.nn.ModuleDict({"lm_head": torch.nn.Linear(4, 8)}).to(device) for _ in range(2))
    gs.checkpoint.save_file(saved, "model/")
    assert run("docs/checkpoints.md", 0, device, model=model)["part"].cpu().equal(saved.lm_head.weight[2:4].cpu())
    assert gs.checkpoint.load_file("out/", device)["lm_head.bias"].equal(saved.lm_head.bias)
    run("docs/checkpoints.md", 1, device, state=model.state_dict())
    assert list(Path("receipts").iterdir())


def test_a_kv_store(device):
    cache = torch.arange(2 * 2 * 16 * 64.0, device=device).reshape(2, 2, 16, 64)
    left = run("docs/kv-store.md", 0, device, kv_cache=cache, keys=[b"a", b"b", b"c"], free_slots=[10, 11, 12])
    assert left["count"] == 3
    assert cache[:, :, 10:13].equal(cache[:, :, [7, 2, 9]])


def test_an_embedding(device):
    assert run("docs/features.md", 1, device)["model"][0](torch.tensor([7], device=device)).eq(7).all()


def test_a_search():
    assert run("docs/search.md", 0, "cpu", queries=synthetic.vectors(20, 16, seed=1))["ids"].shape == (20, 10)


def test_a_policy(capsys):
    run("docs/policies.md", 0, "cpu", weights=bytearray(4 << 20))
    assert "routes_other_than" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "number", "statuses", "made"),
    [
        ("command-line", 0, [0, 0, 0], "part"),
        ("command-line", 1, [0, 0], "rows.npy"),
        ("command-line", 2, [0], "packed.npy"),
        ("policies", 0, [4, 4, 0], "runs.html"),
        ("search", 0, [0], "distances.npy"),
    ],
)
def test_commands(page, number, statuses, made):
    text = example(f"docs/{page}.md", "sh", number).replace("gpusluice ", '"$0" ')
    text = text.replace("--offset 1GiB", "--offset 1MiB").replace(" | jq .legs", "").replace("runs/*", "run")
    assert [subprocess.run(["sh", "-c", line, GPUSLUICE]).returncode for line in text.splitlines()] == statuses
    assert Path(made).stat().st_size > 0
