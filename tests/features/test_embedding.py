"""The Embedding beside torch's own."""

import copy
import pickle
import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gpusluice as gs
from frameworks import require_gpu

torch = pytest.importorskip("torch", reason="needs torch")
from gpusluice.torch import Embedding  # noqa: E402


def test_it_gives_what_torchs_own_does(file, rows, device):
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(rows), padding_idx=-1).to(device)
    ids = torch.randint(500, (6, 7), device=device, generator=torch.Generator(device).manual_seed(0))
    ids[0, 0] = 499
    with Embedding(file, padding_idx=-1, device=device).to(device) as ours:
        for name in ("num_embeddings", "embedding_dim", "padding_idx"):
            assert getattr(ours, name) == getattr(theirs, name)
        for given in (ids, ids.T, ids.int(), ids[0, 0], ids[:0]):
            assert torch.equal(ours(given), theirs(given))
        assert torch.equal(ours.half()(ids), theirs.half()(ids))
        assert ours(ids).dtype == torch.float16
        for bad in (500, -1):
            with pytest.raises(IndexError, match=str(bad)):
                ours(torch.tensor([0, bad], device=device))
    assert ours.table.closed


def test_a_model_that_holds_it_is_saved_and_copied_without_the_rows(file, rows):
    with gs.Table(file) as table:
        with Embedding(table) as embedding:
            model = torch.nn.Sequential(embedding, torch.nn.Linear(24, 2))
        assert list(model.state_dict()) == [name for name, _ in model.named_parameters()] == ["1.weight", "1.bias"]
        assert len(pickle.dumps(model)) < rows.nbytes / 4
        for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(twin(torch.tensor([3, 1])), model[1](torch.tensor(rows[[3, 1]])))


def test_bfloat16_rows_stay_bfloat16(rows, tmp_path):
    rows.astype(ml_dtypes.bfloat16).tofile(tmp_path / "raw")
    with Embedding(tmp_path / "raw", dtype=torch.bfloat16, shape=rows.shape) as embedding:
        assert torch.equal(embedding(torch.arange(500)), torch.tensor(rows).bfloat16())


def test_what_is_no_embedding_is_refused_by_name(file, tmp_path):
    for array, words in [(np.zeros(5), "two dimensions"), (np.zeros((5, 2), "S3"), "torch has no dtype")]:
        np.save(tmp_path / "bad.npy", array)
        with pytest.raises(ValueError, match=rf"bad\.npy: .*{words}"):
            Embedding(tmp_path / "bad.npy")
    with pytest.raises(ValueError, match="padding_idx is 500"):
        Embedding(file, padding_idx=500)
    with gs.Table(file) as table, pytest.raises(TypeError, match="cannot take cache"):
        Embedding(table, cache=0)


def test_it_can_be_captured_in_a_cuda_graph(file, rows):
    require_gpu()
    ids, graph = torch.zeros(9, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with Embedding(file) as embedding:
        with torch.cuda.graph(graph):
            out = embedding(ids)
        ids.copy_(torch.arange(9) * 50)
        graph.replay()
        assert np.array_equal(out.cpu().numpy(), rows[:450:50])


def test_the_example_learns(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/embedding.py"))
    first, _, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 2
