"""`policy=` on whatever opens storage."""

import pickle
import warnings

import numpy as np
import pytest

import gpusluice as gs
from c_programs import host_kernel

DIRECT = {"exclude": {"routes_other_than": ["nvfs", "p2pdma"]}}
WARM = {"page_cache_share_above": 0.5}


@pytest.fixture
def rows(tmp_path):
    np.save(tmp_path / "table.npy", np.arange(64 * 128, dtype=np.float32).reshape(64, 128))
    return tmp_path / "table.npy"


def test_a_file_a_text_and_a_dictionary_give_the_same_policy(tmp_path):
    text = '[exclude]\nroutes_other_than = ["NVFS", "p2pdma"]\n[flag]\nfallback = true\np99_latency_above = "200us"\n'
    (tmp_path / "policy.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    policy = gs.Policy({**DIRECT, "flag": {"fallback": True, "p99_latency_above": "0.2 ms"}})
    assert gs.Policy(tmp_path / "policy.toml") == gs.Policy(str(tmp_path / "policy.toml")) == policy
    assert gs.Policy.from_toml(text) == gs.Policy(policy) == pickle.loads(pickle.dumps(policy)) == policy
    assert policy != gs.Policy(DIRECT)


@pytest.mark.parametrize(
    ("policy", "error", "words"),
    [
        ("absent.toml", FileNotFoundError, "absent.toml"),
        ({}, ValueError, "is empty"),
        ({"schema": 2}, ValueError, "upgrade gpusluice"),
        ({"exclude": {"routes_other_than": ["nvf"]}}, ValueError, 'did you mean "nvfs"'),
        ({"flag": {"fallbak": True}}, ValueError, 'did you mean "fallback"'),
        ({"flag": {'x" = 1\n[exclude]\n"fallback': True}}, ValueError, "unknown key"),
        (7, TypeError, "a path, a dictionary or"),
    ],
)
def test_a_wrong_policy_is_refused_before_the_file_is_touched(tmp_path, policy, error, words):
    (tmp_path / "kept").write_bytes(b"kept")
    with pytest.raises(error, match=words):
        gs.open(tmp_path / "kept", "w", policy=policy)
    assert (tmp_path / "kept").read_bytes() == b"kept"


def test_a_call_that_cannot_pass_moves_nothing(rows):
    buffer = bytearray(100)
    with gs.open(rows, policy=DIRECT) as file, pytest.raises(gs.Excluded, match="before any data moved") as raised:
        file.read_into(buffer)
    assert buffer == bytes(100)
    receipt = pickle.loads(pickle.dumps(raised.value)).receipt
    assert (receipt.bytes, receipt.verdict["outcome"]) == (0, "exclude")


def test_an_excluded_call_carries_its_receipt_and_a_flagged_one_warns(rows):
    with gs.open(rows, policy={"exclude": WARM}) as file:
        with pytest.raises(gs.Excluded, match="page cache's share is 100%") as raised:
            file.read_into(bytearray(100))
        with pytest.raises(gs.Excluded):
            file.read_into_async(bytearray(100)).wait()
    assert raised.value.receipt.routes == {"buffered": 100}
    assert gs.Policy({"flag": WARM}).judge(raised.value.receipt).verdict["outcome"] == "flag"

    with gs.open(rows, policy={"flag": WARM}) as file, pytest.warns(gs.Flagged, match="page_cache_share_above") as seen:
        assert file.read_into(bytearray(100)).verdict["outcome"] == "flag"
    assert seen[0].filename == __file__


def test_a_table_keeps_its_policy_when_it_is_pickled(rows):
    with pytest.raises(gs.Excluded, match="before any data moved"):
        gs.Table(rows, policy=DIRECT).check()
    with gs.Table(rows, policy={"exclude": WARM}) as table, pickle.loads(pickle.dumps(table)) as copy:
        with pytest.raises(gs.Excluded) as raised:
            copy[[3, 1]]
        assert raised.value.receipt.bytes == 1024
        assert copy.receipt().verdict["outcome"] == "exclude"


@pytest.mark.parametrize("route", ["mapped", "buffered"])
def test_prefetching_does_not_hide_that_a_run_was_warm(rows, route):
    with gs.Table(rows, route=route) as table:
        table.prefetch(range(64))
        table.check()
        receipt = table.receipt()
    assert receipt.page_cache_share == 1


def test_hits_in_a_tables_cache_are_not_flagged(rows):
    with gs.Table(rows, route="buffered", policy={"flag": {"routes_other_than": "nvfs", **WARM}}) as table:
        with pytest.warns(gs.Flagged):
            table[[3, 1]]
        with warnings.catch_warnings(action="error"):
            assert np.array_equal(table[[3, 1]], np.load(rows)[[3, 1]])


@pytest.mark.parametrize("kind", ["volume", "table", "pager"])
def test_what_kernels_did_is_flagged_once_at_close(rows, tmp_path, kind):
    policy = {"flag": {"routes_other_than": "nvfs"}}
    with warnings.catch_warnings(action="ignore"), gs.KvStore(tmp_path / "kv", block_bytes=512, policy=policy) as store:
        if kind == "volume":
            opened = gs.Volume(rows, device="cpu", policy=policy)
            opened._volume.probe("random", 9, 256, 0)
        elif kind == "table":
            opened = gs.Table(rows, device="cpu", policy=policy)
            opened.gather_async(np.array([3]), np.zeros((1, 128), "f4"))
        else:
            store.put([b"key"], np.zeros((1, 512), "u1"))
            opened = store.pager("cpu")
            out = np.zeros(512, "u1")
            assert host_kernel(tmp_path)(opened.handle, 512 * opened.pin([b"key"])[0], out.ctypes.data, 512)
        with pytest.warns(gs.Flagged, match="routes_other_than"):
            opened.close()
        with warnings.catch_warnings(action="error"):
            opened.close()
