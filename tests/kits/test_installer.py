"""install.sh and gemkiln-manage, on small kits."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gemkiln import Appliance, GemkilnError
from gemkiln.store.opening import open_bundle
from gemkiln_installer import data, machine
from gemkiln_installer.kit import Kit
from gemkiln_kit.models import gather
from gemkiln_kit.platforms import PLATFORMS
from tests.support.kits import flip_a_bit, small_kit
from tests.support.serving import running, wait_until
from tests.support.tools import ROOT, program, run


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


@pytest.fixture
def user(tmp_path):
    """With nothing on PATH but Python, and a systemctl that notes its arguments."""
    home, tools = tmp_path / "home", tmp_path / "tools"
    home.mkdir(), tools.mkdir()
    (tools / "python3").symlink_to(os.path.realpath(sys.executable))
    (tools / "systemctl").write_text(f'#!/bin/sh\necho "$*" >>{shlex.quote(str(home))}/systemctl\n')
    (tools / "systemctl").chmod(0o755)
    prefix = home / "my apps/it's 100% $gemkiln"
    env = {"HOME": str(home), "PATH": str(tools), "PIP_INDEX_URL": "none", "PIP_USER": "1"}

    def command(kit, *flags):
        script = kit / "install.sh" if kit.is_dir() else kit.with_name("install.sh")
        return [shutil.which("bash"), script, "--prefix", prefix, *flags]

    def said(*words, expect=0):
        done = run(*words, expect=expect, env=env)
        return done.stdout + done.stderr

    return SimpleNamespace(
        home=home,
        prefix=prefix,
        data=home / ".local/share/gemkiln",
        env=env,
        command=command,
        install=lambda kit, *flags, expect=0: said(*command(kit, *flags), expect=expect),
        manage=lambda *words, expect=0: said(prefix / "bin/gemkiln-manage", *words, expect=expect),
        version=lambda: said(home / ".local/bin/gemkiln", "version").split()[0],
        versions=lambda: sorted(path.name for path in (prefix / "versions").iterdir()),
    )


def test_install_again_upgrade_roll_back_and_uninstall(user, tmp_path, bundles):
    first = small_kit(tmp_path, bundles={"small": open_bundle(bundles())}, part_size=500_000)
    assert len([*first.parent.glob("kit.tar.0*")]) > 3
    said = user.install(first, "--port", port := free_port(), "--service", "--desktop")
    assert "a report" in said and "1 2 3 4 5" in said and f"http://127.0.0.1:{port}" in said
    assert open_bundle(user.data / "models/small").manifest == open_bundle(bundles()).manifest
    assert "no earlier version" in user.manage("rollback", expect=1)
    assert "already installed" in user.install(first)
    (user.data / "conversations.sqlite").write_text("kept")

    other = {"small": open_bundle(bundles("plain", "q8"))}
    with tarfile.open(small_kit(tmp_path, "2.0", bundles=other)) as tar:
        tar.extractall(tmp_path, filter="data")
    assert f":{port}" in user.install(tmp_path / "gemkiln-kit")
    assert (user.version(), user.versions()) == ("2.0", ["1.0-1", "2.0-1"])
    assert len([*(user.data / "models").iterdir()]) == 2
    assert open_bundle(user.data / "models/small").manifest.precision == "full"
    user.manage("rollback")
    assert (user.version(), "Previous  2.0-1" in user.manage("status")) == ("1.0", True)
    user.install(small_kit(tmp_path, "3.0"))
    assert user.versions() == ["1.0-1", "3.0-1"]

    unit = (user.home / ".config/systemd/user/gemkiln.service").read_text()
    [start] = re.findall("ExecStart=(.*)", unit.replace("%%", "%").replace("$$", "$"))
    assert run(*shlex.split(start), env=user.env).stdout == f"3.0 {user.data} serve --port {port}\n"
    entry = (user.home / ".local/share/applications/gemkiln.desktop").read_text()
    assert r"""100%% \\$gemkiln/bin/gemkiln-manage" open""" in entry
    assert "are kept" in user.manage("uninstall")
    calls = [line.split()[1] for line in (user.home / "systemctl").read_text().splitlines()]
    assert [call for call in calls if call not in ("daemon-reload", "enable", "stop")] == [
        *("reset-failed", "start") * 3,
        *("reset-failed", "try-restart", "reset-failed", "start", "disable"),
    ]
    # Starts that each fail after an hour still use up the burst.
    limit = dict(re.findall(r"StartLimit(\w+)=(\d+)", unit))
    assert int(limit["IntervalSec"]) > 3600 * int(limit["Burst"])
    left = {path for path in user.home.rglob("*") if not path.is_dir()} - {user.home / "systemctl"}
    assert user.data / "conversations.sqlite" in left
    assert all(user.data in path.parents for path in left)


def test_a_purge_removes_only_what_is_gemkilns(user, tmp_path, bundles):
    mine = [user.home / name for name in ("models/mine/manifest.json", "bench/results.csv")]
    for path in mine:
        path.parent.mkdir(parents=True)
        path.touch()
    (user.home / "real").mkdir()
    user.prefix.parent.symlink_to("real")
    user.install(small_kit(tmp_path, bundles={"a": open_bundle(bundles())}), "--data", user.home)
    (user.home / "conversations.sqlite").touch()
    hanging = user.env | {"HANG": str(started := tmp_path / "started")}
    with subprocess.Popen([user.prefix / "bin/gemkiln", "chat"], env=hanging) as chat:
        wait_until(started.exists)
        try:
            assert f"process {chat.pid}" in user.manage("uninstall", "--purge", expect=1)
        finally:
            chat.kill()
    user.manage("uninstall", "--purge")
    assert all(path.exists() for path in mine)
    assert [*user.home.glob("models/*"), *user.home.glob("conv*")] == [user.home / "models/mine"]


def test_a_purge_leaves_nothing_of_a_folder_that_the_page_has_used(own_home):
    with running(Appliance("starter"), with_page=True):
        assert {"starter", "writers"} < {path.name for path in own_home.iterdir()}
    data.purge(own_home)
    assert not own_home.exists()


@pytest.mark.slow
def test_no_failed_upgrade_harms_the_install_and_a_broken_one_is_repaired(user, tmp_path, bundles):
    user.install(first := small_kit(tmp_path))
    damaged = small_kit(tmp_path, "2.0")
    flip_a_bit(damaged, damaged.stat().st_size // 2)
    bad_model = small_kit(tmp_path, "2.0", bundles={"a": open_bundle(bundles())})
    with tarfile.open(bad_model) as tar:
        flip_a_bit(bad_model, tar.getmember("gemkiln-kit/models/a/model.json").offset_data)
    assert "model.json does not match" in user.install(bad_model, "--check", expect=1)
    in_parts = small_kit(tmp_path, "2.0", part_size=500_000)
    in_parts.with_name("kit.tar.003").unlink()
    for kit, cause in (
        (damaged, ".whl does not match its checksum"),
        (bad_model, "model.json does not match its checksum"),
        (in_parts, "found up to kit.tar.002"),
        (small_kit(tmp_path, "2.0", answer="7 7 7"), "said '7 7 7'"),
        (small_kit(tmp_path, "2.0", fault="Error: a kernel"), "The doctor finds a fault"),
    ):
        said = user.install(kit, expect=1)
        assert cause in said and "is unchanged" in said
        assert (user.version(), user.versions()) == ("1.0", ["1.0-1"])
    assert not [*user.data.glob("models/*")]
    flip_a_bit(damaged, 5000)
    assert "is damaged, or is no gemkiln kit" in user.install(damaged, expect=1)

    next(user.prefix.glob("current/env/lib/*/site-packages/pypdfium2.py")).unlink()
    assert "Installing it afresh" in user.install(first)
    assert (user.version(), user.versions()) == ("1.0", ["1.0-2"])


def test_a_stopped_or_killed_upgrade_leaves_the_old_version(user, tmp_path):
    user.install(small_kit(tmp_path))
    newer, testing = small_kit(tmp_path, "2.0"), tmp_path / "testing"
    for number, left in ((signal.SIGTERM, []), (signal.SIGKILL, ["2.0-1"])):
        testing.unlink(missing_ok=True)
        how = {"env": user.env | {"HANG": str(testing)}, "start_new_session": True, "text": True}
        with subprocess.Popen(user.command(newer), stderr=subprocess.PIPE, **how) as installer:
            wait_until(testing.exists)
            assert "Another install is at work" in user.install(newer, expect=1)
            os.killpg(installer.pid, number)
            assert ("Interrupted" in installer.stderr.read()) == (not left)
        assert (user.version(), user.versions()) == ("1.0", ["1.0-1", *left])
    assert "no earlier version" in user.manage("rollback", expect=1)
    assert "An earlier install was interrupted" in user.install(newer)
    assert user.version() == "2.0"


def test_all_that_is_wrong_is_said_at_once_and_nothing_is_written(user, tmp_path):
    kit = small_kit(tmp_path, architecture="riscv64", python="3.77", glibc="2.99")
    user.prefix.mkdir(parents=True)
    (user.prefix / "notes").touch()
    said = user.install(kit, "--data", user.prefix / "notes/data", expect=1)
    for cause in ("on riscv64", "Python 3.77", "glibc 2.99", "other files", "cannot be written"):
        assert cause in said
    assert [*user.prefix.iterdir()] == [user.prefix / "notes"]


def test_the_driver_the_memory_and_the_disk_are_checked(tmp_path, bundles):
    kit = Kit(small_kit(tmp_path, bundles={"a": open_bundle(bundles())})).description
    sound = replace(machine.inspect(kit, None), driver=13_000)
    assert not [*machine.problems(kit, sound, needs_gpu=True, models=["a"])]
    poor = replace(sound, driver=12_080, total_memory=10**6, available_memory=10**6)
    poor = replace(poor, python=replace(sound.python, lacking=["sqlite3"]))
    said = " ".join(machine.problems(kit, poor, needs_gpu=True, models=["a"]))
    for cause in ("one for CUDA 12", "The self-test needs", "The model a needs", "lacks sqlite3"):
        assert cause in said
    share = shutil.disk_usage(tmp_path).free * 6 // 10
    needs = [(tmp_path / "a", share, "--prefix"), (tmp_path / "b", share, "--data")]
    assert not [*machine.disk_problems(needs[:1])]
    assert "--prefix and --data" in " ".join(machine.disk_problems(needs))


def test_the_launcher_starts_the_server_and_opens_its_page(user, tmp_path):
    user.install(small_kit(tmp_path), "--port", port := free_port())
    user.env["BROWSER"] = f"{shutil.which('echo')} opened %s"
    assert f"opened http://127.0.0.1:{port}" in user.manage("open")


def test_a_model_is_a_bundle_a_stored_name_or_a_checkpoint(bundles, checkpoints, own_home):
    source, spark = checkpoints(), PLATFORMS["spark"]
    [(name, pulled)] = gather([str(source), "starter"], spark).items()
    assert (name, pulled.folder.name) == (source.name, f"{source.name}-cuda")
    assert pulled.manifest.target == "cuda"
    assert [*gather([pulled.folder.name, str(bundles())], spark)] == [f"{name}-cuda", "plain-full"]
    with pytest.raises(GemkilnError, match="is for a GPU"):
        gather([pulled.folder.name], PLATFORMS["x86_64-cpu"])


def test_the_builder_refuses_before_it_builds(tmp_path):
    (tmp_path / "old.tar.001").touch()
    for flags, cause in (
        (["-o", tmp_path / "old.tar"], "already exists"),
        (["-o", tmp_path / "new.tar", "--python", "3.9"], "does not run on Python 3.9"),
    ):
        build = [sys.executable, "-m", "gemkiln_kit", "--platform", "spark", *flags]
        assert cause in run(*build, cwd=ROOT / "installers", expect=1).stderr


def test_shellcheck_finds_nothing():
    files = [
        path for folder in (".ci", "installers", "scripts") for path in (ROOT / folder).iterdir()
    ]
    scripts = [
        f for f in files if f.is_file() and f.read_bytes().startswith(b"#!/usr/bin/env bash")
    ]
    assert ROOT / "installers/install.sh" in scripts
    run(program("shellcheck"), *scripts)
