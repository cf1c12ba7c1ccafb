"""S3 through s3fs, with one request for each thing that a folder does."""

import asyncio
import concurrent.futures
import contextlib
import io
import math
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Coroutine, Iterable, Iterator
from itertools import chain
from typing import Any, cast

from collector.errors import StorageError
from collector.storage.folder import Buffer
from collector.storage.ranges import Reply, Target, range_header, to_piece
from collector.storage.remote_file import Piece
from collector.storage.retries import RefusalError, Retrier, TransientError, asked_wait
from collector.storage.s3_client import SIGNED_SECONDS, client_for
from collector.storage.store import TRANSIENT_STATUSES, Attempt, Listing, Store, causes

#: A longer stream goes up in parts of this size, since Cloudflare R2 takes only equal ones.
PART_BYTES = 2**26
#: An object has at most 10,000 parts, so those after the first 500 GiB are larger.
_EQUAL_PARTS, _LARGE_PART_BYTES = 8000, 2**30
_MOST_SIGNED = 2**15
#: A transfer that is slower than this, in bytes a second, counts as stalled.
_SLOWEST = 2**16
_BUSY_CODES = ("RequestTimeout", "SlowDown", "InternalError", "Throttling")
#: A damaged transfer gives these once, and a store that cannot take the request every time.
_REFUSAL_CODES = ("IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "OperationAborted")


def _behind_proxy(target: Target) -> bool:
    proxies = urllib.request.getproxies()
    return target.scheme in proxies and not urllib.request.proxy_bypass(target.host)


class S3Store(Store):
    def __init__(self, options: dict[str, Any], retrier: Retrier) -> None:
        self._client = client_for(options)
        self._fs, self._retrier = self._client.fs, retrier

    def listing(self, path: str, attempt: Attempt) -> Listing:
        files: dict[str, str | None] = {}
        folders: list[str] = []
        start: dict[str, str] = {}
        while True:
            prefix, page = attempt(lambda: self._page(path, **start))
            for item in page.get("Contents", ()):
                tag = item.get("ETag")
                files[item["Key"][len(prefix) :]] = tag and f"{item['Size']}:{tag.lower()}"
            folders += [item["Prefix"][len(prefix) : -1] for item in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                files.pop("", None)
                return files, list(filter(None, folders))
            start["ContinuationToken"] = page["NextContinuationToken"]

    def _page(self, path: str, **more: Any) -> tuple[str, Any]:
        bucket, key, _ = self._fs.split_path(path)
        prefix = f"{key}/" if key else ""
        call = self._client.call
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
            target = Target.of(self._wait(client.sign(path)))
            if not client.signed and _behind_proxy(target):
                client.direct_from = math.inf
                return self._get(path, byte_range, size)
            client.signed[path] = (target, now + SIGNED_SECONDS)
        with contextlib.suppress(ssl.SSLCertVerificationError):
            reply = client.connections.get(target, byte_range)
            if reply.status in (200, 206, 416):
                return reply
            if reply.status == 404 and b"NoSuchBucket" not in reply.body:
                raise FileNotFoundError("it does not exist")
            if reply.status in TRANSIENT_STATUSES:
                reason = _replied(reply.status, _field(reply, "Code"))
                raise TransientError(reason, answered=True, wait=asked_wait(reply.headers))
            region = reply.headers.get("x-amz-bucket-region") or _field(reply, "Region")
            if region and f"%2F{region}%2F" not in target.path and region not in target.host:
                client.regions[self._fs.split_path(path)[0]] = region
                client.signed.clear()
                until = math.inf
        # s3fs follows a bucket to its region, renews credentials, and explains a refusal.
        client.signed.pop(path, None)
        reply = self._wait(self._get_through_s3fs(path, byte_range), size)
        if now > until:  # Even a fresh signature was refused.
            client.direct_from = now + SIGNED_SECONDS
        return cast(Reply, reply)

    async def _get_through_s3fs(self, path: str, byte_range: str) -> Reply:
        bucket, key, _ = self._fs.split_path(path)
        try:
            found = await self._client.call("get_object", Bucket=bucket, Key=key, Range=byte_range)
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
        request = self._client.call(method, Bucket=bucket, Key=key, **arguments)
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
            status, code, wait = _refusal(error)
            if status in TRANSIENT_STATUSES or code in _BUSY_CODES:
                raise TransientError(_replied(status, code), answered=True, wait=wait) from None
            if code in _REFUSAL_CODES:
                raise RefusalError(_replied(status, code)) from None
            if code == "NoSuchBucket":
                raise FileNotFoundError("its bucket does not exist") from None
            if status == 404:
                raise FileNotFoundError("it does not exist") from None
            if status is None:
                raise
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            raise kind(f"{_replied(status, code)}: {error.strerror or error}") from None
        finally:
            future.cancel()


def _replied(status: int | None, code: str | None) -> str:
    named = f" ({code})" if code and code != str(status) else ""
    return f"the server replied with status {status}{named}"


def _field(reply: Reply, name: str) -> str | None:
    """A word from the XML of a refusal."""
    found = re.search(rf"<{name}>([\w.-]+)<", reply.body[:4096].decode("latin-1"))
    return found[1] if found else None


def _refusal(error: BaseException) -> tuple[int | None, str | None, float]:
    """The status and the code of the reply behind an error of s3fs, and the wait it asks for."""
    for cause in causes(error):
        if isinstance(reply := getattr(cause, "response", None), dict):
            facts, code = reply.get("ResponseMetadata", {}), reply.get("Error", {}).get("Code")
            return facts.get("HTTPStatusCode"), code, asked_wait(facts.get("HTTPHeaders", {}))
    return None, None, 0.0


def _parts(pieces: Iterable[Buffer]) -> Iterator[bytes]:
    """Regroup a stream into at least one part. What is in memory already stays whole if it can."""
    in_memory = isinstance(pieces, list) and sum(map(len, pieces)) <= _LARGE_PART_BYTES
    size, held, count = _LARGE_PART_BYTES if in_memory else PART_BYTES, io.BytesIO(), 0
    for piece in pieces:
        left = memoryview(piece).cast("B")
        while left:
            if held.tell() == size:
                yield held.getvalue()
                held, count = io.BytesIO(), count + 1
                size = PART_BYTES if count < _EQUAL_PARTS else _LARGE_PART_BYTES
            left = left[held.write(left[: size - held.tell()]) :]
    yield held.getvalue()
