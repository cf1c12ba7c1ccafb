"""A Hugging Face Hub on loopback with one repository, and a second host that stores its files."""

import base64
import hashlib
import json
import posixpath
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

REPO, TOKEN = "lab/runs", "hf_dummytoken0123456789"
_API = f"/api/datasets/{REPO}"
#: These go up ahead of their commit, by Git LFS, as does any file over 10 MB.
_LARGE = (".npz", ".h5", ".hdf5", ".parquet", ".mp4")


class Hub:
    """`files` is the main branch, `history` its state after each commit, and `tags` names states.

    `calls` counts requests by kind. `statuses` are replied to the next requests, and
    `commit_statuses` to the next commits: each a status, or a status and headers. "lose reply"
    makes the commit and answers 504.
    """

    def __init__(self):
        self.files, self.history, self.tags = {}, [], {}
        self.calls, self.statuses, self.commit_statuses = Counter(), [], []
        self.sent, self.signature, self.tokens_at_storage = 0, 0, 0
        self.most_files, self.blobs, self.states, self.lock = 10_000, {}, {}, threading.Lock()
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler, False) for _ in range(2)]
        for server in self._servers:
            server.hub, server.request_queue_size = self, 128
            server.server_bind()
            server.server_activate()
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.endpoint, self.storage = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)
        self.options = {"endpoint": self.endpoint, "token": TOKEN}

    def push(self, folder, prefix=""):
        """Make the main branch a copy of a local folder."""
        files = [file for file in folder.rglob("*") if file.is_file()]
        self.files = {prefix + f.relative_to(folder).as_posix(): f.read_bytes() for f in files}

    def at(self, revision):
        if revision in ("", "main"):
            return self.files
        return self.tags.get(revision, self.states.get(revision))

    def commit_of(self, files):
        commit = hashlib.sha1(repr([(n, hash(files[n])) for n in sorted(files)]).encode())
        self.states[commit.hexdigest()] = dict(files)
        return commit.hexdigest()

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status):
        status, headers = status if isinstance(status, tuple) else (status, {})
        self.reply(status, **headers)

    def handle_any(self):
        self.hub = hub = self.server.hub
        path, _, query = self.path.partition("?")
        path, body = unquote(path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if hub.statuses:
            return self.refuse(hub.statuses.pop(0))
        if path.startswith("/upload/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return self.reply(200)
        if path.startswith("/blob/"):
            hub.calls["storage"] += 1
            hub.tokens_at_storage += "Authorization" in self.headers
            revision, _, name = path[6:].partition("/")
            is_signed = query == f"s={hub.signature}"
            return self.blob(hub.at(revision)[name]) if is_signed else self.reply(403)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}" or REPO not in path:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if path.endswith(".git/info/lfs/objects/batch"):
            return self.upload_addresses(body)
        path = path.removeprefix(_API).removeprefix(f"/datasets/{REPO}")
        kind, revision, rest = [*path[1:].split("/", 2), "", ""][:3]
        kind = "info" if kind in ("", "revision") else kind
        hub.calls[kind] += 1
        self.revision = revision
        if (files := hub.at(revision)) is None:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        return getattr(self, kind)(files, rest, body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_any

    def blob(self, data):
        tag = f'"{hashlib.sha1(data).hexdigest()}"'
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.reply(200, data, ETag=tag)
        first, piece = int(asked[1]), data[int(asked[1]) : int(asked[2]) + 1]
        if not piece:
            return self.reply(416)
        self.hub.sent += len(piece)
        span = f"bytes {first}-{first + len(piece) - 1}/{len(data)}"
        return self.reply(206, piece, ETag=tag, Content_Range=span)

    def upload_addresses(self, body):
        upload = {"actions": {"upload": {"href": f"{self.hub.storage}/upload/"}}}
        self.reply(200, {"objects": [own | upload for own in json.loads(body)["objects"]]})

    def resolve(self, files, name, body):
        if name not in files:
            return self.reply(404, X_Error_Code="EntryNotFound")
        location = f"{self.hub.storage}/blob/{self.revision}/{quote(name)}?s={self.hub.signature}"
        return self.reply(302, Location=location)

    def info(self, files, folder, body):
        self.reply(200, {"id": REPO, "sha": self.hub.commit_of(files)})

    def tree(self, files, folder, body):
        prefix, found = f"{folder}/".lstrip("/"), {}
        for name, data in list(files.items()):
            if name.startswith(prefix):
                own, below, _ = name[len(prefix) :].partition("/")
                found[own] = {"path": prefix + own, "oid": hashlib.sha1(data).hexdigest()}
                found[own] |= {"type": "directory" if below else "file", "size": len(data)}
        if folder and not found:
            return self.reply(404, X_Error_Code="EntryNotFound")
        return self.reply(200, list(found.values()))

    def preupload(self, files, folder, body):
        asked = json.loads(body)["files"]
        for file in asked:
            mode = "lfs" if file["path"].endswith(_LARGE) or file["size"] > 10**7 else "regular"
            file |= {"uploadMode": mode, "shouldIgnore": False}
        self.reply(200, {"files": asked})

    def commit(self, files, folder, body):
        hub = self.hub
        status = hub.commit_statuses.pop(0) if hub.commit_statuses else None
        if status not in (None, "lose reply"):
            return self.refuse(status)
        with hub.lock:
            files = dict(hub.files)
            for line in map(json.loads, body.splitlines()):
                kind, value = line["key"], line["value"]
                if kind == "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                elif kind == "lfsFile":
                    files[value["path"]] = hub.blobs[value["oid"]]
                elif kind == "deletedFile" and files.pop(value["path"], None) is None:
                    return self.reply(404, X_Error_Code="EntryNotFound")
            if max(Counter(map(posixpath.dirname, files)).values(), default=0) > hub.most_files:
                return self.reply(400, {"error": "too many files in a directory"})
            hub.files = files
            hub.history.append(dict(files))
        if status:
            return self.reply(504)
        commit = hub.commit_of(files)
        url = f"datasets/{REPO}/commit/{commit}"  # Old clients parse no host but the real Hub's.
        return self.reply(200, {"commitUrl": url, "commitOid": commit})

    def tag(self, files, folder, body):
        if self.command == "DELETE":
            del self.hub.tags[self.revision]
        elif (name := json.loads(body)["tag"]) in self.hub.tags:
            return self.reply(409)
        else:
            self.hub.tags[name] = dict(files)
        return self.reply(200, {})
