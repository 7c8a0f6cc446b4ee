"""A real kit's whole life, on a machine without a network."""

import os
import platform
import re
import shutil
import signal
import tarfile

import pytest
from PIL import Image

from gemkiln.store.starter import CHECKPOINT, starter_bundle
from gemkiln_kit import __main__ as builder
from tests.support.kits import flip_a_bit, offline_machine, open_folder, small_kit
from tests.support.serving import wait_until
from tests.support.tools import ROOT, lacking, run

pytestmark = [
    pytest.mark.kits,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="it installs an x86_64 kit"),
]
SYSTEM_PYTHON = "/usr/bin/python3"
CLIENT = """
import json, sys, urllib.request
address, action = sys.argv[1:3]

def call(route, body=None):
    request = urllib.request.Request(address + route, body, {"Content-Type": "application/json"})
    return urllib.request.urlopen(request).read().decode()

assert "New chat" in call("/") and "function start" in call("/page/static/main.js")
if action != "list":
    file = json.loads(call("/page/files?name=a.png", open(action, "rb").read()))
    asked = {"text": "What colour is this?", "files": [file]}
    print(call("/page/send", json.dumps(asked).encode()).splitlines()[-1])
print(call("/page/conversations"), call("/v1/models"))
"""


@pytest.fixture(scope="module")
def folder():
    with open_folder() as made:
        yield made


@pytest.fixture(scope="module")
def kits(folder, tmp_path_factory):
    """One in parts and with a model, and one of a later version."""
    version = run(SYSTEM_PYTHON, "-c", "import sys; print('%d.%d' % sys.version_info[:2])").stdout
    if int(version.split(".")[1]) < 11:
        lacking("A system Python from 3.11 on")
    shutil.copytree(starter_bundle(), model := tmp_path_factory.mktemp("model") / "toy")
    flags = ["--platform", "x86_64-cpu", "--python", version.strip()]
    parts = ["-o", folder / "old.tar", "--part-mb", 200, "--model", model]
    run(ROOT / "installers/build-kit", *flags, *parts)

    later = tmp_path_factory.mktemp("later") / "source"
    shutil.copytree(ROOT, later, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    project = (later / "pyproject.toml").read_text()
    (later / "pyproject.toml").write_text(re.sub('(?m)^version = ".*"', 'version = "99"', project))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "SOURCE", later)
        builder.build_kit("x86_64-cpu", folder / "new.tar", python=version.strip())
    return folder / "old.tar", folder / "new.tar"


def test_it_installs_serves_upgrades_rolls_back_and_uninstalls(folder, kits):
    old, new = kits
    Image.new("RGB", (64, 48), "blue").save(photo := folder / "photo.png")
    shutil.copytree(CHECKPOINT, folder / "checkpoint")
    with offline_machine(folder, SYSTEM_PYTHON) as machine:
        prefix = machine.home / "my programs/gem kiln"
        gemkiln, manage = prefix / "bin/gemkiln", prefix / "bin/gemkiln-manage"
        install = ["bash", folder / "install.sh"]

        def installing(kit, expect=0):
            return machine.run(*install, kit, "--prefix", prefix, expect=expect)

        def serving(action):
            with machine.start(gemkiln, "serve", "--port", 0) as server:
                address = next(filter(None, (re.search(r"at (http\S+)", s) for s in server.stdout)))
                try:
                    return machine.run("python3", "-c", CLIENT, address[1], action)
                finally:
                    server.terminate()
                    assert server.wait(60) == 0

        def assert_unharmed():
            assert machine.run(gemkiln, "--version").strip() != "99"
            assert "1 2 3" in machine.run(gemkiln, "chat", "toy", "-p", "Count from 1 to 3")

        def start_upgrade():
            upgrade = machine.start(*install, new, "--prefix", prefix)
            packages = "99-1/env/lib/*/site-packages/*"
            wait_until(lambda: any(machine.outside(prefix / "versions").glob(packages)), 300)
            return upgrade

        facts = "import os; print(os.getuid(), open('/proc/net/route').read().count('\\n'))"
        user, routes = map(int, machine.run("python3", "-c", facts).split())
        assert (user != 0 or os.geteuid() != 0) and routes <= 1

        said = installing(old)
        assert "Kernels" in said and "Counting: 1 2 3 4 5" in said and "http://127.0.0.1" in said
        said = serving(photo)
        assert "The main colour is blue." in said and '"id":"toy"' in said
        machine.run(gemkiln, "export", folder / "checkpoint", "-o", machine.home / "exported")

        shutil.copy(new, damaged := folder / "damaged.tar")
        with tarfile.open(damaged) as tar:
            flip_a_bit(damaged, next(m for m in tar if "/numpy-" in m.name).offset_data + 999)
        assert re.search(r"numpy-\S+ does not match its checksum", installing(damaged, 1))
        damaged.unlink()
        (arm := small_kit(folder, architecture="aarch64")).parent.chmod(0o755)
        assert "for Linux on aarch64" in installing(arm, 1)
        assert_unharmed()

        used = shutil.disk_usage(machine.outside(machine.home)).used
        machine.resize_disk(used + 10**8)
        assert re.search(r"has \d+ MB free, and [\d.]+ GB is needed", installing(new, 1))
        machine.resize_disk("8g")
        with start_upgrade() as upgrade:
            machine.resize_disk(shutil.disk_usage(machine.outside(machine.home)).used + 10**7)
            said = upgrade.stdout.read()
        assert upgrade.returncode == 1 and "is full" in said and "Traceback" not in said
        machine.resize_disk("8g")
        assert_unharmed()

        with start_upgrade() as upgrade:
            os.killpg(upgrade.pid, signal.SIGKILL)
            upgrade.stdout.read()
        assert_unharmed()
        assert "was interrupted" in machine.run(manage, "status")

        assert "An earlier install was interrupted" in installing(new)
        assert machine.run(gemkiln, "--version").strip() == "99"
        assert "What colour is this?" in serving("list")
        machine.run(manage, "rollback")
        assert_unharmed()
        machine.run(manage, "uninstall")
        data = machine.outside(machine.home / ".local/share/gemkiln")
        assert not machine.outside(prefix).exists()
        assert (data / "conversations.sqlite").exists() and (data / "models/toy").exists()
        installing(new)
        machine.run(manage, "uninstall", "--purge")
        assert not data.exists()
