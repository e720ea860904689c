"""Each kind of URL, where its keys come from, and where they never go."""

import errno
import json
import pickle
import subprocess
import traceback

import numpy as np
import pytest

import gpusluice as gs
from cufile_programs import GPUSLUICE
from remote.mock import Mock, Request


def read(url, **options):
    with gs.open(url, storage_options=options) as file:
        file.read_into(found := bytearray(file.size))
    return bytes(found)


@pytest.fixture
def no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_a_missing_object_and_a_refused_key_differ(s3):
    url = s3.put("a b+ü#?%20.bin", b"bytes")
    assert read(url) == read(s3.presigned("a b+ü#?%20.bin")) == b"bytes"
    assert read(s3.put("empty", b"")) == read(s3.presigned("empty")) == b""
    with pytest.raises(FileNotFoundError, match="NoSuchKey"):
        read(f"{s3.url}/absent")
    with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
        read("s3://absent/a")
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch"):
        read(url, key="testkey", secret="wrong")


def test_keys_come_from_a_profile_and_a_public_object_needs_none(s3, no_keys, tmp_path, monkeypatch):
    url = s3.put("a", b"bytes")
    with pytest.raises(PermissionError, match="no keys were found"):
        read(url)
    (tmp_path / "keys").write_text("[work]\naws_access_key_id = testkey\naws_secret_access_key = testsecret\n")
    (tmp_path / "config").write_text(f"[profile work]\nendpoint_url = {s3.endpoint}\n")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
        assert read(url, profile="work") == b"bytes"
        patch.setenv("AWS_PROFILE", "work")
        assert read(url) == b"bytes"
    with Mock() as public:
        public.files["/b/a"] = b"open"
        assert read("s3://b/a", endpoint=public.url) == b"open"
    assert "Authorization" not in public.seen[0].headers


def test_an_instances_role_is_asked_only_if_that_is_allowed(mock, no_keys, monkeypatch):
    keys = {"Code": "Success", "AccessKeyId": "ROLE", "SecretAccessKey": "b", "Token": "c"}
    role, times = "/latest/meta-data/iam/security-credentials/", {"Expiration": "2099-01-01T00:00:00Z"}
    with Mock() as service:
        service.files = {"/latest/api/token": b"t", role: b"r", role + "r": json.dumps(keys | times).encode()}
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", service.url)
        gs.open("s3://data/file", storage_options={"endpoint": mock.url}).close()
        assert not service.seen
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        gs.open("s3://data/file", storage_options={"endpoint": mock.url}).close()
    assert "Credential=ROLE/" in mock.seen[-1].headers["Authorization"]


@pytest.fixture
def container_role(mock, no_keys, monkeypatch):
    keys = {"AccessKeyId": "ROLE", "SecretAccessKey": "b", "Token": "c", "Expiration": "2099-01-01T00:00:00Z"}
    with Mock() as service:
        service.files["/role"] = json.dumps(keys).encode()
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{service.url}/role")
        monkeypatch.setenv("AWS_ENDPOINT_URL", mock.url)
        yield service


@pytest.mark.parametrize("named_by", ["option", "variable"])
def test_a_profile_that_fails_never_gives_way_to_another_identity(
    mock, container_role, tmp_path, monkeypatch, named_by
):
    (config := tmp_path / "profiles").write_text(
        f"[profile login]\ncredential_process = cat {tmp_path}/login\n[profile plain]\nregion = eu-west-1\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))

    def signer(profile):
        monkeypatch.setenv("AWS_PROFILE", profile if named_by == "variable" else "default")
        gs.open("s3://data/file", storage_options={"profile": profile} if named_by == "option" else {}).close()
        return mock.seen[-1].headers["Authorization"].partition("Credential=")[2].partition("/")[0]

    for profile, words in [("login", 'credential_process of the profile "login"'), ("logn", "check its name")]:
        with pytest.raises(OSError, match=words):
            signer(profile)
    assert not mock.seen
    (tmp_path / "login").write_text(json.dumps({"Version": 1, "AccessKeyId": "ME", "SecretAccessKey": "b"}))
    assert [signer("login"), signer("plain")] == ["ME", "ROLE"]


def test_a_profiles_process_that_never_ends_is_killed(mock, tmp_path, monkeypatch):
    (script := tmp_path / "login").write_text(f"exec flock --no-fork {tmp_path}/running sleep 100")
    (config := tmp_path / "profiles").write_text(f"[profile login]\ncredential_process = sh {script}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    with pytest.raises(OSError, match="too slow"):
        gs.open("s3://data/file", storage_options={"profile": "login", "endpoint": mock.url, "timeout": 0.05})
    with (tmp_path / "running").open() as lock:
        subprocess.run(["flock", "--timeout=20", "0"], stdin=lock, check=True)


def test_a_web_identity_or_a_containers_role_that_fails_is_an_error(mock, container_role, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/test")
        patch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "absent"))
        patch.setenv("AWS_ENDPOINT_URL_STS", mock.url)
        with pytest.raises(OSError, match="the web identity gives no keys"):
            read("s3://data/file")
    container_role.files.clear()
    with pytest.raises(OSError, match="the container's service"):
        read("s3://data/file")
    assert not mock.seen


def test_googles_and_azures_buckets_are_read(mock, data):
    assert read("gs://data/file", base_url=mock.url, anon=True) == data.tobytes()
    assert read("az://data/file", endpoint=mock.url, account_name="me", access_key="a2V5") == data.tobytes()
    assert mock.seen[-1].headers["Authorization"].startswith("SharedKey me:")


def test_the_hub_is_asked_once_and_again_for_the_same_commit_when_its_link_expires(mock, data, monkeypatch):
    with Mock() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_word")
        link = f"{mock.url}/data/file?signature="
        hub.always = lambda request: request.answer(302, Location=f"{link}{len(hub.seen)}", X_Repo_Commit="c0ffee")
        with gs.open("hf://org/name@v1/sub/file") as file:
            file.read_into(found := np.zeros_like(data))
            mock.always = lambda request: request.answer(403) if request.path.endswith("=1") else request.serve()
            file.read_into(found[1 << 20 :][:999], 1 << 20)
    assert np.array_equal(found, data)
    assert [request.path for request in hub.seen] == [f"/org/name/resolve/{at}/sub/file" for at in ("v1", "c0ffee")]
    assert hub.seen[0].headers["Authorization"] == "Bearer hf_word"
    assert not any("Authorization" in request.headers for request in mock.seen)


def everything_said(call):
    try:
        made = call()
    except Exception as error:
        return "".join(traceback.format_exception(error.with_traceback(None))) + repr(error)
    return repr(made) + str(getattr(made, "name", "")) + (made.receipt().to_json() if hasattr(made, "receipt") else "")


def calls_with(url, **given):
    return [
        lambda: gs.open(url, **given),
        lambda: gs.open(url, "w", **given),
        lambda: gs.read_many([(url, bytes(1))], **given),
        lambda: gs.load_npy(url, framework="numpy", **given),
        lambda: gs.Table(url, row_bytes=1, device="cpu", **given),
        lambda: pickle.dumps(gs.Table(url, row_bytes=1, device="cpu", **given)),
        lambda: gs.Volume(url, device="cpu", **given),
        lambda: gs.VectorIndex(url, device="cpu", **given),
        lambda: gs.checkpoint.load_file(url, framework="numpy", **given),
        lambda: gs.checkpoint.save_file({"a": np.zeros(1)}, url, **given),
        lambda: gs.KvStore(url),
    ]


@pytest.mark.parametrize("status", [206, 302, 400, 403, 404, 500])
def test_no_secret_is_in_an_error_a_name_or_a_receipt(mock, status):
    def repeat(request):
        said = f"<Error><Code>Bad</Code><Message>{request.path}{request.headers}</Message></Error>"
        request.answer(status, said.encode(), Location=f"ftp://a/{request.path}")

    mock.always, word = Request.serve if status == 206 else repeat, "Sec" + "ret"
    places = [(f"{mock.url.replace('//', f'//me:{word}@')}/data/file?token={word}", {"headers": {"X-Key": word}})]
    places.append(("s3://data/file", {"endpoint": mock.url, "key": word, "secret": word, "token": word}))
    for url, options in places:
        calls = calls_with(url, storage_options=options | {"retries": 0})
        assert [text for text in map(everything_said, calls) if word in text] == []
    for command in ("read URL", "read URL --out URL", "pack URL /dev/null", "doctor URL", "bench URL", "explain URL"):
        words = command.replace("URL", places[0][0]).split() + ["--storage-option=retries=0"] * (command[0] in "rp")
        ended = subprocess.run([GPUSLUICE, "--json", *words], capture_output=True, text=True)
        assert word not in ended.stdout + ended.stderr
    for wrong in (["read", "a", places[0][0]], [places[0][0]], ["read", "a", f"--storage-option=token: {word}"]):
        ended = subprocess.run([GPUSLUICE, *wrong], capture_output=True, text=True)
        assert (ended.returncode, word in ended.stderr) == (2, False)


def test_pasted_settings_work_and_mistyped_ones_are_named(mock, data, monkeypatch):
    pasted = {"endpoint": f"{mock.url} ", "key": "a\n", "secret": "b\n", "token": "c\n", "region": "d\n"}
    assert read("s3://data/file", **pasted) == data.tobytes()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "pasted\n")
    assert read("s3://data/file", endpoint=mock.url) == data.tobytes()
    for name, value in {"endpoint": mock.url[7:], "key": "a\nb", "token": "é", "region": "us east"}.items():
        with pytest.raises(OSError, match=f"the {name} ") as raised:
            read("s3://data/file", **pasted | {name: value})
        assert raised.value.errno == errno.EINVAL
    with pytest.raises(OSError, match='the profile "absent" gives no keys'):
        read("s3://data/file", endpoint=mock.url, profile="absent")


def test_headers_are_signed_and_do_not_go_to_the_host_of_tokens(mock):
    read("s3://data/file", endpoint=mock.url, headers={"x-amz-request-payer": "requester"})
    assert "x-amz-request-payer" in mock.seen[-1].headers["Authorization"]
    with Mock() as authority:
        authority.always = lambda request: request.answer(200, b'{"access_token": "t", "expires_in": 3600}')
        login = {"client_id": "a", "client_secret": "b", "tenant_id": "c", "authority_host": authority.url}
        read("az://data/file", endpoint=mock.url, account_name="me", headers={"X-Key": "k"}, **login)
    assert (mock.seen[-1].headers["X-Key"], mock.seen[-1].headers["Authorization"]) == ("k", "Bearer t")
    assert [request.headers["X-Key"] for request in authority.seen] == [None]


def test_a_password_follows_a_redirect_on_its_own_host(mock, data):
    def guarded(request):
        if request.path == "/moved":
            return request.answer(302, Location=f"{mock.url}/data/file")
        return request.serve() if request.headers["Authorization"] == "Basic bWU6cCB3" else request.answer(401)

    mock.always = guarded
    assert read(f"{mock.url.replace('//', '//me:p%20w@')}/moved", retries=0) == data.tobytes()
