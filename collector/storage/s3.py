"""S3 through s3fs, with one request for each thing that a folder does."""

import asyncio
import concurrent.futures
import contextlib
import math
import os
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Coroutine, Iterable, Iterator
from itertools import chain
from typing import Any, cast

import fsspec
import fsspec.asyn

from collector import _exit
from collector import _redaction as redaction
from collector._optional import require
from collector.errors import StorageError
from collector.storage.folder import Buffer
from collector.storage.ranges import Connections, Reply, Target, range_header, to_piece
from collector.storage.remote_file import Piece
from collector.storage.retries import Retrier, TransientError
from collector.storage.store import TRANSIENT_STATUSES, Attempt, Store, causes

#: A longer stream goes up in parts, which grow so that 10,000 of them hold the largest object.
PART_BYTES = 2**26
_POOL_CONNECTIONS = 64
_SIGNED_SECONDS = 300
_MOST_SIGNED = 2**15
#: A transfer that is slower than this, in bytes a second, counts as stalled.
_SLOWEST = 2**16
_TRANSIENT_CODES = frozenset(
    {"RequestTimeout", "SlowDown", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}
    | {"OperationAborted", "InternalError", "Throttling"}
)

#: By process and options. A forked child keeps its parent's too: were they freed, they would take
#: their sockets off the event loop that the two processes share.
_clients: dict[tuple[int, str], "_Client"] = {}
_locks: dict[int, threading.Lock] = {}


class _Executor(concurrent.futures.ThreadPoolExecutor):
    """Lets the event loop look up hosts during the last flush, when Python starts no more work."""

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(RuntimeError):
            return super().submit(function, *args, **kwargs)
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class _Client:
    """An s3fs filesystem that tries each request once, and the connections for signed reads."""

    def __init__(self, options: dict[str, Any]) -> None:
        s3fs = require("s3fs", purpose="An s3:// URL", package="episode-collector[s3]")
        options = {**fsspec.config.conf.get("s3", {}), **options}
        options["config_kwargs"] = config = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": _POOL_CONNECTIONS,
            "signature_version": "s3v4",
            "connect_timeout": s3fs.S3FileSystem.connect_timeout,
            "read_timeout": s3fs.S3FileSystem.read_timeout,
            **(options.get("config_kwargs") or {}),
        }
        redaction.filter_logs()
        self.loop = fsspec.asyn.get_loop()
        self.loop.set_default_executor(_Executor(thread_name_prefix="collector-s3"))
        self.fs = s3fs.S3FileSystem(**options | {"asynchronous": True, "skip_instance_cache": True})
        self.fs.retries = 1
        connect, read = config["connect_timeout"], config["read_timeout"]
        self.connections = Connections(connect, read, _certificates(options))
        self.timeout = (connect or 60) + (read or 3600)
        self.signed: dict[str, tuple[Target, float]] = {}
        #: From when on signed URLs are used.
        self.direct_from = 0.0 if _is_plain(options) else math.inf
        _exit.register(_exit.Stage.RELEASE, self._close)
        self._pid = os.getpid()

    def _close(self) -> None:
        if self._pid == os.getpid():
            self.connections.close()
            with contextlib.suppress(Exception):
                closing = self.fs._s3creator.__aexit__(None, None, None)
                asyncio.run_coroutine_threadsafe(closing, self.loop).result(1)


def _is_plain(options: dict[str, Any]) -> bool:
    """Whether a signed URL says all that a request needs."""
    config, headers = options["config_kwargs"], options.get("s3_additional_kwargs") or {}
    return not (
        config.get("proxies")
        or config.get("client_cert")
        or options.get("requester_pays")
        or any(name.startswith(("SSECustomer", "RequestPayer", "Expected")) for name in headers)
    )


def _certificates(options: dict[str, Any]) -> str | None:
    """The file of authorities that s3fs trusts, if it is not the usual one."""
    chosen = (options.get("client_kwargs") or {}).get("verify")
    if isinstance(chosen, str | os.PathLike):
        return os.fsdecode(chosen)
    return os.environ.get("AWS_CA_BUNDLE") or os.environ.get("REQUESTS_CA_BUNDLE")


def _behind_proxy(target: Target) -> bool:
    proxies = urllib.request.getproxies()
    return target.scheme in proxies and not urllib.request.proxy_bypass(target.host)


class S3Store(Store):
    def __init__(self, options: dict[str, Any], retrier: Retrier) -> None:
        key = (os.getpid(), fsspec.utils.tokenize(sorted(options.items())))
        with _locks.setdefault(os.getpid(), threading.Lock()):
            self._client = _clients.get(key) or _clients.setdefault(key, _Client(options))
        self._fs, self._retrier = self._client.fs, retrier

    def listing(self, path: str, attempt: Attempt) -> tuple[list[str], list[str]]:
        files: list[str] = []
        folders: list[str] = []
        start: dict[str, str] = {}
        while True:
            prefix, page = attempt(lambda: self._page(path, **start))
            files += [item["Key"][len(prefix) :] for item in page.get("Contents", ())]
            folders += [item["Prefix"][len(prefix) : -1] for item in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return list(filter(None, files)), list(filter(None, folders))
            start["ContinuationToken"] = page["NextContinuationToken"]

    def _page(self, path: str, **more: Any) -> tuple[str, Any]:
        bucket, key, _ = self._fs.split_path(path)
        prefix = f"{key}/" if key else ""
        call = self._fs._call_s3
        request = call("list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **more)
        return prefix, self._wait(request)

    def is_file(self, path: str) -> bool:
        try:
            self._call("head_object", path)
        except FileNotFoundError:
            return False
        return True

    def tail(self, path: str, size: int) -> Piece:
        return to_piece(self._get(path, range_header(None, size), size), None, size)

    def read(self, path: str, offset: int, size: int) -> Piece:
        return to_piece(self._get(path, range_header(offset, size), size), offset, size)

    def _get(self, path: str, byte_range: str, size: int) -> Reply:
        client, now = self._client, time.time()
        if now < client.direct_from:
            return cast(Reply, self._wait(self._get_through_s3fs(path, byte_range), size))
        target, until = client.signed.get(path) or (None, 0.0)
        if target is None or now > until:
            if len(client.signed) >= _MOST_SIGNED:
                client.signed.clear()
            target = Target.of(self._wait(self._sign(path)))
            if not client.signed and _behind_proxy(target):
                client.direct_from = math.inf
                return self._get(path, byte_range, size)
            client.signed[path] = (target, now + _SIGNED_SECONDS)
        with contextlib.suppress(ssl.SSLCertVerificationError):
            reply = client.connections.get(target, byte_range)
            if reply.status in (200, 206, 416):
                return reply
            if reply.status == 404 and b"NoSuchBucket" not in reply.body:
                raise FileNotFoundError("it does not exist")
            if reply.status in TRANSIENT_STATUSES:
                raise TransientError(
                    f"the server replied with status {reply.status}", answered=True
                )
        # s3fs follows a bucket to its region, renews credentials, and explains a refusal.
        client.signed.pop(path, None)
        reply = self._wait(self._get_through_s3fs(path, byte_range), size)
        if now > until:  # Even a fresh signature was refused.
            client.direct_from = now + _SIGNED_SECONDS
        return cast(Reply, reply)

    async def _sign(self, path: str) -> Any:
        bucket, key, _ = self._fs.split_path(path)
        await self._fs.set_session()
        s3 = await self._fs.get_s3(bucket)
        names = {"Bucket": bucket, "Key": key}
        return await s3.generate_presigned_url("get_object", names, 2 * _SIGNED_SECONDS)

    async def _get_through_s3fs(self, path: str, byte_range: str) -> Reply:
        bucket, key, _ = self._fs.split_path(path)
        try:
            found = await self._fs._call_s3(
                "get_object", self._fs.req_kw, Bucket=bucket, Key=key, Range=byte_range
            )
        except OSError as error:
            if _refusal(error)[0] == 416:
                return Reply(416, {}, b"")
            raise
        with contextlib.closing(found["Body"]) as body:
            facts = found["ResponseMetadata"]
            return Reply(facts["HTTPStatusCode"], facts["HTTPHeaders"], await body.read())

    def put(self, path: str, pieces: Iterable[Buffer], attempt: Attempt) -> None:
        parts = _parts(pieces)
        first, second = next(parts), next(parts, None)
        if second is None:
            attempt(lambda: self._call("put_object", path, Body=first))
            return
        upload = attempt(lambda: self._call("create_multipart_upload", path))["UploadId"]
        try:
            done, total = [], 0
            for number, part in enumerate(chain([first, second], parts), 1):
                sent = attempt(self._part_sender(path, upload, number, part))
                done.append({"PartNumber": number, "ETag": sent["ETag"]})
                total += len(part)
            attempt(lambda: self._complete(path, upload, done, total))
        except BaseException:
            with contextlib.suppress(Exception):
                self._call("abort_multipart_upload", path, UploadId=upload)
            raise

    def _part_sender(self, path: str, upload: str, number: int, part: bytes) -> Callable[[], Any]:
        return lambda: self._call(
            "upload_part", path, UploadId=upload, PartNumber=number, Body=part
        )

    def _complete(self, path: str, upload: str, parts: list[Any], total: int) -> None:
        try:
            listed = {"Parts": parts}
            self._call("complete_multipart_upload", path, UploadId=upload, MultipartUpload=listed)
        except FileNotFoundError:  # An earlier attempt may have worked, and lost only its reply.
            if self._call("head_object", path)["ContentLength"] != total:
                raise

    def remove(self, path: str) -> None:
        self._call("delete_object", path)

    def create(self, path: str) -> None:
        """A prefix needs no making, and a bucket is never made; but both must be within reach."""
        self._page(path, MaxKeys=1)

    def _call(self, method: str, path: str, **arguments: Any) -> Any:
        bucket, key, _ = self._fs.split_path(path)
        request = self._fs._call_s3(method, self._fs.req_kw, Bucket=bucket, Key=key, **arguments)
        return self._wait(request, len(arguments.get("Body", b"")))

    def _wait(self, request: Coroutine[Any, Any, Any], size: int = 0) -> Any:
        """Run a request to its end. s3fs has no timeout for a server that stops taking a body."""
        start, timeout = time.monotonic(), self._client.timeout
        deadline = start + timeout + size / _SLOWEST
        future = asyncio.run_coroutine_threadsafe(request, self._client.loop)
        try:
            while not concurrent.futures.wait([future], timeout).done:
                if (timeout := min(timeout, deadline - time.monotonic())) <= 0:
                    raise TransientError("the request timed out")
                self._retrier.report(start, "a transfer is slow or has stalled")
            return future.result()
        except StorageError:
            raise
        except OSError as error:
            status, code = _refusal(error)
            if status in TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
                reason = f"the server replied with status {status}"
                raise TransientError(reason, answered=True) from None
            if code == "NoSuchBucket":
                raise FileNotFoundError("its bucket does not exist") from None
            if status == 404:
                raise FileNotFoundError("it does not exist") from None
            raise
        finally:
            future.cancel()


def _refusal(error: BaseException) -> tuple[int | None, str | None]:
    """The status and the code of the reply behind an error of s3fs."""
    for cause in causes(error):
        if isinstance(reply := getattr(cause, "response", None), dict):
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return status, reply.get("Error", {}).get("Code")
    return None, None


def _parts(pieces: Iterable[Buffer]) -> Iterator[bytes]:
    """Regroup a stream into at least one part. A single piece stays whole up to 1 GiB."""
    held: list[Buffer] = []
    size = count = 0
    for piece in pieces:
        view = memoryview(piece).cast("B")
        for start in range(0, len(view), 2**30):
            if size >= PART_BYTES * (1 + count // 500):
                yield b"".join(held)
                held, size, count = [], 0, count + 1
            held.append(bytes(view[start : start + 2**30]))  # The caller may reuse its buffer.
            size += len(held[-1])
    yield b"".join(held)
