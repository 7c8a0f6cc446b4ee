"""`models`, `rm` and `doctor`, and which model runs when none is named."""

import json
import os
import re
import shutil

import pytest

from gemkiln.backends.library import instruction_sets
from gemkiln.backends.machine import Memory
from gemkiln.store.last_used import default_model
from gemkiln.store.locks import locked
from tests.support.tools import in_process


@pytest.fixture
def store(own_home, bundles):
    for age, (name, precision) in enumerate([("new", "q4"), ("old", "full")]):
        folder = shutil.copytree(bundles("plain", precision), own_home / "models" / name)
        os.utime(folder / "manifest.json", (1000 - age, 1000 - age))
    return own_home / "models"


def use(*model):
    return in_process("chat", *model, "-p", "Hi", "--max-tokens", 1, "--max-steps", 1)


def listed():
    return {entry.pop("name"): entry for entry in json.loads(in_process("models", "--json").stdout)}


def test_the_default_is_the_last_used_else_the_newest_stored_else_the_starter(
    store, bundles, tmp_path
):
    assert default_model() == store / "new"
    use("old")
    in_process("chat", "new", "-p", "Hi", "--context", 10**9, expect=1)
    assert default_model() == store / "old"
    elsewhere = shutil.copytree(bundles(), tmp_path / "else where")
    use(elsewhere)
    assert [name for name, entry in listed().items() if entry["default"]] == [str(elsewhere)]
    shutil.rmtree(elsewhere)
    assert default_model() == store / "new"
    for name in ("new", "old"):
        in_process("rm", name)
    assert default_model() == "starter"


def test_models_lists_sound_damaged_and_unfinished_ones(store):
    (store / "old/manifest.json").write_text("{")
    (store / ".half.pull/source").mkdir(parents=True)
    entries = listed()
    assert {name: entry["state"] for name, entry in entries.items()} == {
        "new": "ready",
        "old": "unreadable",
        "half": "unfinished",
        "starter": "built in",
    }
    assert entries["new"]["size"] == sum(
        p.stat().st_size for p in (store / "new").glob("*") if p.stem != "manifest"
    )
    assert re.search(r"(?s)new +q4 +cpu +[\d.]+ MB.*starter +a toy", in_process("models").stdout)
    for name in ("old", "half"):
        in_process("rm", name)
    assert [path.name for path in store.iterdir()] == ["new"]


@pytest.mark.parametrize("name", ["other", "", ".", "..", "../models", "new/", "/", "*", "starter"])
def test_rm_removes_only_what_the_store_lists(store, name):
    assert in_process("rm", name, expect=1).stderr.startswith("Error: ")
    assert list(listed()) == ["new", "old", "starter"]


def test_rm_respects_the_lock_and_spares_what_a_link_points_to(store, tmp_path):
    with locked(store / "new"):
        assert "Another pull or export" in in_process("rm", "new", expect=1).stderr
    (store / "new").rename(tmp_path / "mine")
    (store / "new").symlink_to(tmp_path / "mine")
    in_process("rm", "new")
    assert (tmp_path / "mine/manifest.json").exists()
    assert list(listed()) == ["old", "starter"]


def test_doctor_says_what_runs_and_what_fits(own_home, monkeypatch):
    for module in ("gemkiln.diagnostics.checkup", "gemkiln.scheduler.memory.fitting"):
        monkeypatch.setattr(f"{module}.measure_memory", lambda: Memory(40 * 10**9, 24 * 10**9))
    monkeypatch.setenv("GEMKILN_ISA", "scalar")
    report = json.loads(in_process("doctor", "--json").stdout)
    assert report["kernels"] == {"instruction_set": "scalar", "available": [*instruction_sets()]}
    assert (report["device"], report["disk"]["folder"]) == ("cpu", str(own_home))
    q4, small, q8, full = report["diffusiongemma"].values()
    assert small["least_memory"] < q4["least_memory"]
    assert (q4["fits_memory"], q8["fits_memory"], full["fits_memory"]) == (True, False, False)
    assert 32_768 <= q4["context"] <= q4["largest_context"]
    assert round(q4["bundle_size"] / 1e9) == 17
    assert report["projected_speed"]["soonest"] in report["projected_speed"]["settings"]
    monkeypatch.setenv("GEMKILN_ISA", "mmx")
    faulty = in_process("doctor", expect=1)
    assert "24.0 GB available of 40.0 GB" in faulty.stdout
    assert "does not fit" in faulty.stdout
    assert "GEMKILN_ISA=mmx" in faulty.stderr
