"""The process's totals, its log, and the ranges that a profiler sees."""

import json
import os
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import gpusluice as gs
from c_programs import succeeds

ROWS = np.random.default_rng(0).integers(0, 256, (64, 512), np.uint8)


@pytest.fixture
def path(tmp_path):
    np.save(path := tmp_path / "rows.npy", ROWS)
    return path


def figures(operation):
    work = gs.stats()["operations"].get(operation, {})
    plain = {key: work.get(key, 0) for key in ("bytes", "calls", "failed_calls")}
    return Counter(plain | work.get("routes", {}) | work.get("failures", {}))


def in_new_process(path, code, **variables):
    source = f"import logging, os, sys, numpy as np, gpusluice as gs\npath = sys.argv[1]\n{textwrap.dedent(code)}"
    return succeeds(
        "env", *(f"{name}={value}" for name, value in variables.items()), sys.executable, "-c", source, path
    )


def read_file(path, how):
    with gs.open(path) as file:
        return how(file, np.empty(1000, np.uint8))


def load(path):
    gs.checkpoint.save_file({"rows": ROWS}, path.parent / "model", max_shard_size=1000)
    with gs.checkpoint.open(path.parent / "model") as stored:
        return stored.load_into({"rows": np.empty_like(ROWS)})


def get(path, how):
    with gs.KvStore(path.parent / "store", block_bytes=512) as store:
        store.put([b"a", b"b"], ROWS[:2])
    with gs.KvStore(path.parent / "store") as store:
        how(store, [b"a", b"b"], np.empty_like(ROWS[:2]))
        return store.receipt()


READS = {
    "blocking": lambda path: read_file(path, lambda file, to: file.read_into(to)),
    "background": lambda path: read_file(path, lambda file, to: file.read_into(to, background=True).wait()),
    "stream-ordered": lambda path: read_file(path, lambda file, to: file.read_into_async(to).wait()),
    "many": lambda path: read_file(path, lambda file, to: gs.read_many([(path, to[:300]), (file, to[300:])])),
    "checkpoint": load,
    "blocks": lambda path: get(path, lambda store, *what: store.get(*what)),
    "blocks, background": lambda path: get(path, lambda store, *what: store.get(*what, background=True).wait()),
    "blocks, stream-ordered": lambda path: get(path, lambda store, *what: store.get_async(*what).wait()),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_counts_once_and_as_its_receipt_says(path, read):
    before, started = figures("read"), time.time()
    receipt = read(path)
    assert receipt.bytes > 0
    assert figures("read") - before == {"bytes": receipt.bytes, "calls": 1, **receipt.routes}
    assert started - 1e-3 <= receipt.started_at <= time.time()


def test_a_save_in_shards_is_one_call(tmp_path):
    before = figures("write")
    receipt = gs.checkpoint.save_file({"a": ROWS, "b": ROWS + 1}, tmp_path, max_shard_size=1000)
    assert figures("write") - before == {"bytes": receipt.bytes, "calls": 1, **receipt.routes}


@pytest.mark.parametrize("route", ["mapped", "buffered"])
def test_an_open_table_is_counted_and_closing_adds_nothing(path, route, device):
    before = figures("gather")
    with gs.Table(path, device=device, route=route) as table:
        for ids in ([1, 2, 3], [2, 9]):
            assert np.array_equal(table[ids], ROWS[ids])
            while_open = figures("gather") - before
        assert while_open == {"bytes": 5 * 512, "calls": 2, **table.receipt().routes}
    assert figures("gather") - before == while_open


def test_a_table_that_nobody_asked_about_is_counted_when_it_closes(path):
    before = figures("mixed")
    with gs.Table(path, device="cpu", mode="r+") as table:
        table[[5]] = ROWS[:1]
    assert (figures("mixed") - before)["bytes"] == 512


def test_failed_calls_count_by_their_cause(path):
    before = figures("read"), figures("gather"), figures("write")
    with pytest.raises(EOFError):
        read_file(path, lambda file, to: file.read_into(to, 1 << 20))
    with pytest.raises(FileNotFoundError):
        gs.read_many([(path.with_name("absent"), bytearray(1))], background=True).wait()
    with gs.Table(path, device="cpu") as table, pytest.raises(IndexError):
        table[[64]]
    with pytest.raises(NotADirectoryError):
        gs.checkpoint.save_file({"rows": ROWS}, path / "model.safetensors")
    assert figures("read") - before[0] == {"calls": 2, "failed_calls": 2, "past-end": 1, "io": 1}
    assert figures("gather") - before[1] == {"calls": 1, "failed_calls": 1, "bad-argument": 1}
    assert figures("write") - before[2] == {"calls": 1, "failed_calls": 1, "io": 1}


def test_a_forked_child_starts_from_zero_and_has_its_own_rank(path):
    code = """
        print(gs.open(path).read_into(bytearray(100)).rank, flush=True)
        if not os.fork():
            os.environ["RANK"] = "5"
            print(gs.open(path).read_into(bytearray(7)).rank, gs.stats()["bytes"], flush=True)
            os._exit(0)
        os.wait()
        print(gs.stats()["bytes"])
    """
    assert in_new_process(path, code, SLURM_PROCID=3).stdout.split() == ["3", "5", "7", "100"]


TROUBLE = """
    for _ in range(3):
        with gs.Table(path, device="cpu", pinned=0) as table, gs.open(path) as file:
            table[[1]]
            try:
                file.read_into(bytearray(1), 1 << 20)
            except EOFError:
                pass
    print(__import__("json").dumps(gs.stats()["fallbacks"]))
"""


def test_each_cause_is_logged_once_and_counted_each_time(path):
    ended = in_new_process(path, "\n    logging.basicConfig()" + TROUBLE)
    fallback, failure = ended.stderr.splitlines()
    assert fallback.startswith("WARNING:gpusluice:fell back from mapped to buffered (pinned-budget): ")
    assert failure.startswith(f"ERROR:gpusluice:read failed (past-end): {path}: bytes 1048576..1048577 lie past")
    assert json.loads(ended.stdout) == [{"from": "mapped", "to": "buffered", "reason": "pinned-budget", "count": 3}]


def test_a_program_that_sets_up_no_log_prints_nothing(path):
    assert in_new_process(path, TROUBLE).stderr == ""


def test_prometheus_scrapes_the_totals(path):
    pytest.importorskip("prometheus_client", reason="needs prometheus-client")
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.parser import text_string_to_metric_families

    from gpusluice.prometheus import Collector

    (registry := CollectorRegistry()).register(Collector())
    (route,) = READS["blocking"](path).routes
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = {(it.name, *sorted(it.labels.items())): it.value for family in families for it in family.samples}
    assert samples["gpusluice_bytes_total", ("operation", "read"), ("route", route)] == figures("read")[route] >= 1000
    assert samples["gpusluice_calls_total", ("operation", "read")] == figures("read")["calls"]


def test_a_profiler_sees_a_range_for_each_call(path):
    tool = path.with_name("tool.so")
    succeeds(os.environ.get("CC", "cc"), "-shared", "-fPIC", Path(__file__).with_name("c") / "nvtx_tool.c", "-o", tool)
    code = """
        gs.open(path).read_into(bytearray(100))
        gs.Table(path, device="cpu")[[1]]
    """
    ranges = in_new_process(path, code, NVTX_INJECTION64_PATH=tool).stdout.splitlines()
    assert ranges == ["push gpusluice read", "pop", "push gpusluice gather", "pop"]


@pytest.mark.parametrize("load", [gs.load_npy, gs.checkpoint.load_file])
def test_a_load_that_fails_at_its_header_is_a_failed_read(tmp_path, load):
    (path := tmp_path / "cut.safetensors").write_bytes(b"123")
    before = gs.stats()["failures"].get("bad-file", 0)
    with pytest.raises(ValueError, match="cut"):
        load(path, "cpu")
    assert gs.stats()["failures"]["bad-file"] == before + 1
