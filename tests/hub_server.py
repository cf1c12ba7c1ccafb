"""A Hugging Face Hub on loopback with one repository, and a second host that stores its files."""

import base64
import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

REPO, TOKEN = "lab/runs", "hf_dummytoken0123456789"
_API = f"/api/datasets/{REPO}"


class Hub:
    """`calls` counts requests by kind. `statuses` are replied to the next requests."""

    def __init__(self):
        self.files, self.calls, self.statuses = {}, Counter(), []
        self.sent, self.signature, self.tokens_at_storage = 0, 0, 0
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler, False) for _ in range(2)]
        for server in self._servers:
            server.hub, server.request_queue_size = self, 128
            server.server_bind()
            server.server_activate()
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.endpoint, self.storage = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)
        self.options = {"endpoint": self.endpoint, "token": TOKEN}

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

    def handle_any(self):
        hub, (path, _, query) = self.server.hub, self.path.partition("?")
        path, body = unquote(path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if hub.statuses:
            return self.reply(hub.statuses.pop(0))
        if path.startswith("/blob/"):
            hub.calls["storage"] += 1
            hub.tokens_at_storage += "Authorization" in self.headers
            return self.blob(path[6:]) if query == f"s={hub.signature}" else self.reply(403)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}" or REPO not in path:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if found := re.fullmatch(f"/datasets/{REPO}/resolve/main/(.*)", path):
            hub.calls["resolve"] += 1
            if found[1] not in hub.files:
                return self.reply(404, X_Error_Code="EntryNotFound")
            location = f"{hub.storage}/blob/{quote(found[1])}?s={hub.signature}"
            return self.reply(302, Location=location)
        kind, _, rest = path.removeprefix(_API).lstrip("/").partition("/")
        kind = "info" if kind in ("", "revision") else kind
        hub.calls[kind] += 1
        return getattr(self, kind)(hub.files, rest.partition("/")[2], body)

    do_GET = do_HEAD = do_POST = handle_any

    def blob(self, name):
        data = self.server.hub.files[name]
        tag = f'"{hashlib.sha1(data).hexdigest()}"'
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.reply(200, data, ETag=tag)
        first, piece = int(asked[1]), data[int(asked[1]) : int(asked[2]) + 1]
        if not piece:
            return self.reply(416)
        self.server.hub.sent += len(piece)
        span = f"bytes {first}-{first + len(piece) - 1}/{len(data)}"
        return self.reply(206, piece, ETag=tag, Content_Range=span)

    def info(self, files, folder, body):
        self.reply(200, {"id": REPO})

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
        modes = {"uploadMode": "regular", "shouldIgnore": False}
        self.reply(200, {"files": [{**file, **modes} for file in json.loads(body)["files"]]})

    def commit(self, files, folder, body):
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile" and files.pop(line["value"]["path"], None) is None:
                return self.reply(404, X_Error_Code="EntryNotFound")
        url = f"{self.server.hub.endpoint}/datasets/{REPO}/commit/{'0' * 40}"
        return self.reply(200, {"commitUrl": url, "commitOid": "0" * 40})
