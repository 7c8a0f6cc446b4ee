"""Pulls with a LoRA adapter."""

import hashlib
import json
import re
import shutil

import pytest

from gemkiln.store.last_used import default_model
from gemkiln.store.names import stored_models
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import export
from tests.support.adapters import save_adapter
from tests.support.hub import COMMIT, files_of
from tests.support.pulls import PUBLISHED, pull

TUNED = "org/Tuned"


@pytest.fixture(scope="module")
def trained(checkpoints, tmp_path_factory):
    return save_adapter(checkpoints("wide"), tmp_path_factory.mktemp("adapter"), "both")


@pytest.fixture(scope="module")
def due(trained, checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("due") / "bundle"
    return export(str(checkpoints("wide")), folder, "q4", adapter=str(trained)).files


@pytest.fixture
def offer(hub, trained):
    def put(base=PUBLISHED, **settings):
        files = files_of(trained)
        config = json.loads(files["adapter_config.json"]) | {"base_model_name_or_path": base}
        hub.repos[TUNED] = files | {"adapter_config.json": json.dumps(config | settings).encode()}

    put()
    return put


def base_fetched(hub):
    return sum(hub.fetched.get(shard, 0) for shard in hub.shards)


def test_an_adapters_repository_finds_its_base(hub, offer, due, own_home):
    assert re.search(f"Adapter +{TUNED}: ", pull(TUNED, "--dry-run"))
    assert base_fetched(hub) < hub.size / 100 and not stored_models()
    assert "with an adapter" in pull(TUNED)
    manifest = open_bundle("tuned").manifest
    assert manifest.files == due
    assert (manifest.source.name, manifest.adapter.source.name) == (PUBLISHED, TUNED)
    assert manifest.adapter.source.revision == COMMIT
    hub.go_offline()
    assert f"already stored, from {PUBLISHED} at q4, with the adapter {TUNED}" in pull(TUNED)
    assert "shares the files" in pull(TUNED, "--name", "offline")
    assert open_bundle("offline").manifest.files == due
    assert not list((own_home / "models").glob(".*"))


def test_a_stored_base_is_neither_fetched_nor_copied_again(hub, offer, due, assert_stored):
    pull()
    hub.fetched.clear()
    assert "'tuned' shares the files of the stored model 'diffusiongemma'" in pull(TUNED)
    assert default_model().name == "tuned"
    base, tuned = open_bundle("diffusiongemma"), open_bundle("tuned")
    assert tuned.manifest.files == due
    assert (tuned.folder / "backbone.weights").samefile(base.folder / "backbone.weights")
    assert assert_stored().adapter is None
    assert "with an adapter" in pull("diffusiongemma", "--adapter", TUNED)
    assert open_bundle("diffusiongemma").manifest.files == due
    assert "Wrote" not in pull("diffusiongemma", "--adapter", TUNED)
    (base.folder / "adapter.weights").write_bytes(b"")
    assert "with an adapter" in pull("diffusiongemma", "--adapter", TUNED)
    assert base_fetched(hub) == 0


def test_a_folders_adapter_finds_its_base_on_the_disk(
    trained, checkpoints, due, own_home, tmp_path
):
    folder = shutil.copytree(trained, tmp_path / "mine")
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(checkpoints("wide"))
    (folder / "adapter_config.json").write_text(json.dumps(config))
    pull(folder)
    assert open_bundle("mine").manifest.files == due


def test_a_stop_never_leaves_the_base_under_the_adapters_name(hub, offer, due, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("gemkiln_export.pull.pull.write_files", stop)
        assert "The same command resumes" in pull(TUNED, expect=130)
    assert not stored_models()
    pull(TUNED)
    assert open_bundle("tuned").manifest.files == due
    assert base_fetched(hub) == hub.size


def test_a_base_that_cannot_be_had_is_named_with_the_way_out(hub, offer, checkpoints, due):
    way_out = f"gemkiln pull BASE --adapter {TUNED}"
    for base, fault in [
        (None, "does not name its base"),
        (str(checkpoints("wide")), "names its base as"),
        ("org/gone", "is an adapter for org/gone. .*no folder or public model"),
    ]:
        offer(base)
        hub.commit = hashlib.sha1(fault.encode()).hexdigest()
        assert re.search(f"{fault}.*{way_out}", pull(TUNED, expect=1))
    assert "is itself an adapter" in pull(TUNED, "--adapter", TUNED, expect=1)
    assert not stored_models()
    assert "was trained on org/gone" in pull("diffusiongemma", "--adapter", TUNED, "--name", "it")
    assert open_bundle("it").manifest.files == due


def test_the_base_is_fetched_at_the_revision_that_the_adapter_names(hub, offer):
    offer(revision="v1")
    asked = []

    def note(handler, _name, content):
        asked.append(handler.path)
        return content

    hub.meddle = note
    pull(TUNED, "--dry-run", "--no-drafter")
    assert next(path for path in asked if PUBLISHED in path).endswith("/v1/config.json")


def test_an_adapter_that_does_not_fit_is_refused_before_the_weights(hub, checkpoints, tmp_path):
    other = save_adapter(checkpoints(), tmp_path / "other", "both")
    assert f"adapter {other}" in pull("diffusiongemma", "--adapter", other, expect=1)
    assert base_fetched(hub) < hub.size / 100
    assert not stored_models()
