"""The host's side of a Volume. The built-in probes stand in for a user's kernel, and check their own bytes."""

import errno
import pickle

import pytest

import gpusluice as gs


@pytest.mark.parametrize("route", ["mapped", "buffered"])
def test_a_receipt_accounts_for_a_kernels_reads_even_after_closing(path, data, route):
    with gs.Volume(path, device="cpu", route=route, cache="64KiB", line="1KiB") as volume:
        assert (volume.size, volume.line, volume.cache_bytes, volume.device) == (len(data), 1024, 65536, "cpu")
        volume._volume.probe("random", 500, 256, 0)
    assert volume.closed
    receipt = volume.receipt()
    assert receipt.bytes == 500 * 256
    assert set(receipt.routes) - {"gpu-cache"} == {route}
    with pytest.raises(ValueError, match="closed"):
        volume.check()


def test_a_policy_excludes_the_route_that_a_kernel_took(path):
    volume = gs.Volume(path, device="cpu", policy={"exclude": {"page_cache_share_above": 0.5}})
    volume._volume.probe("random", 10, 256, 0)
    with pytest.raises(gs.Excluded):
        volume.close()


def test_several_files_are_one_volume(tmp_path):
    for name, size in [("a", 5000), ("b", 4096)]:
        (tmp_path / name).write_bytes(bytes(size))
    with gs.Volume((tmp_path / name for name in "ab"), device="cpu", stripe="4KiB") as volume:
        assert volume.size == 9096
    with pytest.raises(ValueError, match="order of the files"):
        gs.Volume([tmp_path / "b", tmp_path / "a"], device="cpu", stripe="4KiB")


def test_a_change_from_outside_is_raised_until_the_volume_is_invalidated(tmp_path):
    (path := tmp_path / "data").write_bytes(bytes(1000))
    with gs.Volume(bytes(path), device="cpu") as volume:
        handle = volume.handle
        path.write_bytes(bytes(3000))
        with pytest.raises(OSError, match="has changed") as raised:
            volume.check()
        assert raised.value.errno == errno.ESTALE
        volume.invalidate()
        assert (volume.size, volume.handle) == (3000, handle)


def test_a_second_writer_is_refused_until_the_first_is_gone(tmp_path):
    (path := tmp_path / "data").write_bytes(bytes(1000))
    first = gs.Volume(path, device="cpu", mode="r+")
    with pytest.raises(OSError, match="other writer") as raised:
        gs.Volume(path, device="cpu", mode="r+")
    assert raised.value.errno == errno.EBUSY
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(first)
    del first
    gs.Volume(path, device="cpu", mode="r+").close()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"line": 100}, "line of 100"),
        ({"cache": "much"}, "cache"),
        ({"mode": "w"}, "never changes their length"),
        ({"deadline": -1}, "deadline"),
        ({"queue_depth": -1}, "queue_depth"),
        ({"route": "maped"}, "mapped"),
    ],
)
def test_a_bad_setting_is_named(path, options, expected):
    with pytest.raises(ValueError, match=expected):
        gs.Volume(path, device="cpu", **options)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        gs.Volume(tmp_path / "absent", device="cpu")
