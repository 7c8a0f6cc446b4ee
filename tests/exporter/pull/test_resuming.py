"""A pull that is stopped goes on where it was."""

import itertools
import json
import os
import re
from contextlib import suppress

import pytest

from gemkiln.store.names import place_for, stored_models
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import export
from gemkiln_export.hub.repository import Repository
from gemkiln_export.pull.pull import Pull
from tests.support.pulls import PUBLISHED, pull, resharded
from tests.support.tools import in_process


def test_a_running_pull_is_locked_and_an_unfinished_one_is_named(hub, assert_stored, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.token = "hf_secret"

    def intrude(*_):
        assert "Another pull" in in_process("rm", "diffusiongemma", expect=1).stderr
        assert "Another pull" in pull(expect=1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Pull(place_for("diffusiongemma"), "q4", None, lambda _: None, intrude).run(
            Repository(PUBLISHED)
        )
    assert re.search(r"diffusiongemma .* unfinished", in_process("models").stdout)
    assert "unfinished" in in_process("chat", "diffusiongemma", "-p", "Hi", expect=1).stderr
    hub.commit = "decade" * 6 + "4567"  # as after a change to the model card
    pull()
    assert_stored()


def test_a_stop_at_any_point_is_resumed(hub, checkpoints, tmp_path):
    hub.repos["org/other"] = resharded(checkpoints("wide"), 5, shuffle=True)
    allowed = 0

    def stop(*_):
        nonlocal left
        if (left := left - 1) < 0:
            raise KeyboardInterrupt

    work = Pull(tmp_path / "model", "q4", None, lambda _: None, stop)
    while not work.destination.exists():
        left = allowed = 2 * allowed + 1
        with pytest.raises(KeyboardInterrupt):
            work.run(Repository("org/other"))
            raise KeyboardInterrupt
    assert allowed > 100
    assert (
        open_bundle(work.destination).manifest.files
        == export(str(checkpoints("wide")), tmp_path / "direct", "q4").files
    )


def test_unfinished_work_is_neither_lost_nor_used_for_anything_else(
    hub, interrupted, assert_stored, monkeypatch
):
    other = pull("diffusiongemma", "--precision", "full", "--dry-run", expect=1)
    assert re.search("--precision q4.*gemkiln rm diffusiongemma", other)
    assert "--target cpu" in pull("diffusiongemma", "--target", "cuda", expect=1)
    with monkeypatch.context() as patch:
        patch.setitem(hub.files, hub.shards[0], hub.files[hub.shards[0]][:-4] + b"else")
        fetched = dict(hub.fetched)
        assert "has changed since" in pull(expect=1)
        hub.fetched = fetched  # without the header of the other weights
    pull()
    assert_stored()
    assert hub.weights_fetched() == hub.size


def test_the_work_of_another_exporter_is_begun_again(hub, interrupted, assert_stored, monkeypatch):
    monkeypatch.setattr("gemkiln_export.pull.journal.LAYOUT_CODE", ["*.py"])
    hub.fetched.clear()
    assert "starts again" in pull()
    assert_stored()
    assert hub.weights_fetched() > 0.99 * hub.size


def test_a_pull_that_the_first_release_left_starts_again(hub, assert_stored, own_home):
    work = own_home / "models/.diffusiongemma.pull"
    job = {"source": PUBLISHED, "precision": "q4", "target": "cpu", "weights": "1", "exporter": "2"}
    left = {
        "job": json.dumps(job).encode(),
        f"kept/{hub.shards[0]}": b"",
        f"source/{hub.shards[1]}": hub.files[hub.shards[1]][:100_000],
        "bundle/backbone.weights": b"x" * 10**7,
    }
    for name, content in left.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_bytes(content)
    assert "starts again" in pull("diffusiongemma", "--dry-run")
    assert all((work / name).read_bytes() == content for name, content in left.items())
    assert "starts again" in pull()
    assert_stored()


def test_pulling_from_a_disk_clears_an_unfinished_download(interrupted, checkpoints, assert_stored):
    pull(checkpoints("wide"), "--name", "diffusiongemma")
    assert assert_stored().source.name == str(checkpoints("wide"))


def test_a_stop_at_a_flush_to_disk_loses_no_download(hub, assert_stored, monkeypatch):
    def stop(_descriptor):
        nonlocal left
        if (left := left - 1) < 0:
            raise KeyboardInterrupt

    work = Pull(place_for("diffusiongemma"), "q4", None, lambda _: None, lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", stop)
        left = 3
        assert "The same command resumes" in pull(expect=130)
    for allowed in itertools.count():
        left = allowed
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(os, "fsync", stop)
            work.run(Repository(PUBLISHED))
        if stored_models():
            break
    assert "already stored" in pull()
    assert_stored()
    assert hub.weights_fetched() == hub.size
