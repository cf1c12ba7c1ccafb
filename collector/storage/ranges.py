"""Range requests for signed URLs, over connections that stay open.

An S3 client spends several times the CPU on a request that decoding its window takes, all of it on
one thread. So the client only signs, once for many reads of a shard, and this module fetches.
"""

import functools
import io
import re
import socket
import ssl
import weakref
from collections.abc import Mapping
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection, IncompleteRead
from typing import NamedTuple, cast
from urllib.parse import urlsplit

from collector.storage.remote_file import Piece
from collector.storage.retries import TransientError

_MOST_IDLE = 256
_HEAD = re.compile(rb"HTTP/1\.1 ([2-5]\d\d)[^\r]*((?:\r\n[^\r]+)*)\r\n\r\n")
_HEADER = re.compile(r"\n([^:\r]+):[ \t]*([^\r]*)")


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
    """One connection. It reads the usual reply itself, and leaves any other to `http.client`.

    That parses headers as those of an email, which adds a seventh or more to a window's CPU time.
    """

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._incoming = connected, connected.makefile("rb")
        self.reusable = False

    def exchange(self, request: bytes) -> Reply:
        self.reusable = False
        self._socket.sendall(request)
        head = _HEAD.match(self._incoming.peek())
        headers = dict(_HEADER.findall(head[2].decode("latin-1").lower())) if head else {}
        length = headers.get("content-length", "")
        if head is None or not length.isdecimal() or "transfer-encoding" in headers:
            return self._unusual_reply()
        self._incoming.read(head.end())
        if len(body := self._incoming.read(int(length))) < int(length):
            raise IncompleteRead(b"")
        self.reusable = headers.get("connection") != "close"
        return Reply(int(head[1]), headers, body)

    def _unusual_reply(self) -> Reply:
        with HTTPResponse(cast(socket.socket, self)) as response:
            response.begin()
            headers = {name.lower(): value for name, value in response.getheaders()}
            return Reply(response.status, headers, response.read())

    def makefile(self, mode: str) -> io.BufferedReader:
        """All that HTTPResponse asks of a socket."""
        return self._incoming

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
        lines = f"GET {target.path} HTTP/1.1\r\nHost: {target.host}\r\nRange: {byte_range}\r\n\r\n"
        request = lines.encode()
        try:
            used = idle.pop()
        except IndexError:
            pass
        else:
            try:
                return _exchange(used, request, idle)
            except (ConnectionError, ssl.SSLEOFError):
                pass  # Servers close idle connections.
        return _exchange(self._connect(target), request, idle)

    def _connect(self, target: Target) -> _Link:
        host, timeout = target.host, self._connect_timeout
        connection = (
            HTTPSConnection(host, timeout=timeout, context=_tls(self._certificates))
            if target.scheme == "https"
            else HTTPConnection(host, timeout=timeout)
        )
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        connection.sock.settimeout(self._read_timeout)
        return _Link(connection.sock)


def _exchange(link: _Link, request: bytes, idle: list[_Link]) -> Reply:
    """Send one request, and add the connection to `idle` if it can take another."""
    try:
        return link.exchange(request)
    except IncompleteRead:
        raise TransientError("the connection was cut in mid-reply", answered=True) from None
    finally:
        if link.reusable and len(idle) < _MOST_IDLE:
            idle.append(link)
        else:
            link.close()


@functools.cache
def _tls(certificates: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=certificates)


def _close_all(idle: dict[tuple[str, str], list[_Link]]) -> None:
    for connections in idle.values():
        while connections:
            connections.pop().close()
