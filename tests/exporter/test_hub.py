"""Export by Hugging Face id, with the real client against a hub on loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gemkiln.bundle.folder import open_bundle
from tests.support.tools import GEMKILN, run

COMMIT = "c0ffee" * 6 + "0123"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        repo, rest = re.match(r"(?:/api/models)?/([^/]+/[^/?]+)([^?]*)", self.path).groups()
        files = self.server.repos.get(repo)
        if files is None:
            return self.answer(b"", 404, {"X-Error-Code": "RepoNotFound"})
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if rest.startswith("/resolve/"):
            name = rest.split("/", 3)[3]
            if self.command == "GET":
                self.server.fetched.add(name)
            return self.answer(files[name], 200, {"ETag": digests[name], "X-Repo-Commit": COMMIT})
        tree = [
            {"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files
        ]
        info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(
            json.dumps(tree if rest.startswith("/tree/") else info).encode(), 200, {}
        )

    def do_HEAD(self):
        self.do_GET()

    def answer(self, body, status, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(checkpoints, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        whole = {path.name: path.read_bytes() for path in checkpoints("wide").iterdir()}
        server.fetched = set()
        server.repos = {
            "org/whole": whole | {"pytorch_model.bin": b"unwanted"},
            "org/llama": whole | {"config.json": b'{"model_type": "llama"}'},
            "org/gguf": {"model-Q4_0.gguf": b"GGUF"},
        }
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "NO_PROXY": "127.0.0.1",
        }
        server.export = lambda repo, name="out", expect=0: run(
            *GEMKILN, "export", repo, "-o", tmp_path / name, env=environment, expect=expect
        )
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_an_id_is_downloaded_and_later_read_from_the_cache(hub, bundles, tmp_path):
    hub.export("org/whole")
    manifest = open_bundle(tmp_path / "out").manifest
    assert (manifest.source.name, manifest.source.revision) == ("org/whole", COMMIT)
    assert manifest.files == open_bundle(bundles("wide", "q4")).manifest.files
    assert "pytorch_model.bin" not in hub.fetched
    hub.shutdown()
    hub.server_close()
    hub.export("org/whole", "again")
    assert open_bundle(tmp_path / "again").manifest == manifest
    assert "bring the checkpoint on a disk" in hub.export("org/llama", "never", expect=1).stderr


@pytest.mark.parametrize(
    "repo, message",
    [
        ("org/llama", "of type 'llama'"),
        ("org/gguf", "GGUF format"),
        ("org/typo", "no folder or public model"),
    ],
)
def test_a_wrong_id_is_refused_before_weights_are_fetched(hub, repo, message):
    assert message in hub.export(repo, expect=1).stderr
    assert hub.fetched <= {"config.json"}


def test_space_for_download_and_bundle_is_checked_before_weights_are_fetched(hub):
    config = json.loads(hub.repos["org/whole"]["config.json"])
    config["text_config"] |= {"hidden_size": 2**21, "moe_intermediate_size": 2**21}
    hub.repos["org/whole"]["config.json"] = json.dumps(config).encode()
    assert re.search(
        r"download with its bundle needs \S+ TB", hub.export("org/whole", expect=1).stderr
    )
    assert hub.fetched == {"config.json"}
