"""Range requests for signed URLs, over plain connections that stay open.

An S3 client spends several times the CPU on a request that decoding its window takes, all of it on
one thread. So the client only signs, once for many reads of a shard, and this module fetches.
"""

import functools
import http.client
import re
import socket
import ssl
import weakref
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from collector.storage.remote_file import Piece
from collector.storage.retries import TransientError

_MOST_IDLE = 256
_MOST_HEAD_BYTES = 2**16
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")
_HEADER = re.compile(
    r"\n(content-length|content-range|etag|connection|transfer-encoding):[ \t]*([^\r]*)"
)
#: The status given to a reply that does not state its length. Such a server is left to s3fs.
_UNREAD = 0


class Target(NamedTuple):
    """A signed URL, taken apart once."""

    scheme: str
    host: str
    path: str

    @classmethod
    def of(cls, url: str) -> "Target":
        parts = urlsplit(url)
        return cls(parts.scheme, parts.netloc, f"{parts.path}?{parts.query}")

    def __repr__(self) -> str:
        return f"Target({self.host!r})"


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


def range_header(offset: int | None, size: int) -> str:
    """Without an `offset`, asks for the end of the file."""
    return f"bytes=-{size}" if offset is None else f"bytes={offset}-{offset + size - 1}"


def to_piece(reply: Reply, offset: int | None, size: int) -> Piece:
    """Check that a reply with status 200, 206 or 416 holds the range that was asked for."""
    if reply.status == 416:  # The range starts past the end; for a tail, the file is empty.
        return Piece(b"", offset or 0, 0 if offset is None else None, None)
    first, total = 0, len(reply.body)
    if reply.status == 206:
        span, _, whole = reply.headers["content-range"].removeprefix("bytes ").partition("/")
        first, total = int(span.partition("-")[0]), int(whole)
    start = max(0, total - size) if offset is None else offset
    data = reply.body[start - first : start - first + size]
    if first > start or len(data) != max(0, min(size, total - start)):
        raise TransientError("the reply did not hold the bytes that were asked for", answered=True)
    tag = reply.headers.get("etag")
    return Piece(data, start, total, tag and f"{total}:{tag.lower()}")


class _Link:
    """One connection. http.client would spend more on a reply's headers than on its body."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._incoming = connected, connected.makefile("rb")
        self.reusable = False

    def exchange(self, request: bytes) -> Reply:
        self.reusable = False
        self._socket.sendall(request)
        head = self._read_head()
        if not (found := _STATUS.match(head)):
            raise TransientError("the reply was not HTTP")
        status, headers = int(found[1]), dict(_HEADER.findall(head.decode("latin-1").lower()))
        length = headers.get("content-length", "").strip()
        if "transfer-encoding" in headers or not length.isdecimal() or status < 200:
            return Reply(status if status >= 400 else _UNREAD, headers, b"")
        body = self._incoming.read(int(length))
        if len(body) < int(length):
            raise TransientError("the connection was cut in mid-reply", answered=True)
        self.reusable = head.startswith(b"HTTP/1.1") and headers.get("connection") != "close"
        return Reply(status, headers, body)

    def _read_head(self) -> bytes:
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            more = self._incoming.peek()
            if not more or len(head) > _MOST_HEAD_BYTES:
                raise ConnectionError("the connection was closed without a reply")
            end = (head + more).find(b"\r\n\r\n")
            head += self._incoming.read(len(more) if end < 0 else end + 4 - len(head))
        return head

    def close(self) -> None:
        self._incoming.close()
        self._socket.close()


class Connections:
    """Lends each request an idle connection or a new one, so any number can be in flight."""

    def __init__(
        self, connect_timeout: float | None, read_timeout: float | None, certificates: str | None
    ) -> None:
        self._certificates = certificates
        self._connect_timeout, self._read_timeout = connect_timeout, read_timeout
        self._idle: dict[tuple[str, str], list[_Link]] = {}
        weakref.finalize(self, _close_all, self._idle).atexit = False

    def close(self) -> None:
        _close_all(self._idle)

    def get(self, target: Target, byte_range: str) -> Reply:
        idle = self._idle.setdefault(target[:2], [])
        request = (
            f"GET {target.path} HTTP/1.1\r\nHost: {target.host}\r\nRange: {byte_range}\r\n\r\n"
        )
        try:
            used = idle.pop()
        except IndexError:
            pass
        else:
            try:
                return self._exchange(used, request.encode(), idle)
            except (ConnectionError, ssl.SSLEOFError):
                pass  # Servers close connections that lie idle.
        return self._exchange(self._connect(target), request.encode(), idle)

    def _connect(self, target: Target) -> _Link:
        host, timeout = target.host, self._connect_timeout
        connection = (
            http.client.HTTPSConnection(host, timeout=timeout, context=_tls(self._certificates))
            if target.scheme == "https"
            else http.client.HTTPConnection(host, timeout=timeout)
        )
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        connection.sock.settimeout(self._read_timeout)
        return _Link(connection.sock)

    def _exchange(self, link: _Link, request: bytes, idle: list[_Link]) -> Reply:
        try:
            return link.exchange(request)
        finally:
            if link.reusable and len(idle) < _MOST_IDLE:
                idle.append(link)
            else:
                link.close()


@functools.cache
def _tls(certificates: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=certificates)


def _close_all(idle: dict[tuple[str, str], list[_Link]]) -> None:
    for links in idle.values():
        while links:
            links.pop().close()
