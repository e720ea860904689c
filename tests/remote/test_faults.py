"""Whatever a server does, a read gives the right bytes or an error."""

import errno
import os
import random
import signal
import ssl
import subprocess
import sys
import threading
import time
from itertools import product

import numpy as np
import pytest

import gpusluice as gs
from remote.mock import Mock, Request

QUICK = {"retries": 2, "timeout": 0.5}


def read(url, **options):
    with gs.open(url, storage_options=options) as file:
        receipt = file.read_into(found := np.zeros(file.size, np.uint8))
    return found, receipt


PASSING = {
    "cut": lambda request: request.serve(sent=70_000),
    "cut at once": lambda request: request.serve(sent=0),
    "no answer": lambda request: setattr(request, "close_connection", True),
    "stall": lambda request: request.server.mock.stall(request),
    "503": lambda request: request.answer(503, b"<Error><Code>SlowDown</Code></Error>"),
    "500": lambda request: request.answer(500),
}


@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_is_retried_and_counted(url, mock, data, fault):
    mock.faults = [Request.serve, PASSING[fault], PASSING[fault]]
    found, receipt = read(url, timeout=2 if fault == "stall" else 30)
    assert np.array_equal(found, data)
    assert receipt.routes == {"remote": len(data)}
    assert receipt.remote == {"requests": len(mock.seen) - 1, "retries": 2}


@pytest.mark.parametrize(
    ("url", "fault"),
    [*product(["http", "s3"], [None, "cut", "cut later", "replaced"]), ("http", "fewer")],
    indirect=["url"],
)
def test_a_read_that_is_longer_than_its_staging_has_long_requests_and_survives_their_faults(url, mock, data, fault):
    def replace(request):
        request.serve(sent=1_500_000)
        mock.files["/data/file"] = bytes(len(data))

    with gs.open(url, staging="4MiB") as file:
        file.read_into(found := np.zeros(len(data), np.uint8))
        assert np.array_equal(found, data)
        found[:], before = 0, len(mock.seen)
        if fault == "replaced":
            mock.always = replace
            with pytest.raises(OSError, match=r"changed|replaced"):
                file.read_into(found)
            return
        limits = {"cut": {"sent": 500_000}, "cut later": {"sent": 1_500_000}, "fewer": {"fewer": 5}}.get(fault, {})
        mock.faults = [lambda request: request.serve(**limits)] * 3
        receipt = file.read_into(found)
    assert np.array_equal(found, data)
    assert receipt.remote["requests"] == len(mock.seen) - before < 12
    assert bool(receipt.remote["retries"]) == bool(fault)


def test_a_server_with_one_worker_is_not_blocked_by_a_long_request(mock):
    mock.files["/long"], worker = (long := np.random.default_rng(0).bytes(96 << 20)), threading.Lock()

    def in_turn(request):
        with worker:
            request.serve()

    mock.always = in_turn
    with gs.open(f"{mock.url}/long", staging="4MiB", storage_options={"retries": 0}) as file:
        receipt = file.read_into(found := bytearray(len(long)))
    assert found == long
    assert receipt.remote["retries"] == 0


def test_a_cut_body_is_resumed_where_it_ended(url, mock, data):
    with gs.open(url, storage_options={"retries": 0}) as file:
        mock.always = lambda request: request.serve(sent=60_000)
        file.read_into(found := np.zeros(250_000, np.uint8), 1 << 20)
    assert np.array_equal(found, data[1 << 20 :][:250_000])
    starts = [int(request.headers["Range"][6:].split("-")[0]) for request in mock.seen[1:]]
    assert starts == list(range(1 << 20, (1 << 20) + 250_000, 60_000))


@pytest.mark.parametrize("fault", ["cut at once", "no answer", "503"])
def test_a_lasting_fault_is_an_error(url, mock, fault):
    mock.faults, mock.always = [Request.serve], PASSING[fault]
    before = gs.stats()["remote_retries"]
    with pytest.raises(OSError, match=r"in 3 attempt"):
        read(url, **QUICK)
    assert gs.stats()["remote_retries"] >= before + 2


def test_a_silent_server_times_out(url, mock):
    mock.always = lambda request: mock.ended.wait(30)
    with pytest.raises(TimeoutError, match="sent nothing"):
        read(url, retries=0, timeout=0.2)


def test_a_pause_that_the_server_asks_for_is_kept(url, mock):
    mock.faults, started = [lambda request: request.answer(429, Retry_After=1)], time.monotonic()
    gs.open(url).close()
    assert time.monotonic() - started >= 1


@pytest.mark.parametrize("wrong", [{"fewer": 9}, {"shift": 1}, {"has_ranges": False}])
def test_an_answer_of_other_bytes_never_passes(url, mock, data, wrong):
    mock.faults = [Request.serve, lambda request: request.serve(**wrong)]
    try:
        found, _ = read(url, **QUICK)
    except OSError:
        assert wrong != {"fewer": 9} or url.startswith("s3")
    else:
        assert wrong == {"fewer": 9}
        assert np.array_equal(found, data)


@pytest.mark.parametrize("obeys_tags", [True, False])
def test_a_replaced_object_is_never_mixed_with_the_old(url, mock, data, obeys_tags):
    mock.always = lambda request: request.serve(obeys_tags=obeys_tags)
    file, table = gs.open(url), gs.Table(url, row_bytes=1, device="cpu")
    mock.files["/data/file"] = data[::-1].tobytes()
    for call in (lambda: file.read_into(bytearray(10), 1 << 20), lambda: table[[1 << 20]], table.close):
        with pytest.raises(OSError, match="replaced") as raised:
            call()
        assert raised.value.errno == errno.ESTALE


def test_seeded_faults_leave_every_range_right(url, mock, data):
    chance, faults = random.Random(5), [PASSING["cut"], PASSING["500"], PASSING["no answer"], *[Request.serve] * 9]
    mock.faults = [Request.serve, *chance.choices(faults, k=300)]
    sizes = [chance.choice([1, 4096, 100_001, 3 << 20]) for _ in range(40)]
    offsets, places = [chance.randrange(len(data) - size) for size in sizes], np.cumsum([0, *sizes])
    with gs.open(url) as file:
        file.read_ranges(found := np.zeros(places[-1], np.uint8), offsets, places[:-1], sizes)
    assert np.array_equal(
        found, np.concatenate([data[at : at + size] for at, size in zip(offsets, sizes, strict=True)])
    )


def test_a_server_without_ranges_is_read_whole_or_refused_by_name(mock, data):
    mock.always = lambda request: request.serve(has_ranges=False)
    assert np.array_equal(read(f"{mock.url}/data/file")[0], data)
    assert len(mock.seen) == 1
    mock.always = lambda request: request.answer(200, sent=0, Content_Length=1 << 30)
    with pytest.raises(OSError, match="ignores Range"):
        read(f"{mock.url}/data/file")


def test_an_empty_object_is_read(url, mock):
    mock.files["/data/file"] = b""
    assert len(read(url)[0]) == 0


def test_a_redirect_is_followed_once_and_without_the_headers(mock, data):
    with Mock() as front:
        front.always = lambda request: request.answer(302, b"<html>", Location=f"{mock.url}/data/file?signature=1")
        found, _ = read(f"{front.url}/a", headers={"Authorization": "Bearer word", "X-Key": "word"})
        assert [request.headers["X-Key"] for request in front.seen] == ["word"]
        front.always = lambda request: request.answer(302, Location="/a")
        with pytest.raises(OSError, match="without end"):
            read(f"{front.url}/a")
    assert np.array_equal(found, data)
    assert not any("word" in str(request.headers) for request in mock.seen)


def test_s3s_keys_follow_no_redirect(mock):
    with Mock() as front:
        front.always = lambda request: request.answer(307, Location=f"{mock.url}/data/file")
        with pytest.raises(OSError, match="307"):
            read("s3://data/file", endpoint=front.url, key="a", secret="b", token="word")
    assert not mock.seen


def test_a_wrong_region_is_named_if_it_was_asked_for_and_otherwise_mended(mock, data):
    def in_ireland(request):
        is_right = "/eu-west-1/" in request.headers["Authorization"]
        request.serve() if is_right else request.answer(301, x_amz_bucket_region="eu-west-1")

    mock.always = in_ireland
    assert np.array_equal(read("s3://data/file", endpoint=mock.url)[0], data)
    with pytest.raises(OSError, match="in the region eu-west-1"):
        read("s3://data/file", endpoint=mock.url, region="us-west-2")


def test_a_certificate_is_trusted_only_by_its_authority(tmp_path, monkeypatch):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={0} -keyout {0}.key -out {0}.pem "
    signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false"
    for command in (request.format("ca"), request.format("server") + signed):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    with Mock(tls) as mock:
        mock.files["/a"] = b"12"
        with pytest.raises(OSError, match="certificate is not trusted"):
            read(f"{mock.url}/a")
        assert bytes(read(f"{mock.url}/a", ca_bundle=tmp_path / "ca.pem")[0]) == b"12"
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert bytes(read(f"{mock.url}/a")[0]) == b"12"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_by_the_parents_file_and_by_its_own(url, data):
    with gs.open(url) as file:
        file.read_into(found := np.zeros(1 << 20, np.uint8), 1 << 20)
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                file.read_into(found, 2 << 20)
                os._exit(not (np.array_equal(found, data[2 << 20 : 3 << 20]) and np.array_equal(read(url)[0], data)))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        file.read_into(found, 3 << 20)
    assert np.array_equal(found, data[3 << 20 : 4 << 20])


@pytest.mark.parametrize("served", [0, 1])
def test_ctrl_c_ends_a_wait_for_the_server(url, mock, served):
    program = (
        f"import gpusluice; gpusluice.open({url!r}, storage_options={{'timeout': 99}}).read_into(bytearray(9 << 20))"
    )
    mock.faults, mock.always = [Request.serve] * served, lambda request: mock.ended.wait(99)
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as reader:
        while len(mock.seen) <= served and reader.poll() is None:
            time.sleep(0.01)
        reader.send_signal(signal.SIGINT)
        assert reader.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize(
    ("options", "words"),
    [({"endpiont": "a"}, "no storage option"), ({"timeout": -1}, "number"), ({"headers": {"a": "b\nc"}}, "header")],
)
def test_a_wrong_option_is_named(url, options, words):
    with pytest.raises(OSError, match=words):
        read(url, **options)


def test_a_cause_of_retries_is_logged_once(url, mock, caplog):
    before = gs.stats()["remote_retries"]
    code = f"Rare-{url.partition(':')[0].removesuffix('3')}"
    body = f"<Error><Code>{code}</Code></Error>".encode()
    mock.faults = [Request.serve, *[lambda request: request.answer(503, body)] * 3]
    read(url)
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("gpusluice", "WARNING")
    assert record.message.startswith("retrying a request: ")
    assert code in record.message
    assert gs.stats()["remote_retries"] - before == 3


def test_an_answer_that_is_not_the_file_is_not_taken_for_it(mock, data):
    for status, body in [(202, b"please wait"), (204, b"")]:
        mock.faults = [lambda request, answer=(status, body): request.answer(*answer)]
        with pytest.raises(OSError, match=str(status)):
            gs.open(f"{mock.url}/data/file")
    mock.faults = [lambda request: request.answer(200, bytes(data[:9]), Content_Range=f"bytes 0-8/{len(data)}")]
    assert gs.open(f"{mock.url}/data/file").size == len(data)


def test_a_table_starts_afresh_only_from_the_object_that_it_opened(url, mock, data):
    with gs.Table(url, device="cpu", dtype="u1", shape=1000) as table:
        table.invalidate()
        assert table[5] == data[5]
        mock.files["/data/file"] = bytes(len(data))
        with pytest.raises(OSError, match="replaced") as raised:
            table.invalidate()
    assert raised.value.errno == errno.ESTALE
