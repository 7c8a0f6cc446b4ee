"""A Hugging Face hub on loopback, for the real client, that can be told to misbehave."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "0123"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class Handler(BaseHTTPRequestHandler):
    """As on the real hub, a small file redirects without a size, and a shard to another host."""

    def do_GET(self):
        hub, path = (
            self.server.hub,
            re.match(r"(/api/models|/cdn|/small)?/([^/]+/[^/?]+)([^?]*)", self.path),
        )
        route, repo, rest = path.groups()
        files, token = hub.repos.get(repo), self.headers["Authorization"]
        if route == "/cdn" and token:
            return self.answer(b"the token must stay with the hub", 400)
        if route != "/cdn" and hub.token and token != f"Bearer {hub.token}":
            return self.answer(b"", 401, hub.refusal)
        if files is None:
            return self.answer(b"", 404, {"X-Error-Code": "RepoNotFound"})
        if rest.startswith("/resolve/"):
            return self.resolve(files, rest.split("/", 3)[3], redirected=bool(route))
        tree = [
            {"type": "file", "path": n, "size": len(c), "oid": digest(n, c)}
            for n, c in files.items()
        ]
        info = {"id": repo, "sha": hub.commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(json.dumps(tree if rest.startswith("/tree/") else info).encode(), 200)

    def do_HEAD(self):
        self.do_GET()

    def resolve(self, files, name, redirected):
        hub, headers = self.server.hub, {"X-Repo-Commit": self.server.hub.commit}
        if name not in files:
            return self.answer(b"", 404, headers | {"X-Error-Code": "EntryNotFound"})
        content, status = files[name], 200
        if not redirected:
            if self.command == "HEAD" and hub.meddle(self, name, content) is None:
                return None
            headers["X-Linked-Etag"] = digest(name, content)
            if not name.endswith(".safetensors"):
                return self.answer(b"", 307, headers | {"Location": f"/small{self.path}"})
            elsewhere = f"http://127.0.0.1:{hub.cdn.server_port}/cdn{self.path}"
            return self.answer(
                b"", 302, headers | {"X-Linked-Size": len(content), "Location": elsewhere}
            )
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        self.start = int(span[1]) if span else 0
        if hub.ranges and span:
            end = min(int(span[2] or len(content)) + 1, len(content))
            headers["Content-Range"] = f"bytes {self.start}-{end - 1}/{len(content)}"
            content, status = content[self.start : end], 206
        if self.command == "GET" and len(content) > hub.largest_body:
            return self.answer(b"<h1>400</h1>", 400, {"Content-Type": "text/html"})
        sent = hub.meddle(self, name, content)
        if sent is not None:
            if self.command == "GET":
                with hub.counting:
                    hub.fetched[name] = hub.fetched.get(name, 0) + len(sent)
            self.answer(sent, status, headers | {"Content-Length": len(content)})
        return None

    def answer(self, body, status, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(name, content):
    if name.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Server(ThreadingHTTPServer):
    request_queue_size = 64


class Hub(Server):
    """`meddle(handler, name, content)` returns what to send, or None once it has answered."""

    def __init__(self, repos, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cdn = Server(("127.0.0.1", 0), Handler)
        self.hub = self.cdn.hub = self
        self.repos, self.commit, self.fetched = repos, COMMIT, {}
        self.token, self.refusal, self.ranges = None, {}, True
        self.largest_body, self.counting = 50 * 10**9, threading.Lock()
        self.meddle = lambda _handler, _name, content: content
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": self.address,
            "HF_HOME": str(cache),
            "NO_PROXY": "127.0.0.1",
        }

    def weights_fetched(self):
        return sum(size for name, size in self.fetched.items() if name.endswith(".safetensors"))

    def go_offline(self):
        self.shutdown()
        self.server_close()


@contextmanager
def running_hub(repos, cache):
    with Hub(repos, cache) as hub, hub.cdn:
        for server in (hub, hub.cdn):
            threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            hub.cdn.shutdown()
