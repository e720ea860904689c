"""An index and the command under a policy."""

import json

import numpy as np
import pytest

import gpusluice as gs


def test_an_index_is_stopped_excluded_or_flagged(prefix, queries, device):
    with pytest.raises(gs.Excluded, match="before any data moved"):
        gs.VectorIndex(prefix, device=device, policy={"exclude": {"routes_other_than": ["nvfs"]}})
    warm = {"page_cache_share_above": 0.5}
    with gs.VectorIndex(prefix, device=device, route="mapped", policy={"exclude": warm}) as index:
        with pytest.raises(gs.Excluded) as raised:
            index.search(queries)
        assert raised.value.receipt.search["queries"] == 20
    with gs.VectorIndex(prefix, device=device, route="mapped", policy={"flag": warm}) as index:
        with pytest.warns(gs.Flagged, match="page_cache_share_above"):
            assert index.search(queries)[0].shape == (20, 10)
        assert index.receipt().verdict["outcome"] == "flag"


@pytest.mark.parametrize(
    ("policy", "status", "has_read"),
    [
        ("[exclude]\nroutes_other_than = ['nvfs']", 4, False),
        ("[exclude]\npage_cache_share_above = 0.5", 4, True),
        ("[flag]\npage_cache_share_above = 0.5", 0, True),
    ],
)
def test_an_excluded_command_leaves_only_its_receipt(policy, status, has_read, prefix, queries, command, tmp_path):
    np.save(tmp_path / "q.npy", queries)
    (tmp_path / "p.toml").write_text(policy)
    outputs = "--out ids.npy --distances d.npy --receipt r.json"
    ended = command(f"ann --queries q.npy --k 3 --device cpu --route mapped --policy p.toml {outputs}")
    assert (ended.returncode, "by the policy" in ended.stderr) == (status, True), ended.stderr
    assert [(tmp_path / name).exists() for name in ("ids.npy", "d.npy")] == [status == 0] * 2
    assert (json.loads((tmp_path / "r.json").read_text())["bytes"] > 0) == has_read
