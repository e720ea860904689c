"""The host memory of saves in the background."""

import time

import pytest

import gpusluice as gs

torch = pytest.importorskip("torch", reason="needs torch")
import torch.distributed.checkpoint as dcp  # noqa: E402

from gpusluice.torch import StorageReader, StorageWriter  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
MIB = 1 << 20


def save_both_ways(folder, tensor):
    """Each gives a function that waits, and loads what was saved."""

    def through_dcp():
        saving, loaded = (
            dcp.async_save({"a": tensor}, storage_writer=StorageWriter(folder / "dcp")),
            torch.empty_like(tensor),
        )
        return lambda: (saving.result(), dcp.load({"a": loaded}, storage_reader=StorageReader(folder / "dcp")), loaded)[
            2
        ]

    def through_save_file():
        saving = gs.checkpoint.save_file({"a": tensor}, folder / "file", background=True)
        return lambda: (saving.wait(), gs.checkpoint.load_file(folder / "file", tensor.device)["a"])[1]

    return through_dcp, through_save_file


def test_one_snapshots_memory_serves_save_after_save_until_it_is_released(tmp_path, device):
    gs.checkpoint.release_snapshots()
    tensor = torch.zeros(30 * MIB, dtype=torch.uint8, device=device)
    for step, save in enumerate(save_both_ways(tmp_path, tensor) * 2):
        finish = save()
        tensor += 1
        assert finish().eq(step).all()
    assert 30 * MIB <= gs.checkpoint.release_snapshots() <= 32 * MIB
    assert gs.checkpoint.release_snapshots() == 0


def test_snapshots_that_overlap_are_bounded_and_a_save_without_room_still_succeeds(tmp_path, device):
    gs.checkpoint.release_snapshots()
    large = torch.empty(508 * MIB, dtype=torch.uint8)
    held = [gs._native.Snapshot.take([large]) for _ in range(3)]
    assert [bool(snapshot) for snapshot in held] == [True, True, False]
    tensor = torch.zeros(30 * MIB, dtype=torch.uint8, device=device)
    for step, save in enumerate(save_both_ways(tmp_path, tensor)):
        finish = save()
        tensor += 1
        assert finish().eq(step).all()
    assert gs.checkpoint.release_snapshots() == 0
    assert len(list((tmp_path / "dcp").iterdir())) == 2
    held.clear()
    assert gs.checkpoint.release_snapshots() == 1020 * MIB


@pytest.mark.parametrize("state", [{"optimizer": {"step": torch.ones(1)}}, {"groups": [1]}])
def test_save_file_names_the_call_for_a_nested_state(tmp_path, state):
    with pytest.raises(TypeError, match=r"nested .*torch.distributed.checkpoint.save.*StorageWriter"):
        gs.checkpoint.save_file(state, tmp_path)


def test_an_empty_tensor_stores_nothing_and_one_strided_element_is_filled(tmp_path, device):
    state = {"a": torch.ones(MIB, dtype=torch.uint8, device=device), "one": torch.ones(1), "empty": torch.empty(0)}
    dcp.async_save(state, storage_writer=StorageWriter(tmp_path)).result()
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < MIB + 20_000
    row = torch.zeros(1, 4, device=device)
    dcp.load({"one": row[:, 1]}, storage_reader=StorageReader(tmp_path))
    assert row.tolist() == [[0, 1, 0, 0]]


def test_an_older_save_never_replaces_a_newer_one(tmp_path):
    class Slow(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            time.sleep(0.3)
            return super().create_local_plan()

    older = dcp.async_save({"step": 1}, storage_writer=StorageWriter(tmp_path), planner=Slow())
    dcp.async_save({"step": 2}, storage_writer=StorageWriter(tmp_path)).result()
    older.result()
    dcp.load(loaded := {"step": 0}, storage_reader=StorageReader(tmp_path))
    assert loaded == {"step": 2}


@pytest.mark.parametrize(
    ("saved", "loaded", "shard"),
    [
        ("a.safetensors", "a.safetensors", None),
        ("new/", "new", None),
        ("new", "new", "16MiB"),
        ("new", "new/model.safetensors.index.json", "16MiB"),
    ],
)
def test_a_load_waits_for_the_save_before_it(tmp_path, monkeypatch, saved, loaded, shard):
    monkeypatch.chdir(tmp_path)
    for value in (1, 2):
        tensors = {name: torch.full((16 * MIB,), value, dtype=torch.uint8) for name in "ab"}
        gs.checkpoint.save_file(tensors, saved, max_shard_size=shard, background=True)
        assert gs.checkpoint.load_file(loaded, device="cpu")["b"][-1] == value
