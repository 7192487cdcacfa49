"""The part of the Hugging Face hub's HTTP interface that downloads use, on a loopback port."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"(?:/api/models)?/(?P<name>[^/]+/[^/]+)/(?P<kind>tree|resolve)/(?P<revision>[^/]+)/?(?P<path>.*)")


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class MockHub(ThreadingHTTPServer):
    """It has no route for a model's info, which a proxy may answer with another commit than the files'."""

    TOKEN = "hf_accepted"  # of an account that may read the gated repositories
    EXPIRED_TOKEN = "hf_expired"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # by name and revision: the commit, and its files
        self.gated = set()
        self.claimed_sizes = {}  # by path, for the listing
        self.requests = 0
        self.downloaded = []
        self.halfway = lambda path: None  # called in the middle of each file
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, files, branch="main"):
        commit = hashlib.sha1(b"".join(path.encode() + content for path, content in sorted(files.items()))).hexdigest()
        self.revisions.setdefault(name, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        route = _ROUTE.fullmatch(urlsplit(self.path).path)
        if route is None:
            return self._start(404)
        name, kind, revision, path = map(unquote, route.groups())
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token == hub.EXPIRED_TOKEN:
            return self._start(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if name not in hub.revisions:  # without a token, the hub does not say whether a repository exists
            return self._start(404, {"X-Error-Code": "RepoNotFound"}) if token else self._start(401)
        if revision not in hub.revisions[name]:
            return self._start(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[name][revision]
        if kind == "tree":
            listing = json.dumps([self._entry(path, content) for path, content in files.items()]).encode()
            self._start(200, length=len(listing))
            return self.wfile.write(listing)
        if name in hub.gated and token != hub.TOKEN:
            return self._start(403 if token else 401, {"X-Error-Code": "GatedRepo"})
        if path not in files:
            return self._start(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = files[path]
        if first := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            content = content[: int(first[1]) + 1]
            self._start(206, length=len(content))
            return self.wfile.write(content)
        self._start(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, len(content))
        if self.command == "GET":
            hub.downloaded.append(path)
            self.wfile.write(content[: len(content) // 2])
            hub.halfway(path)
            self.wfile.write(content[len(content) // 2 :])
        return None

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _entry(self, path, content):
        size = self.server.claimed_sizes.get(path, len(content))
        return {"type": "file", "path": path, "size": size, "oid": hashlib.sha1(content).hexdigest()}

    def _start(self, status, headers=(), length=0):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": str(length)}.items():
            self.send_header(name, value)
        self.end_headers()
