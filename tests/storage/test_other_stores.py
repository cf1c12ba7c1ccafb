"""What AWS and other stores do that SeaweedFS does not, on stubs and a small server."""

import errno
import os
import re
import socket
import sys
import threading
import time
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import fsspec
import h5py
import pytest
import s3_server
from fsspec.implementations.memory import MemoryFileSystem
from toys import make_episode

import collector
from collector._redaction import redact
from collector.errors import NotFoundError, StorageError
from collector.storage import local, ranges, retries, s3
from collector.storage.locate import locate
from collector.storage.s3_client import client_for
from collector.storage.store import as_transient

pytest.importorskip("s3fs")
KEYS = {"key": s3_server.KEY, "secret": s3_server.SECRET}


class Bucket(BaseHTTPRequestHandler):
    """Lies in `server.region`, refuses checksum headers, and answers uploads with `server.code`."""

    def log_message(self, *_):
        pass

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        signature = self.headers.get("Authorization") or unquote(self.path)
        region, own = re.search(r"/([\w-]+)/s3/aws4_request", signature)[1], self.server.region
        self.server.seen.append(("X-Amz-Signature" in self.path, region))
        if region != own:
            body = "<Error><Code>AuthorizationHeaderMalformed</Code><Region>{}</Region></Error>"
            return self.reply(400, body.format(own), **{"x-amz-bucket-region": own})
        if "list-type" in self.path:
            return self.reply(200, "<ListBucketResult></ListBucketResult>")
        return self.reply(206, "abc", **{"Content-Range": "bytes 0-2/3"})

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        has_checksum = any("checksum" in name.lower() for name in self.headers)
        code = "XAmzContentSHA256Mismatch" if has_checksum else self.server.code
        self.server.seen.append(code)
        self.reply(400 if code else 200, f"<Error><Code>{code}</Code></Error>" * bool(code))


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)
    for name, value in s3_server.isolating_environment().items():
        monkeypatch.setenv(name, value)
    Bucket.protocol_version = "HTTP/1.1"
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.region, server.code, server.seen = "us-east-1", None, []
        server.options, server.block_on_close = s3_server.options_for(server.server_port), False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("from_variable", [False, True])
def test_another_endpoint_gets_no_checksum(bucket, monkeypatch, from_variable):
    options = dict(bucket.options)
    if from_variable:
        monkeypatch.setenv("AWS_ENDPOINT_URL", options.pop("endpoint_url"))
        options["default_block_size"] = bucket.server_port  # so that no other test shares it
    locate("s3://bucket/run", options).publish("file", b"abc")
    assert bucket.seen == [None]


def test_a_refusal_that_repeats_ends_close_with_the_servers_code(bucket):
    bucket.code = "BadDigest"
    writer = collector.Writer("s3://bucket/run", "parquet", storage_options=bucket.options)
    writer.write(make_episode())
    with pytest.raises(StorageError, match=r"status 400 \(BadDigest\).*keeps refusing"):
        writer.close()
    assert bucket.seen.count("BadDigest") == retries.MOST_REFUSALS
    bucket.code = "EntityTooLarge"
    with pytest.raises(StorageError, match=r"status 400 \(EntityTooLarge\)"):
        writer.close()
    bucket.code = None
    writer.close()
    assert (bucket.seen.count("EntityTooLarge"), bucket.seen[-1]) == (1, None)


def test_urls_are_signed_for_the_buckets_region(bucket):
    bucket.region = "eu-west-2"
    folder = locate("s3://bucket/run", bucket.options)
    assert folder.read("a", 0, 3) == b"abc"
    bucket.seen.clear()
    assert folder.read("a", 0, 3) == folder.read("b", 0, 3) == b"abc"
    assert bucket.seen == [(True, "eu-west-2")] * 2


@pytest.mark.parametrize(
    "pieces",
    [
        [b"HTTP/1.1 206 OK\r\nETag: x\r\nContent-Length: 3\r\n\r\nabc"],
        [b"HTTP/1.1 206 OK\r\nETag: x\r\nContent-Le", b"ngth: 3\r\n\r\nabc"],
        [b"HTTP/1.1 206\r\nETag: x\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n"],
        [b"HTTP/1.0 206 OK\r\nETag: x\r\n\r\nabc"],
    ],
)
def test_a_range_is_read_however_its_reply_is_framed(pieces):
    def serve():
        with listener.accept()[0] as client:
            client.recv(4096)
            for piece in pieces:
                client.sendall(piece)
                time.sleep(0.05)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        target = ranges.Target.of(f"http://127.0.0.1:{listener.getsockname()[1]}/file")
        reply = ranges.Connections(9, 9, None).get(target, "bytes=0-2")
    assert (reply.status, reply.headers["etag"], reply.body) == (206, "x", b"abc")


def test_s3_express_is_signed_with_its_session(bucket):
    """No request leaves: the one for a session is answered here, and the other stopped."""
    name, sent = "runs--use1-az4--x-s3", []
    options = {**KEYS, "client_kwargs": {"region_name": "us-east-1"}}
    client = client_for(options)

    def session(**_):
        keys = {"AccessKeyId": "SESSION", "SecretAccessKey": "s", "SessionToken": "t"}
        answer = types.SimpleNamespace(status_code=200)
        return answer, {"Credentials": {**keys, "Expiration": "2999-01-01T00:00:00Z"}}

    def stop(request, **_):
        sent.append(request.headers)
        raise StorageError("stopped")

    events = fsspec.asyn.sync(client.loop, client._botocore, name).meta.events
    events.register("before-call.s3.CreateSession", session)
    events.register("before-send.s3", stop)
    url = fsspec.asyn.sync(client.loop, client.sign, f"{name}/file")
    assert "Credential=SESSION" in url and "%2Fs3express%2F" in url
    with pytest.raises(StorageError, match="stopped"):
        locate(f"s3://{name}", options).publish("file", b"abc")
    assert b"Credential=SESSION" in sent[0]["Authorization"]
    assert any("checksum" in header.lower() for header in sent[0])  # Amazon's own default


def test_all_parts_but_the_last_are_equal(monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 10)
    pieces = [bytes([size]) * size for size in (3, 25, 0, 7, 10, 1)] * 200
    parts = list(s3._parts(iter(pieces)))
    assert b"".join(parts) == b"".join(pieces)
    assert [len(part) for part in parts] == [10] * 920


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        *((f"{scheme}://box@account.dfs.core.windows.net/run", None) for scheme in ("abfss", "az")),
        ("oci://bucket@namespace/run", None),
        ("github://org:repo@main/run", None),
        ("hf://datasets/lab/runs@v1/run", None),
        ("abfss://me:word@account/run", "abfss://account/run"),
        ("sftp://me@host/run", "sftp://host/run"),
    ],
)
def test_a_container_is_part_of_the_place_and_a_user_is_not(url, shown):
    assert locate(url).path == redact(url) == (shown or url)


class Containers(MemoryFileSystem):
    """Reads `SCHEME://NAME@host/path` as `/NAME/path`, as adlfs does."""

    store, pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(re.sub(r"^\w+://(\w+)@[^/]*", r"/\1", path))


@pytest.mark.parametrize("scheme", ["abfss", "accounts"])
def test_two_containers_of_one_account_are_two_sources(monkeypatch, scheme):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, scheme, Containers)
    monkeypatch.setattr("collector._redaction._known", set())
    urls = [f"{scheme}://{name}@account.dfs.core.windows.net/{scheme}" for name in ("one", "two")]
    for url, count in zip(urls, (3, 5), strict=True):
        with collector.Writer(url, "parquet") as writer:
            for _ in range(count):
                writer.write(make_episode())
    assert len(collector.Dataset(urls)) == 8


def failure(*names, **attributes):
    """An error whose classes have these names, the most general last."""
    kind = Exception
    for name in reversed(names):
        kind = type(name, (kind,), attributes)
    return kind("failed")


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (failure("HttpResponseError", status_code=503), True),
        (failure("ResourceNotFoundError", status_code=404), False),
        (failure("ServiceRequestError", "AzureError"), True),
        (failure("ServiceResponseTimeoutError", "ServiceResponseError"), True),
        (failure("HfHubHTTPError", response=types.SimpleNamespace(status_code=429)), True),
        (failure("HfHubHTTPError", response=types.SimpleNamespace(status_code=403)), False),
        (failure("ConnectError", "NetworkError", "TransportError"), True),
        (failure("ReadTimeout", "TimeoutException", "TransportError"), True),
        (failure("UnsupportedProtocol", "TransportError"), False),
        (failure("CredentialRetrievalError", "BotoCoreError"), True),
        (failure("NoCredentialsError", "BotoCoreError"), False),
    ],
)
def test_failures_that_may_pass_are_told_from_the_rest(error, passes):
    assert (as_transient(error) is not None) == passes


def test_an_outage_is_not_taken_for_a_missing_file(monkeypatch):
    def away(*_):
        raise ConnectionError("away")

    monkeypatch.setattr(MemoryFileSystem, "info", away)
    with pytest.raises(StorageError, match="away"):
        locate("memory://run", {"retry_seconds": 0}).is_file("file")


def test_file_urls_are_unquoted_unless_that_very_name_exists(tmp_path):
    for name in ("my runs é", "100%25"):
        with collector.Writer(tmp_path / name) as writer:
            writer.write(make_episode())
        (shard,) = (tmp_path / name).iterdir()
        for url in (shard.parent.as_uri(), shard.as_uri(), f"file://{shard.parent}"):
            assert len(collector.Dataset(url)) == 1
    assert locate(f"file://localhost{tmp_path}/a%20b").path == f"{tmp_path}/a b"


def test_a_stale_nfs_handle_means_gone(tmp_path, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    (tmp_path / "file").write_bytes(b"abc")
    monkeypatch.setattr(local, "_pread", stale)
    with pytest.raises(NotFoundError):
        locate(tmp_path).read("file", 0, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "remove", stale)
        locate(tmp_path).remove("file")


def test_macos_flushes_the_drive_too(tmp_path, monkeypatch):
    import fcntl

    commands = []
    monkeypatch.setattr(local, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: commands.append(command))
    locate(tmp_path).publish("file", b"abc")
    assert commands == [51, 51]  # the file, and its folder


@pytest.mark.parametrize("number", [errno.ENOLCK, 524])
def test_hdf5_is_imported_from_a_file_system_without_locks(tmp_path, monkeypatch, number):
    with h5py.File(tmp_path / "d4rl.h5", "w") as file:
        file.update(observations=[1, 2], actions=[1, 2], rewards=[0, 1], terminals=[0, 1])
    real = h5py.File

    def without_locks(*args, locking=None, **options):
        if locking is not False:
            raise OSError(number, "Unable to synchronously open file (unable to lock file)")
        return real(*args, locking=False, **options)

    monkeypatch.setattr(h5py, "File", without_locks)
    assert collector.convert(tmp_path / "d4rl.h5", tmp_path / "out", "parquet").steps == 2
