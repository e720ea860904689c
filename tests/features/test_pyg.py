"""The FeatureStore under PyG's own loaders, beside the same features in memory."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpusluice as gs

pyg = pytest.importorskip("torch_geometric", reason="needs torch and torch_geometric")
import torch  # noqa: E402

from gpusluice.pyg import FeatureStore  # noqa: E402

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


class TwoHops(pyg.sampler.BaseSampler):
    """Every neighbour within two hops. PyG's own samplers need a compiled library, which PyPI does not have."""

    def __init__(self, edges):
        self.edges = edges

    sample_from_edges = None

    def sample_from_nodes(self, index):
        nodes, edges, seeds, _ = pyg.utils.k_hop_subgraph(index.node, 2, self.edges, relabel_nodes=True, num_nodes=500)
        order = torch.cat([seeds, torch.arange(len(nodes))[~torch.isin(nodes, index.node)]])
        row, column = order.argsort()[edges]
        return pyg.sampler.SamplerOutput(nodes[order], row, column, None, metadata=(index.input_id, None))


def losses(data, edges, device, **options):
    torch.manual_seed(0)
    model = pyg.nn.GraphSAGE(24, 16, num_layers=2, out_channels=3).to(device)
    optimizer, found, places = torch.optim.SGD(model.parameters(), lr=0.5), [], set()
    for batch in pyg.loader.NodeLoader(data, TwoHops(edges), input_nodes=torch.arange(96), batch_size=32, **options):
        places.add(batch.x.device.type)
        batch = batch.to(device)
        loss = torch.nn.functional.cross_entropy(model(batch.x, batch.edge_index)[:32], batch.y[:32])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found, places


@pytest.mark.parametrize(("workers", "per_worker"), [(0, None), (2, False), (2, True)])
def test_graphsage_has_the_same_losses_as_with_features_in_memory(workers, per_worker, file, rows, device):
    x, edges = torch.tensor(rows), torch.randint(500, (2, 1500), generator=torch.manual_seed(1))
    y = x[:, :3].argmax(1)
    expected, _ = losses(pyg.data.Data(x=x, y=y, edge_index=edges), edges, device)
    with FeatureStore({"x": file, "y": y}, device=device, cache="8KiB") as store:
        found, places = losses(
            (store, pyg.data.Data()), edges, device, num_workers=workers, filter_per_worker=per_worker
        )
        assert (store.table("x").receipt().bytes == 0) == bool(per_worker)
    assert len(set(expected)) == 3
    # A GPU adds up a node's neighbours in no fixed order.
    assert found == (expected if device == "cpu" else pytest.approx(expected, rel=1e-5))
    assert places == {"cpu" if per_worker else device}


def test_the_example_has_the_same_losses_through_neighborloader(tmp_path):
    has_sampler = pyg.typing.WITH_PYG_LIB or pyg.typing.WITH_TORCH_SPARSE
    python = Path(sys.executable) if has_sampler else ROOT / ".cache/pyg/bin/python"
    if not has_sampler and not (ROOT / ".cache/pyg/installed").exists():
        pytest.skip("needs pyg-lib or torch-sparse, which scripts/test takes from conda-forge")
    (tmp_path / "gpusluice").symlink_to(Path(gs.__file__).parent)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    ended = subprocess.run([python, ROOT / "examples/graphsage.py"], env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    from_file, in_memory = (ast.literal_eval(line.partition(": ")[2]) for line in ended.stdout.splitlines()[:2])
    assert from_file == pytest.approx(in_memory, rel=1e-4 if torch.cuda.is_available() else 0, abs=0)
    assert from_file[-1] < from_file[0]


def test_every_kind_of_index_picks_what_it_would_from_a_tensor(file, rows, device):
    x = torch.tensor(rows)
    with FeatureStore({("paper", "x"): file, ("author", "x"): rows[:9]}, device=device) as store:
        for index in (None, 7, slice(5, 50, 7), slice(9, 3), torch.tensor([4, 4, 0]), np.array([499]), x[:, 0] > 1):
            expected = x if index is None else x[index]
            found = store.get_tensor(group_name="paper", attr_name="x", index=index)
            assert (found.device.type, found.cpu().tolist()) == (device, expected.tolist())
            assert store.get_tensor_size(group_name="paper", attr_name="x", index=index) == expected.shape
        assert torch.equal(store["author", "x", torch.tensor([8])], x[8:9])
        assert {attr.group_name for attr in store.get_all_tensor_attrs()} == {"paper", "author"}
        for index in (torch.tensor([500]), torch.ones(3, dtype=torch.bool)):
            with pytest.raises(IndexError):
                store["paper", "x", index]
        with pytest.raises(KeyError, match="venue"):
            store["venue", "x", None]


def test_a_store_closes_only_its_own_tables_and_a_refused_update_keeps_the_old(file, rows, tmp_path):
    with gs.Table(file) as lent:
        with FeatureStore({"x": file, "z": lent}) as store:
            own = store.table("x")
            with pytest.raises(FileNotFoundError):
                store.update_tensor(tmp_path / "absent.npy", group_name=None, attr_name="x", index=None)
            with pytest.raises(ValueError, match="replaced whole"):
                store.update_tensor(rows[:1], group_name=None, attr_name="x", index=torch.tensor([0]))
            assert np.array_equal(store[None, "x", 3].cpu(), rows[3])
        assert (own.closed, lent.closed) == (True, False)
