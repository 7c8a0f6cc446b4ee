"""A pull's disk, through kills and damage, with its bound scaled to a small checkpoint."""

import os
import subprocess
import sys
import threading

import pytest

from gemkiln import ExportError
from gemkiln.store.names import disk_used
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import export
from gemkiln_export.hub.connections import CONNECTIONS
from gemkiln_export.hub.repository import Repository
from gemkiln_export.pull import schedule
from gemkiln_export.pull.pull import Pull
from tests.support.pulls import PUBLISHED, SCALED, is_body, pull, resharded
from tests.support.releases import RELEASES, write_release

SHARD, SPARE = "part-00.safetensors", SCALED["SPARE_BYTES"]
SCALED_PULL = f"""
from gemkiln.cli.main import main
from gemkiln_export.pull import schedule
vars(schedule).update({SCALED})
main()
"""
# The small files, the headers and the journal, which are not scaled down.
RECORDS = 100_000


@pytest.fixture
def one_shard(hub, checkpoints):
    """As the real hub does above 50 GB, it refuses to send the shard in one body."""
    hub.repos[PUBLISHED] = resharded(checkpoints("wide"), 1, shuffle=False)
    hub.largest_body = SPARE
    return hub.repos[PUBLISHED][SHARD]


class Gauge:
    """The most that a folder has held, whenever it was called or a file was flushed.

    A pull flushes what it has written before it deletes anything, so no peak is missed.
    """

    def __init__(self, folder, monkeypatch):
        self.folder, self.peak = folder, 0
        monkeypatch.setattr(os, "fsync", self)

    def __call__(self, *_):
        self.peak = max(self.peak, disk_used(self.folder))


def test_one_huge_shard_is_pulled_within_the_bound_through_a_kill(
    hub, one_shard, assert_stored, own_home, monkeypatch
):
    gauge = Gauge(own_home / "models", monkeypatch)
    stalled, killed = threading.Event(), threading.Event()

    def stall(handler, name, content):
        if is_body(handler, name, content) and not killed.is_set():
            gauge()
            if handler.start > 0.6 * len(one_shard):
                stalled.set()
                killed.wait(120)
                return None
        return content

    hub.meddle = stall
    command = [sys.executable, "-c", SCALED_PULL, "pull", "diffusiongemma", "--no-drafter"]
    with subprocess.Popen(command, env=hub.environment) as first:
        try:
            assert stalled.wait(120)
        finally:
            first.kill()
            killed.set()
    gauge()
    hub.fetched.clear()
    Pull(gauge.folder / "diffusiongemma", "q4", None, gauge, gauge).run(Repository(PUBLISHED))
    bound = assert_stored().size + SPARE + RECORDS
    assert gauge.peak <= bound < len(one_shard) + assert_stored().size - SPARE
    assert hub.weights_fetched() < 0.4 * len(one_shard) + SPARE // SCALED["STEPS_IN_SPARE"]


@pytest.mark.parametrize(
    "layout",
    ["in order", "shuffled", "nvfp4-redhat", "int4", pytest.param("cuda", marks=pytest.mark.slow)],
)
def test_any_sharding_gives_the_same_bundle_within_the_stated_disk(
    hub, checkpoints, tmp_path, monkeypatch, layout
):
    source, target = checkpoints("wide"), "cuda" if layout == "cuda" else "cpu"
    if layout in RELEASES:
        source, _ = write_release(layout, source, tmp_path)
    hub.repos["org/other"] = resharded(source, 6, shuffle=layout != "in order")
    gauge, stated = Gauge(tmp_path / "store", monkeypatch), []

    def approve(needs):
        stated.extend([needs, disk_used(gauge.folder), hub.weights_fetched()])

    manifest = Pull(gauge.folder / "model", "q4", None, approve, gauge, target).run(
        Repository("org/other")
    )
    assert manifest.files == export(str(source), tmp_path / "direct", "q4", target=target).files
    needs, used_before, fetched_before = stated
    assert 0.85 * needs.disk < gauge.peak - used_before <= needs.disk
    assert needs.download == hub.weights_fetched() - fetched_before
    assert needs.bundle == manifest.size


def test_parts_that_cannot_wait_are_fetched_again_and_checked_again(
    hub, checkpoints, tmp_path, monkeypatch
):
    source, _ = write_release("nvfp4-redhat", checkpoints("wide"), tmp_path)
    hub.repos[PUBLISHED] = resharded(source, 1, shuffle=True)
    monkeypatch.setattr(schedule, "SPARE_BYTES", 400_000)
    monkeypatch.setattr(schedule.Step, "written", 0)  # as if the bundle left no room
    arguments = "diffusiongemma", "--precision", "q4"
    seen = set()

    def damage_a_repeat(handler, name, content):
        if is_body(handler, name, content):
            if handler.start in seen:
                return bytes([content[0] ^ 1]) + content[1:]
            seen.add(handler.start)
        return content

    hub.meddle = damage_a_repeat
    assert "arrived damaged" in pull(*arguments, expect=1)
    hub.meddle = lambda _handler, _name, content: content
    pull(*arguments)
    direct = export(str(source), tmp_path / "direct", "q4")
    assert open_bundle("diffusiongemma").manifest.files == direct.files


@pytest.mark.parametrize(
    "damage, message", [(b"\0\0", "arrived damaged"), (b"\xff\x7f", "NaN.*may be at fault")]
)
def test_damage_that_was_exported_and_deleted_before_a_stop_is_still_caught(
    hub, one_shard, assert_stored, own_home, damage, message
):
    at = len(one_shard) // 8 * 2

    def alter(handler, name, content):
        if is_body(handler, name, content) and 0 <= (index := at - handler.start) < len(content):
            return content[:index] + damage + content[index + 2 :]
        return content

    def stop(done, total, _label):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    hub.meddle, place = alter, own_home / "models/diffusiongemma"
    with pytest.raises(ExportError, match=message):
        with pytest.raises(KeyboardInterrupt):
            Pull(place, "q4", None, lambda _: None, stop).run(Repository(PUBLISHED))
        Pull(place, "q4", None, lambda _: None, lambda *_: None).run(Repository(PUBLISHED))
    assert not place.exists()
    hub.meddle = lambda _handler, _name, content: content
    pull()
    assert_stored()


def test_several_connections_are_open_at_once(hub, one_shard, assert_stored, monkeypatch):
    monkeypatch.setattr(schedule, "SPARE_BYTES", 10**9)
    monkeypatch.setattr(schedule, "PARTS_IN_SPARE", 5_000)
    together, arrivals = threading.Barrier(CONNECTIONS, timeout=30), iter(range(CONNECTIONS))

    def meet(handler, name, content):
        if is_body(handler, name, content) and next(arrivals, None) is not None:
            together.wait()
        return content

    hub.meddle = meet
    pull()
    assert_stored()
    assert not together.broken
