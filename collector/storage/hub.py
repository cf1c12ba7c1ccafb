"""The Hugging Face Hub, whose API takes only some 500 calls in five minutes.

So the API is asked only for listings and commits. Files are read by ranges: their ends from the
Hub's download address, and everything else from the storage that this address redirects to.
"""

import contextlib
import os
import posixpath
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from collector._args import counted
from collector._optional import require
from collector._redaction import describe
from collector.storage.folder import Pin
from collector.storage.ranges import Reply, range_header, to_piece
from collector.storage.remote_file import Piece
from collector.storage.retries import RefusalError
from collector.storage.store import (
    TRANSIENT_STATUSES,
    Attempt,
    FsspecStore,
    Listing,
    as_transient,
    status_of,
)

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
        self._api = self._hub.HfApi(endpoint=fs.endpoint, token=fs.token)

    def _resolve(self, path: str) -> Any:
        with self._lock:
            try:
                return self._fs.resolve_path(path)
            except FileNotFoundError:
                self._fs.invalidate_cache()  # The repository may yet be made.
                raise FileNotFoundError(
                    "the repository is private (pass a token), or it or its revision does not exist"
                ) from None

    def listing(self, path: str, attempt: Attempt) -> Listing:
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
        names = {"filename": place.path_in_repo, "endpoint": self._fs.endpoint}
        return str(self._hub.hf_hub_url(**_repository(place), **names))

    def _locate(self, path: str) -> str:
        """Where the Hub redirects to for a file, or its own address if it does not."""
        response = self._request("HEAD", self._url(path), {})
        if response.status_code in TRANSIENT_STATUSES:  # That is no sign that it never redirects.
            self._utils.hf_raise_for_status(response)
        location = str(response.url)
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

    def pin(self, path: str) -> Pin | None:
        """The start of `path` that names the repository, and the one for its newest commit."""
        place = self._resolve(path)
        with _translating():
            commit = self._api.repo_info(**_repository(place), expand=["sha"]).sha
        kind = self._hub.constants.REPO_TYPES_URL_PREFIXES.get(place.repo_type, "")
        start = path.removesuffix(place.path_in_repo).rstrip("/")
        return (start, f"{kind}{place.repo_id}@{commit}") if commit else None

    def addition(self, path: str, content: bytes | str) -> Any:
        """For `upload` and `commit`: a file with these bytes, or with those at this local path."""
        return self._hub.CommitOperationAdd(self._resolve(path).path_in_repo, content)

    def upload(self, additions: Mapping[str, Any]) -> set[str]:
        """Send files ahead of their commit. Returns the paths of those that the Hub took so."""
        place = self._resolve(next(iter(additions)))
        with _translating():
            self._api.preupload_lfs_files(**_repository(place), additions=additions.values())
        return {path for path, addition in additions.items() if not addition.path_or_fileobj}

    def commit(self, changes: Mapping[str, Any]) -> None:
        """Make one commit of an `addition` for each path, or None to delete it if it is there."""
        deleted = {path for path, change in changes.items() if change is None}
        # One missing file would fail the whole commit, also if only a reply was lost.
        there = {
            f"{folder}/{name}"
            for folder in {posixpath.dirname(path) for path in deleted}
            for name in self.entries(folder)
        }
        operations = [change for change in changes.values() if change is not None] + [
            self._hub.CommitOperationDelete(self._resolve(path).path_in_repo)
            for path in deleted & there
        ]
        for path in changes:
            self._forget(path)
        if operations:
            place = self._resolve(next(iter(changes)))
            message = f"Change {counted(len(operations), 'file')} with collector"
            with _translating():
                self._api.create_commit(
                    **_repository(place), operations=operations, commit_message=message
                )

    def entries(self, path: str) -> set[str]:
        """The names in a folder, which need not exist."""
        place = self._resolve(path)
        try:
            return {posixpath.basename(item["name"]) for item in self._list(place.unresolve())}
        except FileNotFoundError:
            return set()

    def tag(self, path: str, name: str) -> None:
        """Tag the branch of `path`, if that is the root. Only the main one takes another's tag."""
        place = self._resolve(path)
        if place.path_in_repo:
            return
        if place.revision == self._hub.constants.DEFAULT_REVISION:
            with contextlib.suppress(FileNotFoundError), _translating():
                self._api.delete_tag(place.repo_id, repo_type=place.repo_type, tag=name)
        with _translating():
            self._api.create_tag(**_repository(place), tag=name, exist_ok=True)


def _repository(place: Any) -> dict[str, str]:
    return {"repo_id": place.repo_id, "repo_type": place.repo_type, "revision": place.revision}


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
