"""What a remote folder asks of its server, and the way to ask any fsspec filesystem."""

import contextlib
import errno
import os
import posixpath
import socket
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from collector._redaction import describe
from collector.storage.folder import Buffer
from collector.storage.local import TEMPORARY_SUFFIX
from collector.storage.remote_file import Piece
from collector.storage.retries import TransientError, asked_wait

#: Runs one request, again while it fails transiently, and turns its failure into a StorageError.
Attempt = Callable[[Callable[[], Any]], Any]
#: The names of the files, each with its version as a `Piece` has it, and those of the subfolders.
Listing = tuple[dict[str, str | None], list[str]]

TRANSIENT_STATUSES = frozenset({408, 429, *range(500, 600)} - {501, 505})
_NETWORK_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL)
#: Recognised by name, since their libraries are optional.
_NETWORK_ERRORS = frozenset(
    {
        *("ConnectionError", "TimeoutError", "IncompleteRead", "BadStatusLine", "SSLEOFError"),
        *("ClientConnectionError", "ClientPayloadError", "FSTimeoutError"),  # aiohttp, fsspec
        *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
        "CredentialRetrievalError",  # botocore, when the service that renews keys is away
        *("ServiceRequestError", "ServiceResponseError"),  # Azure
        *("NetworkError", "TimeoutException", "RemoteProtocolError"),  # httpx
        *("Timeout", "ChunkedEncodingError"),  # requests
    }
)
#: Here an upload is atomic, and a folder is nothing but the start of its files' names.
_OBJECT_STORES = frozenset({"s3", "gs", "gcs", "abfs", "az", "oss", "oci", "hf"})


class Store(ABC):
    """Each method but `put` is one attempt, which raises whatever its library raises."""

    @abstractmethod
    def listing(self, path: str, attempt: Attempt) -> Listing: ...

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def tail(self, path: str, size: int) -> Piece:
        """The end of a file, with its total size."""

    @abstractmethod
    def read(self, path: str, offset: int, size: int) -> Piece: ...

    @abstractmethod
    def put(self, path: str, pieces: Iterable[Buffer], attempt: Attempt) -> None:
        """Store a file whole or not at all. An error of `pieces` passes through."""

    @abstractmethod
    def remove(self, path: str) -> None: ...

    @abstractmethod
    def create(self, path: str) -> None: ...


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, wherever its library keeps it."""
    found = [getattr(error, name, None) for name in ("status", "status_code", "code")]
    found.append(getattr(getattr(error, "response", None), "status_code", None))
    return next((status for status in found if isinstance(status, int)), None)


def as_transient(error: BaseException) -> TransientError | None:
    """Tell timeouts, cut connections and busy servers from failures that would only repeat."""
    if isinstance(error, TransientError):
        return error
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return None
    for cause in causes(error):
        if (status := status_of(cause)) in TRANSIENT_STATUSES:
            headers = getattr(getattr(cause, "response", cause), "headers", None)
            wait = asked_wait(headers or {})
            return TransientError(
                f"the server replied with status {status}", answered=True, wait=wait
            )
        if (
            isinstance(cause, socket.gaierror)
            or getattr(cause, "errno", None) in _NETWORK_ERRNOS
            or any(kind.__name__ in _NETWORK_ERRORS for kind in type(cause).__mro__)
        ):
            return TransientError(describe(cause))
    return None


@contextlib.contextmanager
def spooled(pieces: Iterable[Buffer]) -> Iterator[str]:
    """The path of a temporary file that holds the pieces, so that an upload can be repeated."""
    with tempfile.TemporaryDirectory(prefix="collector-") as folder:
        with open(spool := os.path.join(folder, "upload"), "wb") as file:
            file.writelines(pieces)
        yield spool


def _version(info: Any) -> str | None:
    stamps = [info[key] for key in ("ETag", "etag", "generation", "mtime") if info.get(key)]
    return f"{info['size']}:{stamps}" if stamps else None


class FsspecStore(Store):
    """Any filesystem, through the calls that all of them have. `query` ends every path."""

    def __init__(self, fs: Any, query: str = "") -> None:
        self._fs, self._query = fs, query
        protocols = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
        self._flat = bool(protocols & _OBJECT_STORES)

    def listing(self, path: str, attempt: Attempt) -> Listing:
        files: dict[str, str | None] = {}
        folders: list[str] = []
        for item in attempt(lambda: self._list(path)):
            listed = item["name"].removesuffix(self._query).rstrip("/")
            if listed.strip("/") == path.strip("/"):
                continue
            if item["type"] == "directory":
                folders.append(posixpath.basename(listed))
            else:
                files[posixpath.basename(listed)] = _version(item)
        return files, folders

    def _list(self, path: str) -> Any:
        self._fs.invalidate_cache()
        try:
            return self._fs.ls(path + self._query, detail=True)
        except FileNotFoundError:
            if self._flat and self._fs.exists(path.partition("/")[0]):
                return []
            raise

    def is_file(self, path: str) -> bool:
        self._fs.invalidate_cache()
        try:  # fsspec's `isfile` says no to any failure, an outage included.
            return bool(self._fs.info(path + self._query)["type"] == "file")
        except Exception as error:
            if as_transient(error) is None:
                return False
            raise

    def tail(self, path: str, size: int) -> Piece:
        self._fs.invalidate_cache()
        info = self._fs.info(path + self._query)
        total = info["size"]
        if total is None or info["type"] == "directory":
            raise OSError("it is a folder, or the server does not tell its size")
        offset = max(0, total - size)
        data = self.read(path, offset, total - offset).data if total else b""
        return Piece(data, offset, total, _version(info))

    def read(self, path: str, offset: int, size: int) -> Piece:
        data = bytes(self._fs.cat_file(path + self._query, start=offset, end=offset + size))
        if len(data) > size:
            raise OSError("the server does not serve byte ranges")
        return Piece(data, offset, None, None)

    def put(self, path: str, pieces: Iterable[Buffer], attempt: Attempt) -> None:
        with spooled(pieces) as spool:
            attempt(lambda: self._upload(spool, path))

    def _upload(self, spool: str, path: str) -> None:
        if self._flat:
            self._fs.put_file(spool, path)
            return
        temporary = f"{posixpath.dirname(path)}/.{os.urandom(8).hex()}{TEMPORARY_SUFFIX}"
        try:
            self._fs.put_file(spool, temporary)
            self._fs.mv(temporary, path)
        except BaseException:
            with contextlib.suppress(Exception):
                self._fs.rm_file(temporary)
            raise

    def remove(self, path: str) -> None:
        self._fs.rm_file(path)

    def create(self, path: str) -> None:
        if self._flat:
            self._list(path)
        else:
            self._fs.makedirs(path, exist_ok=True)
