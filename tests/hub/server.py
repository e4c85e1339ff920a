"""As much of the Hugging Face Hub as its client needs for downloads, on loopback."""

import hashlib
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/(?:models/|(?=datasets/))((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/((?:datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """Repositories go by `owner/name` or `datasets/owner/name`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.files, self.revisions = {}, defaultdict(dict)  # By commit; and by repository and name.
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repository, changes, tag="latest"):
        revisions, commit = self.revisions[repository], _digest(str(len(self.files)).encode())
        self.files[commit] = self.files.get(revisions.get("main"), {}) | changes
        revisions |= dict.fromkeys(["main", tag, commit], commit)
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if match := _API.fullmatch(path):
            repository, kind, revision, file = match.groups()
        elif match := _FILE.fullmatch(path):
            kind, (repository, revision, file) = "file", match.groups()
        if not match or repository not in self.server.revisions:
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        if not (commit := self.server.revisions[repository].get(unquote(revision or "main"))):
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        files, headers = self.server.files[commit], {"X-Repo-Commit": commit}
        if file and (kind == "tree" or file not in files):
            return self._send(404, headers | {"X-Error-Code": "EntryNotFound"})
        if kind == "file":
            return self._send(200, headers | {"ETag": f'"{_digest(files[file])}"'}, files[file])
        tree = [{"type": "file", "path": name, "size": len(it), "oid": _digest(it)} for name, it in files.items()]
        info = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        self._send(200, headers, json.dumps(tree if kind == "tree" else info).encode())

    do_HEAD = do_GET

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass
