"""A folder behind an fsspec URL."""

import contextlib
import copy
import errno
import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import parse_qsl, unquote

import fsspec

from collector import _args, _fork
from collector import _redaction as redaction
from collector._optional import require
from collector._types import StorageOptions
from collector.errors import (
    CollectorError,
    MissingDependencyError,
    NotFoundError,
    StorageError,
    UsageError,
)
from collector.storage.disk_cache import PAGE_BYTES, SET_BYTES, DiskCache
from collector.storage.folder import Buffer, Folder, as_pieces
from collector.storage.hub import HubStore
from collector.storage.remote_file import Piece, Pieces, RemoteFile, garbage_guard, opening
from collector.storage.retries import RefusalError, Retrier, TransientError
from collector.storage.s3 import S3Store
from collector.storage.store import FsspecStore, Listing, Store, as_transient
from collector.storage.versions import Versions

Result = TypeVar("Result")

DEFAULT_DISK_CACHE_BYTES = 2**33
DEFAULT_CONCURRENCY = 48
#: How long readers wait for a server. Writers wait for good, since giving up would lose episodes.
READ_PATIENCE = 60.0
#: How long readers wait in all where the server says when to come back, as at a rate limit.
ASKED_PATIENCE = 3600.0
#: How long anyone waits for a server that has never replied, whose address may just be wrong.
FIRST_PATIENCE = 4.0
_S3 = ("s3://", "s3a://")
_S3_KEYS = ("key", "secret", "token")
#: Longer reads are passes over a file, which would only push windows out of the disk cache.
_MOST_CACHED = 2**25


class _Server:
    """What a folder and its children share. The connection is made anew in each process."""

    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        if not isinstance(storage_options, Mapping | None):
            kind = type(storage_options).__name__
            raise UsageError(f"storage_options must be a dict, got a {kind}.")
        shown, user, self.query = redaction.split_url(url)
        self.shown = shown.rstrip("/") if shown.partition("://")[2].strip("/") else shown
        self.options = options = dict(storage_options or {})
        self.is_s3 = url.startswith(_S3) and "::" not in url.partition("arn:")[0]
        self.url = self.shown if self.is_s3 else url.removesuffix(self.query)
        self.user = user
        if self.is_s3:
            self._move_s3_keys_to_options()
        if self.query and not url.startswith(("http://", "https://")):
            raise UsageError(
                f"The URL of {self.shown} has a query (after a ?), which only http:// and https:// "
                f"URLs take. Pass settings and keys in storage_options, or with --storage-option."
            )
        concurrency = options.pop("concurrency", DEFAULT_CONCURRENCY)
        self.concurrency = _args.whole_number("The storage option concurrency", concurrency, 2)
        self.patience = _seconds(options.pop("retry_seconds", None))
        self.cache = _disk_cache(options)
        self.fetches = 0
        self._begin(answered=False)

    def _move_s3_keys_to_options(self) -> None:
        options = self.options
        if not self.shown.partition("://")[2]:
            raise UsageError(f"{self.shown} names no bucket. Expected s3://BUCKET/FOLDER.")
        for name, value in zip(_S3_KEYS, self.user.split(":", 2), strict=False):
            if value:
                options.setdefault(name, unquote(value))
        # The command line makes a number of a key that is all digits.
        options.update({name: str(options[name]) for name in _S3_KEYS if options.get(name)})

    def _begin(self, answered: bool) -> None:
        names = self.user.split(":", 2)
        values = [value for _, value in parse_qsl(self.query[1:]) if len(value) > 7]
        redaction.remember(*names, *map(unquote, names), *values, options=self.options)
        self.retrier = Retrier(self.shown)
        self.retrier.answered = answered
        self._inherited: list[object] = []
        self._connection: tuple[Store, str] | None = None
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self._inherited.append(self._connection)  # Freeing it could close the parent's sockets.
        self._connection, self._lock = None, threading.Lock()

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        state = {k: v for k, v in vars(self).items() if k[0] != "_" and k != "retrier"}
        return state, self.retrier.answered

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        vars(self).update(state[0])
        self._begin(answered=state[1])

    def connect(self) -> tuple[Store, str]:
        """The store, and the folder's path in it."""
        if self._connection is None:
            with self._lock:
                if self._connection is None:
                    self._connection = self._connect()
        return self._connection

    def _connect(self) -> tuple[Store, str]:
        if self.is_s3:
            return S3Store(self.options, self.retrier), self.url.partition("://")[2]
        fs, root = self.filesystem()
        if fs.protocol == "hf":
            return HubStore(fs), root.rstrip("/")
        return FsspecStore(fs, self.query), root.rstrip("/")

    def filesystem(self) -> tuple[Any, str]:
        if self.is_s3:
            require("s3fs", purpose="An s3:// URL")
        try:
            found: tuple[Any, str] = fsspec.core.url_to_fs(self.url, **self.options)
            redaction.filter_logs()
            return found
        except ImportError as error:
            failure: CollectorError = MissingDependencyError(
                f"Cannot open {self.shown}: {redaction.describe(error)}."
            )
        except (TypeError, ValueError) as error:
            failure = UsageError(
                f"Cannot open {self.shown}: {redaction.describe(error)}. Check the URL and "
                f"storage_options."
            )
        raise failure


def _seconds(value: Any) -> float | None:
    return None if value is None else _args.number("The storage option retry_seconds", value)


def _disk_cache(options: dict[str, Any]) -> DiskCache | None:
    folder, limit = options.pop("disk_cache", None), options.pop("disk_cache_bytes", None)
    if folder is None and limit is None:
        return None
    if not isinstance(folder, str | os.PathLike) or not folder or "://" in os.fsdecode(folder):
        raise UsageError("The storage option disk_cache must name a folder on a local disk.")
    limit = DEFAULT_DISK_CACHE_BYTES if limit is None else limit
    limit = _args.whole_number("The storage option disk_cache_bytes", limit, SET_BYTES)
    return DiskCache(os.path.abspath(os.path.expanduser(os.fsdecode(folder))), limit)


def filesystem(url: str, storage_options: StorageOptions = None) -> tuple[Any, str]:
    """Return a stock fsspec filesystem and the URL's path in it, without this library's options."""
    server = _Server(url, storage_options)
    fs, path = server.filesystem()
    return fs, path + server.query


class RemoteFolder(Folder):
    """Retries what may work later, and raises errors that hold no key, nor any error that does.

    A prefix of a bucket is an empty folder until it holds something. These `storage_options` are
    its own, and do not reach fsspec: `concurrency`, `retry_seconds`, `disk_cache` and
    `disk_cache_bytes`. A pickle holds the options, keys included.
    """

    tail_bytes = 2**17

    def __init__(self, url: str, options: StorageOptions = None) -> None:
        self._server = _Server(url, options)
        self.path, self.concurrency = self._server.shown, self._server.concurrency
        self._below = ""
        self._writing = False
        #: What each file was when its tail was read. Only that is looked up in the disk cache.
        self._versions: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_versions": {}}

    @property
    def identity(self) -> str:
        """The user part and the query, which `path` leaves out, may choose the place too."""
        server = self._server
        return self.path if server.is_s3 else f"{server.url}{self._below}{server.query}"

    @property
    def fetches(self) -> int:
        return self._server.fetches

    def child(self, name: str) -> "RemoteFolder":
        child = copy.copy(self)
        child.path, child._below = self.where(name), f"{self._below}/{name}"
        return child

    def names(self) -> list[str]:
        return [name for names in self._list() for name in names]

    def subfolders(self) -> list[str]:
        return self._list()[1]

    def _list(self) -> Listing:
        store, path = self._find_to_read("")
        found = store.listing(path, lambda request: self._attempt("list", "", request))
        if self.versions is not None:
            for name, version in found[0].items():
                if version:
                    self.versions.seen.setdefault(self.where(name), version)
        return found

    def watched(self) -> "RemoteFolder":
        folder = copy.copy(self)
        folder.versions = Versions()
        return folder

    def _checked(self, name: str, piece: Piece) -> Piece:
        if self.versions is not None and piece.version:
            where = self.where(name)
            first = self.versions.seen.get(where, piece.version)
            # A server may spell a version in one way in a listing, and in another in a reply.
            if first != piece.version and self._list()[0].get(name) == first:
                self.versions.seen[where] = piece.version
            self.versions.check(where, piece.version)
        return piece

    def is_file(self, name: str) -> bool:
        store, path = self._find_to_read(name)
        return self._attempt("find", name, lambda: store.is_file(path))

    def tail(self, name: str, size: int) -> tuple[bytes, int]:
        piece = self._tail(name, max(size, 1))
        if opening.files is not None:
            opening.files[self, name] = self._pieces(name, piece)
        return piece.data if size else b"", piece.total or 0

    def _tail(self, name: str, size: int) -> Piece:
        store, path = self._find_to_read(name)
        piece = self._checked(name, self._attempt("read", name, lambda: store.tail(path, size)))
        if self._server.cache is not None:
            self._versions[name] = piece.version or ""
        return piece

    def read(self, name: str, offset: int, size: int) -> bytes:
        if size <= 0:
            return b""
        if opening.files and (pieces := opening.files.get((self, name))):
            return pieces.read(offset, size)
        cache = self._server.cache
        if cache is not None and size <= _MOST_CACHED and (version := self._versions.get(name)):
            return self._read_through(cache, version, name, offset, size)
        return self._fetch(name, offset, size).data

    def _read_through(
        self, cache: DiskCache, version: str, name: str, offset: int, size: int
    ) -> bytes:
        """Fetch the pages that the cache lacks, in one request."""
        key = f"{self.identity}/{name}:{version}"
        end = min(offset + size, int(version.split(":")[0]))
        if end <= offset:
            return b""
        numbers = range(offset // PAGE_BYTES, (end - 1) // PAGE_BYTES + 1)
        pages: list[Any] = cache.get(key, numbers)
        if missing := [index for index, page in enumerate(pages) if page is None]:
            first, count = missing[0], missing[-1] - missing[0] + 1
            piece = self._fetch(name, numbers[first] * PAGE_BYTES, count * PAGE_BYTES)
            if (piece.version or self._tail(name, 1).version) != version:
                self._versions.pop(name, None)  # The file was replaced.
                return self._fetch(name, offset, size).data
            view = memoryview(piece.data)
            for index in missing:
                pages[index] = view[(index - first) * PAGE_BYTES :][:PAGE_BYTES]
            cache.put(key, [(numbers[index], pages[index]) for index in missing])
        pages[-1] = memoryview(pages[-1])[: end - numbers[-1] * PAGE_BYTES]
        pages[0] = memoryview(pages[0])[offset % PAGE_BYTES :]
        return b"".join(pages)

    def _fetch(self, name: str, offset: int, size: int) -> Piece:
        self._server.fetches += 1
        store, path = self._find_to_read(name)
        piece = self._attempt("read", name, lambda: store.read(path, offset, size))
        return self._checked(name, piece)

    def open(self, name: str) -> BinaryIO:
        """Never reads from the disk cache, so `verify` sees what the server holds."""
        pieces = (opening.files or {}).get((self, name))
        pieces = pieces or self._pieces(name, self._tail(name, self.tail_bytes))
        return cast(BinaryIO, RemoteFile(pieces, self.where(name)))

    def _pieces(self, name: str, tail: Piece) -> Pieces:
        return Pieces(lambda offset, size: self._fetch(name, offset, size), tail)

    def publish(self, name: str, data: Buffer | Iterable[Buffer]) -> None:
        self._writing = True
        store, path = self._find(name)
        self._versions.pop(name, None)
        store.put(path, as_pieces(data), lambda request: self._attempt("write", name, request))

    def remove(self, name: str) -> None:
        store, path = self._find(name)
        self._versions.pop(name, None)
        with contextlib.suppress(NotFoundError):
            self._attempt("delete", name, lambda: store.remove(path))

    def create(self) -> None:
        self._writing = True
        store, path = self._find("")
        self._attempt("write to", "", lambda: store.create(path))

    def _find(self, name: str) -> tuple[Store, str]:
        server = self._server
        store, root = server._connection or self._attempt("open", "", server.connect, plain=True)
        return store, f"{root}{self._below}/{name}" if name else root + self._below

    def _find_to_read(self, name: str) -> tuple[Store, str]:
        return self._find(name)

    def _patience(self, asked: bool) -> float:
        if self._server.patience is not None:
            return self._server.patience
        if not self._server.retrier.answered:
            return FIRST_PATIENCE
        return math.inf if self._writing else ASKED_PATIENCE if asked else READ_PATIENCE

    def _attempt(
        self, verb: str, name: str, request: Callable[[], Result], *, plain: bool = False
    ) -> Result:
        """Run a request; unless it is `plain`, again for as long as its failure may pass."""

        def once() -> Result:
            try:
                return garbage_guard.run(request)
            except CollectorError:
                raise
            except Exception as error:
                transient = as_transient(error)
                if transient is None:
                    raise
            raise transient

        try:
            return once() if plain else self._server.retrier.run(once, self._patience)
        except (CollectorError, MemoryError):
            raise
        except Exception as error:
            failure = _failure(f"Cannot {verb} {self.where(name) if name else self.path}", error)
        raise failure  # Outside the handler, so that the library's error is not even its context.


def _failure(what: str, error: Exception) -> CollectorError:
    reason, kind = redaction.describe(error), type(error).__name__
    if isinstance(error, FileNotFoundError):
        reason = reason if reason.endswith("does not exist") else "it does not exist"
        missing = NotFoundError(f"{what}: {reason}. Check the URL.")
        missing.errno = errno.ENOENT
        return missing
    if isinstance(error, RefusalError):
        return StorageError(f"{what}: {reason}. The server keeps refusing this request.")
    if isinstance(error, TransientError):
        advice = "Try again then" if error.wait else "Check the endpoint and the network"
        return StorageError(
            f"{what}: {reason}. {advice}; the storage option retry_seconds says how long to keep "
            f"trying."
        )
    if isinstance(error, PermissionError) or "Credentials" in kind:
        return StorageError(f"{what}: {reason}. Check the keys, and what they are allowed to do.")
    if isinstance(error, NotImplementedError):
        return StorageError(f"{what}: this kind of URL does not support that. Use another place.")
    if isinstance(error, TypeError | ValueError | KeyError) or kind == "ParamValidationError":
        return UsageError(f"{what}: {reason}. Check the URL and storage_options.")
    return StorageError(f"{what}: {reason}.")
