"""Checkpoints and models in a bucket."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpusluice as gs
from remote.mock import Mock

torch = pytest.importorskip("torch")
reference = pytest.importorskip("safetensors.torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
plugin = pytest.importorskip("gpusluice.torch")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

INDEX = "model.safetensors.index.json"


def state(seed, device="cpu"):
    shapes, chance = {"long": (1200, 4096), "short": (3, 5), "mid": (700, 512), "none": (0,)}, torch.Generator()
    return {name: torch.rand(shape, generator=chance.manual_seed(seed)).to(device) for name, shape in shapes.items()}


def same(found, expected):
    return found.keys() == expected.keys() and all(torch.equal(found[name].cpu(), expected[name]) for name in found)


def test_a_file_is_saved_in_parts_that_safetensors_reads(s3, device):
    before = gs.stats()["remote_requests"]
    receipt = gs.checkpoint.save_file(state(1, device), f"{s3.url}/a.safetensors", {"step": "1"})
    assert gs.stats()["remote_requests"] == before + 5
    assert same(reference.load(s3.get("a.safetensors")), state(1))
    assert receipt.routes == {"remote": len(s3.get("a.safetensors"))}
    assert receipt.remote == {"requests": 5, "retries": 0}
    assert same(gs.checkpoint.load_file(s3.presigned("a.safetensors"), device), state(1))


def test_only_a_ranks_slices_are_fetched(mock, tmp_path):
    mock.files["/m/model.safetensors"] = reference.save(state(1))
    found = gs.checkpoint.load_file(f"{mock.url}/m", "cpu", names=["long"], slices={"long": np.s_[300:600]})
    assert torch.equal(found["long"], state(1)["long"][300:600])
    asked = [request.headers["Range"][6:].split("-") for request in mock.seen]
    assert sum(int(last) + 1 - int(first) for first, last in asked) <= found["long"].nbytes + (128 << 10)


def test_each_save_replaces_all_of_the_last(s3):
    sharded = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)] + [INDEX]
    for seed, (size, names) in enumerate(
        [("9MB", sharded), ("9MB", sharded), (None, ["model.safetensors"]), ("9MB", sharded)]
    ):
        gs.checkpoint.save_file(state(seed), s3.url, max_shard_size=size, background=True).wait()
        assert s3.names() == names
        assert same(gs.checkpoint.load_file(s3.url, "cpu"), state(seed))
    assert set(json.loads(s3.get(INDEX))["weight_map"].values()) == set(sharded[:2])


def test_saves_to_one_url_take_turns(s3):
    def save(seed):
        tensors = {name: torch.full((300_000,), seed) for name in "abcd"}
        gs.checkpoint.save_file(tensors, s3.url, max_shard_size="3MB")

    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(save, range(3)))
        assert len(torch.cat(list(gs.checkpoint.load_file(s3.url, "cpu").values())).unique()) == 1
        assert len(s3.names()) == 5


def test_keys_that_may_not_delete_save_shards_once_and_then_get_an_error(s3):
    with Mock() as relay:
        relay.always = lambda request: (
            request.answer(403)
            if request.command == "DELETE" or "delete" in request.path.partition("?")[2]
            else request.forward(s3.endpoint)
        )
        options = {"max_shard_size": "9MB", "storage_options": {"endpoint": relay.url}}
        gs.checkpoint.save_file(state(1), s3.url, **options)
        with pytest.raises(PermissionError, match="cannot remove it"):
            gs.checkpoint.save_file(state(2), s3.url, **options)
    assert same(gs.checkpoint.load_file(s3.url, "cpu"), state(1))


def test_a_killed_saves_lock_is_taken_over_and_a_save_that_lost_its_lock_changes_nothing(s3):
    s3.put(lock := ".model.gpusluice-lock-0123456789ab", b"")

    def age_the_lock(request):
        request.forward(s3.endpoint, lambda body: re.sub(rb"(6789ab</Key><LastModified>)\d{4}", rb"\g<1>2001", body))

    def remove_locks(request):
        if "00002-of" in request.file:
            for name in filter(lambda name: name.startswith(lock[:-12]), s3.names()):
                s3.client.delete_object(**s3.place(name))
        request.forward(s3.endpoint)

    with Mock() as relay:
        relay.always, options = age_the_lock, {"max_shard_size": "9MB", "storage_options": {"endpoint": relay.url}}
        gs.checkpoint.save_file(state(1), s3.url, **options)
        relay.always = remove_locks
        with pytest.raises(OSError, match="lost its lock"):
            gs.checkpoint.save_file(state(2), s3.url, **options)
    assert len(s3.names()) == 3
    assert same(gs.checkpoint.load_file(s3.url, "cpu"), state(1))


@pytest.mark.parametrize("kind", ["single", "sharded", "distributed"])
def test_a_save_that_fails_at_any_request_leaves_a_whole_checkpoint_and_no_upload(s3, kind):
    def save(seed, **options):
        if kind == "distributed":
            return dcp.save(state(seed), storage_writer=plugin.StorageWriter(s3.url, storage_options=options))
        size = "9MB" if kind == "sharded" else None
        gs.checkpoint.save_file(state(seed), s3.url, max_shard_size=size, storage_options=options)

    def load():
        if kind != "distributed":
            return gs.checkpoint.load_file(s3.url, "cpu")
        dcp.load(found := state(99), storage_reader=plugin.StorageReader(s3.url))
        return found

    save(stored := 0)
    with Mock() as relay:
        relay.always, failures = lambda request: request.forward(s3.endpoint), 0
        for seed in range(1, 99):
            relay.faults = [relay.always] * (seed - 1) + [lambda request: request.answer(400)]
            try:
                save(seed, endpoint=relay.url)
                stored = seed
                assert same(load(), state(stored))
            except (OSError, dcp.CheckpointException):
                failures += 1
                stored = stored if same(found := load(), state(stored)) else seed
                assert same(found, state(stored))
            if relay.faults:
                break
    assert failures >= 6
    begun = {request.file for request in relay.seen if "uploads" in request.path}
    assert begun
    for key in begun:
        assert not s3.client.list_multipart_uploads(Bucket="data", Prefix=key.removeprefix("/data/")).get("Uploads")


@pytest.mark.parametrize("body", [b"<Error><Code>ServiceUnavailable</Code></Error>", b" \n"])
@pytest.mark.parametrize("times", [1, 99])
def test_a_copy_that_fails_under_the_status_200_loses_no_shard(s3, body, times):
    gs.checkpoint.save_file(state(1), s3.url, max_shard_size="9MB")
    failures = iter(range(times))

    def fail_copies(request):
        is_copy = "00002-of" in request.headers.get("x-amz-copy-source", "")
        request.answer(200, body) if is_copy and next(failures, None) is not None else request.forward(s3.endpoint)

    with Mock() as relay:
        relay.always, options = fail_copies, {"endpoint": relay.url, "retries": 1}
        gs.checkpoint.save_file(
            {**state(2), "short": torch.ones(3, 5)}, s3.url, max_shard_size="9MB", storage_options=options
        )
    assert same(gs.checkpoint.load_file(s3.url, "cpu"), {**state(2), "short": torch.ones(3, 5)})


def test_a_distributed_checkpoint_goes_both_ways_between_torch_and_a_bucket(s3, tmp_path):
    for seed in (1, 2):
        dcp.async_save(state(seed) | {"step": seed}, storage_writer=plugin.StorageWriter(s3.url)).result()
    assert len(s3.names()) == 2
    for name in s3.names():
        (tmp_path / name).write_bytes(s3.get(name))
    dcp.load(found := state(9) | {"step": 0}, checkpoint_id=tmp_path)
    assert found.pop("step") == 2
    assert same(found, state(2))

    many = {f"t{number}": torch.rand(90_000) for number in range(40)}
    dcp.save(many, checkpoint_id=tmp_path / "torch")
    with Mock() as server:
        server.files = {f"/c/{path.name}": path.read_bytes() for path in (tmp_path / "torch").iterdir()}
        reader = plugin.StorageReader(f"{server.url}/c?token=1")
        dcp.load(found := {name: torch.zeros(90_000) for name in many}, storage_reader=reader)
    assert same(found, many)
    assert (reader.receipt().routes, reader.receipt().framework_bytes) == ({"remote": 40 * 360_000}, 0)
    assert len(server.seen) < 3 * len(many)


@pytest.mark.parametrize("shard", ["50GB", "20KB"])
def test_a_model_is_loaded_from_its_folder_in_a_bucket(s3, tmp_path, shard):
    transformers = pytest.importorskip("transformers")
    from gpusluice import huggingface

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes))
    model.generation_config.max_length = 77
    model.save_pretrained(tmp_path, max_shard_size=shard)
    found = huggingface.from_pretrained(transformers.AutoModelForCausalLM, url := s3.put_folder(tmp_path))
    assert same(found.state_dict(), model.state_dict())
    assert (found.name_or_path, found.config.name_or_path, found.generation_config.max_length) == (url, url, 77)
    assert huggingface.receipt(found).routes.keys() == {"remote"}
    wanted = {"lm_head.weight": torch.zeros(99, 32)}
    dcp.load(wanted, storage_reader=plugin.StorageReader(url))
    assert torch.equal(wanted["lm_head.weight"], model.lm_head.weight)
    with pytest.raises(ValueError, match="cannot be loaded from a URL"):
        huggingface.from_pretrained(transformers.AutoModelForCausalLM, url, use_safetensors=False)
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        huggingface.from_pretrained(transformers.AutoModelForCausalLM, f"{url}/absent")
