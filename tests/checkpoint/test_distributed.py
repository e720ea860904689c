import subprocess
import sys
from pathlib import Path

import pytest

import gpusluice as gs

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
plugin = pytest.importorskip("gpusluice.torch")

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def test_two_ranks_save_under_one_sharding_and_load_under_another(tmp_path):
    program = Path(__file__).with_name("ranks.py")
    ranks = [subprocess.Popen([sys.executable, program, tmp_path, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(100) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert len(list((tmp_path / "saved").iterdir())) == 3

    def moved(work, rank):
        return gs.Receipt.from_json((tmp_path / "receipts" / f"{work}-rank-{rank}.json").read_text()).bytes

    for rank, (rows, columns) in enumerate([(151, 102), (150, 101)]):
        assert 0 <= moved("save", rank) - rows * 203 * 4 < 4000
        assert 0 <= moved("load", rank) - columns * 301 * 4 < 4000

    alone = {"weight": torch.zeros(301, 203)}
    dcp.load(alone, storage_reader=plugin.StorageReader(tmp_path / "saved"))
    assert torch.equal(alone["weight"].flatten(), torch.arange(301 * 203.0))


@pytest.mark.parametrize("framework", ["torch-cpu", "torch-cuda"], indirect=True)
def test_a_model_and_its_optimizer_come_back(tmp_path, framework):
    device = "cuda" if framework.on_gpu else "cpu"

    def trained(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 5)).to(device)
        model[2].weight = model[0].weight
        optimizer = torch.optim.Adam(model.parameters(), lr=1 / (1 + seed))
        model(torch.randn(4, 5, device=device)).square().sum().backward()
        optimizer.step()
        extra = {"complex": torch.randn(3, dtype=torch.complex128), "empty": torch.zeros(0, 3)}
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **extra}

    saved, loaded = trained(0), trained(1)
    dcp.save(saved, storage_writer=plugin.StorageWriter(tmp_path))
    dcp.load(loaded, storage_reader=(reader := plugin.StorageReader(tmp_path)))
    assert loaded["optimizer"].pop("param_groups") == saved["optimizer"].pop("param_groups")
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert reader.receipt().device["kind"] == device


def test_a_save_that_fails_or_may_not_overwrite_leaves_the_old_checkpoint(tmp_path):
    dcp.save({"a": torch.ones(3)}, storage_writer=plugin.StorageWriter(tmp_path))
    for options in ({"overwrite": False}, {"route": "mapped"}):
        with pytest.raises(dcp.CheckpointException):
            dcp.save({"a": torch.zeros(3)}, storage_writer=plugin.StorageWriter(tmp_path, **options))
    dcp.load(state := {"a": torch.zeros(3, dtype=torch.float64)}, storage_reader=plugin.StorageReader(tmp_path))
    assert state["a"].tolist() == [1, 1, 1]


def test_a_checkpoint_of_torchs_own_writer_loads_but_claims_no_route(tmp_path):
    dcp.save({"a": torch.ones(3)}, checkpoint_id=tmp_path)
    dcp.load(state := {"a": torch.zeros(3)}, storage_reader=(reader := plugin.StorageReader(tmp_path)))
    assert state["a"].tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="no receipt"):
        reader.receipt()
    with pytest.raises(dcp.CheckpointException, match="no route or policy"):
        dcp.load(state, storage_reader=plugin.StorageReader(tmp_path, route="odirect"))
