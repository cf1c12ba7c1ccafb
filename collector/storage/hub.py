"""The Hugging Face Hub, whose API takes only some 500 calls in five minutes.

So the API is asked only for listings and commits. Files are read by ranges: their ends from the
Hub's download address, and everything else from the storage that this address redirects to.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from collector._optional import require
from collector._redaction import describe
from collector.storage.ranges import Reply, range_header, to_piece
from collector.storage.remote_file import Piece
from collector.storage.retries import RefusalError
from collector.storage.store import Attempt, FsspecStore, as_transient, status_of

_MOST_LOCATIONS = 2**15
#: By process, endpoint and token. fsspec makes one for each thread, and each asks for the repo.
_filesystems: dict[tuple[int, str, Any], tuple[Any, threading.Lock]] = {}


class HubStore(FsspecStore):
    def __init__(self, fs: Any) -> None:
        key = os.getpid(), fs.endpoint, fs.token
        fs, self._lock = _filesystems.setdefault(key, (fs, threading.Lock()))
        super().__init__(fs)
        self._hub = require("huggingface_hub", purpose="An hf:// URL")
        self._utils = require("huggingface_hub.utils", purpose="An hf:// URL")
        #: The size and the hash of each file when it was last listed.
        self._listed: dict[str, tuple[int, str | None]] = {}
        self._locations: dict[str, str] = {}
        self._created: set[str] = set()

    def _resolve(self, path: str) -> Any:
        with self._lock:
            try:
                return self._fs.resolve_path(path)
            except FileNotFoundError:
                self._fs.invalidate_cache()  # The repository may yet be made.
                raise FileNotFoundError(
                    "the repository is private (pass a token), or it or its revision does not exist"
                ) from None

    def listing(self, path: str, attempt: Attempt) -> tuple[list[str], list[str]]:
        return super().listing(attempt(lambda: self._resolve(path)).unresolve(), attempt)

    def _list(self, path: str) -> Any:
        try:
            with _translating():
                found = self._fs.ls(path, detail=True, refresh=True)
        except FileNotFoundError:
            if path in self._created:  # A repository has no empty folders.
                return []
            raise
        for item in found:
            self._listed[item["name"]] = item["size"], item.get("blob_id") or item.get("xet_hash")
        return found

    def is_file(self, path: str) -> bool:
        try:
            self._get(self._url(path), path, 0, 1)
        except FileNotFoundError:
            return False
        return True

    def tail(self, path: str, size: int) -> Piece:
        url, total = self._url(path), self._listed.get(path, (0, None))[0]
        self._locations.pop(path, None)
        piece = self._get(url, path, max(0, total - size), min(size, total) or size)
        if piece.total is None:  # The file is empty, or shorter than it was listed.
            piece = self._get(url, path, 0, size) if total else piece
        total = piece.total or 0
        if (piece.offset, len(piece.data)) != (max(0, total - size), min(size, total)):
            piece = self._get(url, path, max(0, total - size), min(size, total) or 1)
        return piece._replace(total=total)

    def read(self, path: str, offset: int, size: int) -> Piece:
        known = self._locations.get(path)
        location = known or self._locate(path)
        try:
            return self._get(location, path, offset, size)
        except OSError as error:
            if as_transient(error) or location == (url := self._url(path)):
                raise
        # An old location has expired. If a new one is refused, the Hub must redirect every read.
        self._locations[path] = "" if known else url
        return self._get(url, path, offset, size)

    def _url(self, path: str) -> str:
        place = self._resolve(path)
        if not hasattr(place, "repo_id"):  # a bucket
            return str(self._fs.url(path))
        names = {"repo_type": place.repo_type, "revision": place.revision}
        endpoint = self._fs.endpoint
        return str(
            self._hub.hf_hub_url(place.repo_id, place.path_in_repo, endpoint=endpoint, **names)
        )

    def _locate(self, path: str) -> str:
        """Where the Hub redirects to for a file, or its own address if it does not."""
        location = str(self._request("HEAD", self._url(path), {}).url)
        if len(self._locations) >= _MOST_LOCATIONS:
            self._locations.clear()
        self._locations[path] = location
        return location

    def _request(self, method: str, url: str, headers: dict[str, str]) -> Any:
        headers = {**headers, "Accept-Encoding": "identity"}
        if url.startswith(f"{self._fs.endpoint}/"):  # No other host gets the token.
            headers |= self._utils.build_hf_headers(token=self._fs.token)
        timeout = self._hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        return self._utils.get_session().request(method, url, headers=headers, timeout=timeout)

    def _get(self, url: str, path: str, offset: int, size: int) -> Piece:
        response = self._request("GET", url, {"Range": range_header(offset, size)})
        if response.status_code != 416:
            with _translating():
                self._utils.hf_raise_for_status(response)
        reply = Reply(response.status_code, response.headers, response.content)
        piece = to_piece(reply, offset, size)
        total, digest = self._listed.get(path, (None, None))
        if piece.version is None and digest and total == piece.total:
            return piece._replace(version=f"{total}:{digest}")
        return piece

    def _upload(self, spool: str, path: str) -> None:
        self._forget(path)
        with _translating():
            self._fs.put_file(spool, path)

    def remove(self, path: str) -> None:
        self._forget(path)
        with _translating():
            self._fs.rm_file(path)

    def _forget(self, path: str) -> None:
        self._listed.pop(path, None)
        self._locations.pop(path, None)

    def create(self, path: str) -> None:
        """A folder needs no making, and a repository is never made."""
        self._created.add(self._resolve(path).unresolve())


@contextlib.contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        status = status_of(error)
        if status == 404:
            raise FileNotFoundError("it does not exist") from None
        if status in (401, 403):
            raise PermissionError(describe(error)) from None
        if status in (409, 412):  # Another commit came between.
            raise RefusalError(f"the server replied with status {status}") from None
        raise
