"""A proxy on loopback that counts, delays and spoils the requests to an S3 server."""

import contextlib
import re
import socket
import threading
import time
from typing import NamedTuple

from s3_server import options_for

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_BUSY = b"HTTP/1.1 %d Busy\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Request(NamedTuple):
    method: str
    target: str
    head: bytes

    @property
    def path(self):
        return self.target.partition("?")[0]


class Proxy:
    """`fault(request)` may return what to do to a request, in place of passing it on:

    a status to reply with; "drop" the connection; "hang"; "cut upload" or "cut reply" halfway;
    or "lose reply" after the server has acted.
    """

    def __init__(self, upstream, delay=0.0):
        self.upstream, self.delay = upstream, delay
        self.fault = lambda request: None
        self.port = 0
        self._lock = threading.Lock()
        self._sockets = set()
        self._delayed = 0
        self.reset()
        self.start()
        self.options = options_for(self.port)

    def reset(self):
        self.requests, self.received, self.most_in_flight = [], 0, 0

    def fail(self, *faults, method=None):
        """Spoil the next requests (with this method), one for each fault."""
        left = list(faults)
        self.fault = lambda r: left.pop(0) if left and method in (None, r.method) else None
        return left

    def start(self):
        self._listener = socket.create_server(("127.0.0.1", self.port), backlog=256)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()

    def stop(self):
        """Refuse new connections, and cut the open ones."""
        _shut(self._listener, *self._sockets)
        self._listener.close()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                client = listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        self._sockets.add(client)
        with (
            contextlib.suppress(OSError),
            client,
            client.makefile("rb") as incoming,
            socket.create_connection(("127.0.0.1", self.upstream)) as server,
        ):
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            state = {"fault": None}
            replies = threading.Thread(
                target=self._reply, args=(server, client, state), daemon=True
            )
            replies.start()
            try:
                while self._forward(incoming, client, server, state):
                    pass
            finally:
                _shut(client, server)
                replies.join()
        self._sockets.discard(client)

    def _forward(self, incoming, client, server, state):
        """Pass on one request; return whether the connection goes on."""
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (more := incoming.peek()):
                return False
            end = (head + more).find(b"\r\n\r\n")
            head += incoming.read(len(more) if end < 0 else end + 4 - len(head))
        request = Request(*head.decode().split(" ", 2)[:2], head)
        with self._lock:
            self.requests.append(request)
            fault = state["fault"] = self.fault(request)
            self._delayed += 1
            self.most_in_flight = max(self.most_in_flight, self._delayed)
        time.sleep(self.delay)
        with self._lock:
            self._delayed -= 1
        if isinstance(fault, int):
            client.sendall(_BUSY % fault)
        if isinstance(fault, int) or fault == "hang":
            while incoming.read1():
                pass
            return False
        if fault == "drop":
            return False
        server.sendall(head)
        left = int(found[1]) if (found := _LENGTH.search(head)) else 0
        left //= 2 if fault == "cut upload" else 1
        while left and (data := incoming.read1(min(left, 2**20))):
            server.sendall(data)
            left -= len(data)
        return not left and fault != "cut upload"

    def _reply(self, server, client, state):
        buffer = memoryview(bytearray(2**19))
        with contextlib.suppress(OSError):
            while count := server.recv_into(buffer):
                final = buffer[:12] != b"HTTP/1.1 100"
                if final and state["fault"] in ("cut reply", "lose reply"):
                    client.sendall(buffer[: count - 1 if state["fault"] == "cut reply" else 0])
                    break
                with self._lock:
                    self.received += count
                client.sendall(buffer[:count])
        _shut(client)


def _shut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
