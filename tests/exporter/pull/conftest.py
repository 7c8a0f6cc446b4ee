import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from gemkiln.store.names import unfinished_pulls
from gemkiln.store.opening import open_bundle
from gemkiln_export.hub import connections, ranges
from gemkiln_export.pull import schedule
from tests.support.hub import files_of, running_hub
from tests.support.pulls import PUBLISHED, SCALED, is_body, pull


@pytest.fixture
def hub(checkpoints, own_home, tmp_path, monkeypatch):
    """Serves the published name, to this process and to any that gets its environment."""
    with running_hub({PUBLISHED: files_of(checkpoints("wide"))}, tmp_path / "hub") as server:
        server.files = server.repos[PUBLISHED]
        server.shards = sorted(name for name in server.files if name.endswith(".safetensors"))
        server.size = sum(len(server.files[name]) for name in server.shards)
        server.waits = []
        url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub/hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        clock = SimpleNamespace(sleep=server.waits.append, monotonic=time.monotonic)
        monkeypatch.setattr(ranges, "time", clock)
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
        for name, value in SCALED.items():
            monkeypatch.setattr(schedule, name, value)
        huggingface_hub.close_session()
        yield server
    huggingface_hub.close_session()


@pytest.fixture
def interrupted(hub, monkeypatch):
    monkeypatch.setattr(connections, "CONNECTIONS", 1)  # so that waits and bytes can be counted
    hub.meddle = lambda *asked: b"" if asked[1] == hub.shards[-1] and is_body(*asked) else asked[2]
    assert "pull again to resume" in pull(expect=1)
    assert (hub.waits, list(unfinished_pulls())) == (list(ranges.WAITS), ["diffusiongemma"])
    hub.meddle = lambda _handler, _name, content: content


@pytest.fixture
def assert_stored(bundles, own_home):
    def check(name="diffusiongemma", precision="q4"):
        manifest = open_bundle(name).manifest
        assert manifest.files == open_bundle(bundles("wide", precision)).manifest.files
        assert not list((own_home / "models").glob(".*"))
        return manifest

    return check
