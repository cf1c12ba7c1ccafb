"""The viewer's HTTP server: loopback only, for its own page alone, and behind a token."""

import errno
import re
import secrets
import socketserver
import sys
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from typing import Any
from urllib.parse import parse_qsl

from collector.dataset.dataset import Dataset
from collector.errors import CollectorError, NotFoundError, SchemaError, UsageError
from collector.view.api import Api, Response, as_json
from collector.view.tagging import MAX_TAG_BYTES
from collector.view.text import for_page

DEFAULT_PORT = 8377
# Any port is accepted, because an SSH tunnel may end on another. The name stops DNS rebinding.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_TYPES = {
    "html": "text/html; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}
_NO_TOKEN = "Open the address that `collector view` printed. It has a new token at each start."
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Viewer(socketserver.ThreadingTCPServer):
    """Listens from the moment it is made; `serve_forever` answers.

    Port 0 is any free one, and None is `DEFAULT_PORT` unless that is taken. Without `edit`,
    nothing can be changed. Every request for data needs the `token` that `url` holds. It is no
    cookie, since a browser would also send that to other users' servers on this machine.
    """

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # There it would share a port in use.
    request_queue_size = 64

    def __init__(self, data: Dataset, port: int | None = None, *, edit: bool = False) -> None:
        if port is not None and not 0 <= port < 2**16:
            raise UsageError(f"The port must be from 0 to 65535, got {port}.")
        self.api = Api(data, edit)
        self.files = _static_files()
        self.token = secrets.token_hex(24)
        try:
            super().__init__(("127.0.0.1", DEFAULT_PORT if port is None else port), _Handler)
        except OSError as error:
            if port is not None or error.errno != errno.EADDRINUSE:
                raise UsageError(
                    f"Cannot listen on port {DEFAULT_PORT if port is None else port} "
                    f"({error.strerror}). Choose another with --port, or 0 for any free one."
                ) from error
            super().__init__(("127.0.0.1", 0), _Handler)

    @property
    def origin(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}"

    @property
    def url(self) -> str:
        """Holds the token, so no reply may repeat it."""
        return f"{self.origin}/?token={self.token}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A page cancels requests that it no longer needs, which is no error."""
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


def _static_files() -> dict[str, Response]:
    """Read the page once, so that no request leads to the file system."""
    files = {
        f"/{file.name}": Response(file.read_bytes(), _TYPES[kind])
        for file in (resources.files("collector.view") / "static").iterdir()
        if (kind := file.name.rpartition(".")[2]) in _TYPES
    }
    return files | {"/": files["/index.html"]}


class _Handler(BaseHTTPRequestHandler):
    server: Viewer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120

    def do_GET(self) -> None:
        path, _, text = self.path.partition("?")
        query = dict(parse_qsl(text))
        if "Content-Length" in self.headers or "Transfer-Encoding" in self.headers:
            self.close_connection = True  # The body is never read, and must not pass for a request.
        if not self._is_own(path):
            self._refuse(HTTPStatus.FORBIDDEN, "Open the address that `collector view` printed.")
        elif path in self.server.files:
            self._send(HTTPStatus.OK, self.server.files[path])
        elif not self._has_token(query.get("token")):
            self._refuse(HTTPStatus.UNAUTHORIZED, _NO_TOKEN)
        elif path in self.server.api.routes:
            self._answer(lambda: self.server.api.routes[path](query))
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")

    do_HEAD = do_GET

    def do_POST(self) -> None:
        """A browser sends `Origin` with every POST, and lets no other page send JSON unasked."""
        tagging, length = self.server.api.tagging, self.headers.get("Content-Length", "")
        self.close_connection = True
        if self.path != "/api/tag":
            return self._refuse(HTTPStatus.NOT_IMPLEMENTED, "Only /api/tag takes a POST.")
        if not (length.isdecimal() and len(length) < 9 and int(length) <= MAX_TAG_BYTES):
            message = f"A tag needs a Content-Length of at most {MAX_TAG_BYTES} bytes."
            return self._refuse(HTTPStatus.BAD_REQUEST, message)
        body = self.rfile.read(int(length))
        is_json = self.headers.get_content_type() == "application/json"
        if not (self._is_own(self.path) and "Origin" in self.headers and is_json):
            self._refuse(HTTPStatus.FORBIDDEN, f"Only the page at {self.server.origin} may tag.")
        elif not self._has_token():
            self._refuse(HTTPStatus.UNAUTHORIZED, _NO_TOKEN)
        elif tagging is None:
            self._refuse(HTTPStatus.FORBIDDEN, "Tagging is off. Start `collector view --edit`.")
        else:
            self._answer(lambda: as_json(tagging.apply(body)))

    def _is_own(self, path: str) -> bool:
        hosts = self.headers.get_all("Host", [])
        if len(hosts) != 1 or not _OWN_HOST.fullmatch(hosts[0]):
            return False
        if any(origin != f"http://{hosts[0]}" for origin in self.headers.get_all("Origin", [])):
            return False
        followed_link = path == "/" and self.headers.get("Sec-Fetch-Dest") == "document"
        return followed_link or self.headers.get("Sec-Fetch-Site", "none") in (
            "same-origin",
            "none",
        )

    def _has_token(self, in_query: str | None = None) -> bool:
        given = in_query or self.headers.get("Authorization", "").removeprefix("Bearer ")
        return given.isascii() and secrets.compare_digest(given, self.server.token)

    def _answer(self, make: Callable[[], Response]) -> None:
        try:
            reply = make()
        except NotFoundError as error:
            self._refuse(HTTPStatus.NOT_FOUND, str(error))
        except (UsageError, SchemaError) as error:
            self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        except (CollectorError, OSError) as error:
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
        else:
            self._send(HTTPStatus.OK, reply)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send(status, as_json({"error": for_page(message)}))

    def _send(self, status: HTTPStatus, reply: Response) -> None:
        self.send_response(status)
        self.send_header("Content-Type", reply.type)
        self.send_header("Content-Length", str(len(reply.body)))
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    def end_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def version_string(self) -> str:
        return "collector"

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: the page polls every second."""
