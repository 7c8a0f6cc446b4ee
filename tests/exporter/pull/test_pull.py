"""`gemkiln pull`, with the real client against a hub on loopback."""

import re
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from safetensors.torch import load_file, save

from gemkiln import ExportError
from gemkiln.backends.machine import Memory
from gemkiln.store.last_used import default_model, remember
from gemkiln.store.opening import open_bundle
from gemkiln_export.hub.repository import Repository
from gemkiln_export.pull.pull import Pull
from tests.support.hub import COMMIT
from tests.support.pulls import PUBLISHED, pull, resharded


def test_it_states_its_needs_stores_the_bundle_and_makes_it_the_default(
    hub, assert_stored, tmp_path
):
    remember("starter")
    told = pull()
    assert re.match(
        r".*\n +Download +\d.* MB\n +Disk +up to .*\n +Memory +\d.*\n.*\n.* shard 1 of", told
    )
    assert "100%" in told
    assert (assert_stored().source.name, assert_stored().source.revision) == (PUBLISHED, COMMIT)
    assert hub.weights_fetched() == hub.size
    assert not list(tmp_path.glob("hub/**/*.safetensors"))
    assert default_model().name == "diffusiongemma"
    hub.fetched.clear()
    assert "already stored" in pull()
    assert "gemkiln rm diffusiongemma" in pull("diffusiongemma", "--precision", "q8", expect=1)
    assert not hub.fetched
    pull(PUBLISHED, "--precision", "q8", "--name", "finer")
    assert_stored("finer", "q8")


def test_a_dry_run_fetches_headers_alone_and_leaves_nothing(hub, own_home):
    assert "Download" in pull("diffusiongemma", "--dry-run")
    assert 0 < hub.weights_fetched() < hub.size / 100
    assert not list(own_home.glob("models/*"))


def test_too_little_disk_or_memory_is_found_before_the_download(hub, assert_stored, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
        assert re.search(r"needs \S+ MB of disk space.* 1.0 MB free", pull(expect=1))
    monkeypatch.setattr(
        "gemkiln.scheduler.memory.fitting.measure_memory", lambda: Memory(10**6, 10**6)
    )
    assert re.search(r"of 1.0 MB here\n.*too little memory.*--precision", pull(expect=1))
    assert hub.weights_fetched() < hub.size / 50
    pull("diffusiongemma", "--target", "cpu")
    assert_stored()
    assert default_model() == "starter"


def test_a_pull_for_a_gpu_elsewhere_gives_the_bundle_that_export_gives(hub, bundles):
    assert "no GPU can be used here" in pull("diffusiongemma", "--target", "cuda")
    exported = open_bundle(bundles("wide", "q4", None, "cuda"))
    assert open_bundle("diffusiongemma").manifest.files == exported.manifest.files
    assert default_model() == "starter"


def test_the_hub_cache_is_used_and_left_as_it_was(hub, assert_stored, tmp_path):
    def cache(*patterns):
        huggingface_hub.snapshot_download(PUBLISHED, allow_patterns=list(patterns))
        hub.fetched.clear()
        return {path: path.read_bytes() for path in tmp_path.glob("hub/hub/*/snapshots/*/*")}

    cache(*hub.shards[1:])
    pull("diffusiongemma", "--name", "partly")
    assert_stored("partly")
    assert hub.weights_fetched() == len(hub.files[hub.shards[0]])
    cached = cache("*")
    assert re.search("Download +nothing", pull())
    assert (assert_stored().source.revision, hub.fetched) == (COMMIT, {})
    hub.go_offline()
    pull("diffusiongemma", "--name", "offline")
    assert assert_stored("offline") == assert_stored()
    assert all(path.read_bytes() == content for path, content in cached.items())


@pytest.mark.parametrize("name", ["../up", ".hidden", "starter", "a b"])
def test_a_name_that_is_no_plain_one_is_refused(checkpoints, own_home, name):
    assert "cannot be called" in pull(checkpoints(), "--name", name, expect=1)
    assert not list(own_home.rglob("*"))


def test_tied_copies_in_different_shards_are_still_compared(hub, checkpoints, tmp_path):
    source = shutil.copytree(checkpoints(), tmp_path / "source")
    table = load_file(source / "model.safetensors")["model.decoder.embed_tokens.weight"]
    (source / "head.safetensors").write_bytes(save({"lm_head.weight": table + 1}))
    hub.repos["org/untied"] = resharded(source, 30, shuffle=True)
    with pytest.raises(ExportError, match=r"lm_head\.weight differs"):
        Pull(tmp_path / "model", "q4", None, lambda _: None, lambda *_: None).run(
            Repository("org/untied")
        )
