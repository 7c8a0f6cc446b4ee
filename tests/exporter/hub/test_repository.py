"""Export by Hugging Face id, with the real client against a hub on loopback."""

import json
import re

import pytest

from gemkiln.store.opening import open_bundle
from tests.support.hub import COMMIT, files_of, running_hub
from tests.support.tools import GEMKILN, run


@pytest.fixture
def hub(checkpoints, tmp_path):
    whole = files_of(checkpoints("wide"))
    repos = {
        "org/whole": whole | {"pytorch_model.bin": b"unwanted"},
        "org/mistral": whole | {"config.json": b'{"model_type": "mistral"}'},
        "org/gguf": {"model-Q4_0.gguf": b"GGUF"},
    }
    with running_hub(repos, tmp_path / "hub") as server:
        server.export = lambda repo, name="out", expect=0: run(
            *GEMKILN, "export", repo, "-o", tmp_path / name, env=server.environment, expect=expect
        )
        yield server


def test_an_id_is_downloaded_and_later_read_from_the_cache(hub, bundles, tmp_path):
    hub.export("org/whole")
    manifest = open_bundle(tmp_path / "out").manifest
    assert (manifest.source.name, manifest.source.revision) == ("org/whole", COMMIT)
    assert manifest.files == open_bundle(bundles("wide", "q4")).manifest.files
    assert "pytorch_model.bin" not in hub.fetched
    hub.go_offline()
    hub.export("org/whole", "again")
    assert open_bundle(tmp_path / "again").manifest == manifest
    assert "bring the checkpoint on a disk" in hub.export("org/mistral", "never", expect=1).stderr


@pytest.mark.parametrize(
    "repo, message",
    [
        ("org/mistral", "of type 'mistral'"),
        ("org/gguf", "GGUF format"),
        ("org/typo", "no folder or public model"),
    ],
)
def test_a_wrong_id_is_refused_before_weights_are_fetched(hub, repo, message):
    assert message in hub.export(repo, expect=1).stderr
    assert set(hub.fetched) <= {"config.json"}


def test_space_for_download_and_bundle_is_checked_before_weights_are_fetched(hub):
    config = json.loads(hub.repos["org/whole"]["config.json"])
    config["text_config"] |= {"hidden_size": 2**21, "moe_intermediate_size": 2**21}
    hub.repos["org/whole"]["config.json"] = json.dumps(config).encode()
    assert re.search(
        r"download with its bundle needs \S+ TB", hub.export("org/whole", expect=1).stderr
    )
    assert set(hub.fetched) == {"config.json"}
