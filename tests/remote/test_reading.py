"""Everything that reads a path reads a URL."""

import io
import json
import pickle
import subprocess

import numpy as np
import pytest

import gpusluice as gs
from cufile_programs import GPUSLUICE
from frameworks import same
from search import synthetic

ROWS = np.random.default_rng(2).random((20_000, 33), np.float32)


def npy(array):
    np.save(stored := io.BytesIO(), array)
    return stored.getvalue()


def test_a_file_is_read_whole_by_ranges_and_in_the_background(s3, data, framework):
    whole, parts = framework.poisoned(len(data)), framework.poisoned(30)
    with gs.open(s3.put("a", data)) as file:
        receipt = file.read_into(whole)
        file.read_ranges(parts, [len(data) - 10, 5, 1 << 20], [0, 10, 20], [10] * 3, background=True).wait()
        with pytest.raises(EOFError):
            file.read_into(parts, len(data) - 29)
    assert same(whole, data)
    assert same(parts, np.concatenate([data[-10:], data[5:15], data[1 << 20 :][:10]]))
    assert receipt.routes == {"remote": len(data)}
    assert receipt.remote["requests"] > 1


def test_many_files_may_be_local_and_remote(s3, path, data):
    urls, found = [s3.put(f"{number}", data[number:][:200_000]) for number in range(20)], np.zeros((21, 99_999), "B")
    receipt = gs.read_many([*((url, row, 100) for url, row in zip(urls, found, strict=False)), (path, found[20], 120)])
    assert all(np.array_equal(row, data[100 + number :][:99_999]) for number, row in enumerate(found))
    assert (receipt.routes["remote"], receipt.bytes) == (20 * 99_999, found.size)
    assert np.array_equal(gs.load_npy(s3.put("t.npy", npy(ROWS)), framework="numpy"), ROWS)


def test_a_table_gathers_from_a_bucket_and_pickles_without_keys(s3, device):
    ids = np.random.default_rng(3).integers(0, len(ROWS), 500)
    with gs.Table(s3.put("t.npy", npy(ROWS)), device=device, storage_options={"endpoint": s3.endpoint}) as table:
        assert np.array_equal(table[ids], ROWS[ids])
        receipt = table.receipt()
        assert "remote" in receipt.routes
        assert receipt.remote["requests"] > 1
        assert np.array_equal(pickle.loads(pickle.dumps(table))[ids], ROWS[ids])
    with pytest.raises(TypeError, match="may hold a secret"):
        pickle.dumps(gs.Table(s3.presigned("t.npy"), device=device))


def test_a_kernel_reads_a_remote_volume(mock, data, device, tmp_path):
    data[: 4 << 20].tofile(tmp_path / "whole")
    mock.files = {f"/{half}": data[: 4 << 20].reshape(-1, 2, 1 << 20)[:, half].tobytes() for half in (0, 1)}
    with gs.Volume([f"{mock.url}/0", f"{mock.url}/1"], device=device, cache="1MiB", line=4096) as volume:
        receipt = volume._volume.probe("random", 200, 4096, 1, tmp_path / "whole")
        assert (volume.size, receipt.bytes) == (4 << 20, 200 * 4096)
    assert {leg["route"]: leg["control"] for leg in receipt.legs}["remote"] == "gpu-via-host"


def test_an_index_is_searched_where_it_lies(s3, tmp_path):
    synthetic.Index(vectors := synthetic.vectors(900, 32), 8).write(tmp_path / "ann")
    with gs.VectorIndex(tmp_path / "ann", device="cpu") as local:
        expected = local.search(vectors[:5], 3)[0]
    with gs.VectorIndex(f"{s3.put_folder(tmp_path)}/ann", device="cpu") as index:
        assert np.array_equal(index.search(vectors[:5], 3)[0], expected)


def test_what_cannot_work_at_a_url_is_refused(s3):
    url = s3.put("t.npy", npy(ROWS))
    for call in (lambda: gs.open(url, "w"), lambda: gs.Table(url, mode="r+"), lambda: gs.KvStore(s3.url, "1MiB", 4096)):
        with pytest.raises(ValueError, match="is a URL"):
            call()
    for route in ("mapped", "buffered", "odirect", "cufile"):
        with pytest.raises(OSError, match="not a local file"):
            gs.open(url, route=route)
    local_only = {"exclude": {"routes_other_than": ["odirect"]}}
    with pytest.raises(gs.Excluded):
        gs.open(url, policy=local_only).read_into(bytearray(1))
    with pytest.raises(gs.Excluded):
        gs.Table(url, policy=local_only, device="cpu")[[1]]
    only_remote = {"exclude": {"routes_other_than": ["remote"]}}
    assert np.array_equal(gs.Table(url, policy=only_remote, device="cpu", cache=0)[[9999]], ROWS[[9999]])


def test_the_commands_take_urls(s3, tmp_path, monkeypatch):
    url = s3.put("t.npy", npy(ROWS))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    (tmp_path / "ids").write_text("7\n19999\n")
    for command, expected in [
        ("read U --out o", ROWS),
        ("gather U --ids ids --out o", ROWS[[7, -1]]),
        ("pack U o", ROWS),
    ]:
        words = [*command.replace("U", url).split(), "--json", "--storage-option", f"endpoint={s3.endpoint}"]
        printed = subprocess.run([GPUSLUICE, *words], cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
        assert np.array_equal(np.load(tmp_path / "o"), expected)
        assert json.loads(printed)["remote"]["requests"] > 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_loaders_worker_fetches_each_line_of_a_remote_table_once(mock):
    torch = pytest.importorskip("torch", reason="needs torch")
    from gpusluice.torch import Dataset

    mock.files["/rows.npy"] = npy(rows := np.arange(9 * 4000, dtype="f4").reshape(-1, 9))
    loader = torch.utils.data.DataLoader(Dataset(f"{mock.url}/rows.npy"), 1000, num_workers=1)
    assert np.array_equal(torch.cat(list(loader)), rows)
    assert len(mock.seen) < rows.nbytes / 512
