"""Kits around a stand-in for gemkiln, and a machine of its own in which to install real ones."""

import ensurepip
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gemkiln_kit.archive import write_kit
from gemkiln_kit.contents import contents
from gemkiln_kit.platforms import PLATFORMS
from tests.support.tools import lacking, program, run

HERE = replace(
    PLATFORMS["x86_64-cpu"],
    architecture=platform.machine(),
    python="{}.{}".format(*sys.version_info),
)
STAND_IN = """
import os, sys, time
command = sys.argv[1]
if command == "chat":
    if os.environ.get("HANG"):
        open(os.environ["HANG"], "w").close()
        time.sleep(60)
    print({answer!r})
elif command == "serve" and "BROWSER" in os.environ:
    import socket
    with socket.create_server(("127.0.0.1", int(sys.argv[3]))).accept()[0] as client:
        client.recv(999), client.send(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
elif command == "doctor":
    print("a report")
    sys.exit({fault!r})
else:
    print({version!r}, os.environ["GEMKILN_HOME"], *sys.argv[1:])
"""
EMPTY_MODULES = ("gemkiln/server/listener", "gemkiln_ui/site", "pillow_heif", "pypdfium2")
NOBODY = 65534
LOOPBACK_UP = (
    "import fcntl, socket, struct, sys;"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1));"
    "print(flush=True); sys.stdin.read()"
)


def small_kit(
    folder, version="1.0", answer="1 2 3 4 5", fault=None, bundles=None, part_size=None, **machine
):
    """The real installer and pip, with a gemkiln that installs in a moment."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    wheel, info = folder / f"gemkiln-{version}-py3-none-any.whl", f"gemkiln-{version}.dist-info"
    files = {f"{name}.py": "" for name in EMPTY_MODULES} | {
        "gemkiln/__main__.py": STAND_IN.format(version=version, answer=answer, fault=fault),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: gemkiln\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    places = (Path(ensurepip.__file__).with_name("_bundled"), Path("/usr/share/python-wheels"))
    pip = next((w for place in places for w in place.glob("pip-*.whl")), None) or lacking("pip")
    glibc = machine.pop("glibc", "2.17")
    entries = contents(replace(HERE, **machine), [wheel, pip], bundles or {}, glibc)
    write_kit(entries, folder / "kit.tar", part_size, lambda *_: None)
    return folder / "kit.tar"


def flip_a_bit(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        [byte] = file.read(1)
        file.seek(at)
        file.write(bytes([byte ^ 1]))


class Offline:
    """A user without root, with loopback alone, a disk of its own, and only bash and Python."""

    def __init__(self, holder, folder, own_users):
        self._entry = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
        self._drop = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        if own_users:
            self._entry, self._drop = [*self._entry, "--user", "--preserve-credentials"], []
        self.folder, self.home = folder, folder / "a home"
        self.variables = {"HOME": self.home, "PATH": folder / "bin", "LANG": "C.UTF-8"}
        self._root = Path(f"/proc/{holder.pid}/root")

    def outside(self, path):
        """The path by which a test reaches a file of the machine's own disk."""
        return self._root / path.relative_to("/")

    def prepare(self, *command):
        return run(*self._entry, *command)

    def command(self, *words):
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        return [str(w) for w in (*self._entry, *self._drop, "env", "-i", *variables, *words)]

    def run(self, *words, expect=0):
        done = run(*self.command(*words), expect=expect)
        return done.stdout + done.stderr

    def start(self, *words):
        pipes = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "stdin": subprocess.DEVNULL,
        }
        return subprocess.Popen(self.command(*words), text=True, start_new_session=True, **pipes)

    def resize_disk(self, size):
        self.prepare("mount", "-o", f"remount,size={size}", self.home)


@contextmanager
def offline_machine(folder, python, own_users=False):
    """`folder` must be open to every user. With `own_users`, it can have its own binfmt_misc."""
    (folder / "bin").mkdir()
    (folder / "bin/python3").symlink_to(python)
    (folder / "bin/bash").symlink_to(shutil.which("bash"))
    users = ["--map-root-user"] if os.geteuid() or own_users else []
    command = [program("unshare"), *users, "--net", "--mount", sys.executable, "-c", LOOPBACK_UP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            lacking("The right to make namespaces")
        machine = Offline(holder, folder, bool(users))
        machine.home.mkdir()
        machine.prepare("mount", "-t", "tmpfs", "-o", "size=8g,mode=777", "disk", machine.home)
        yield machine


@contextmanager
def open_folder():
    """pytest's own are closed to other users."""
    with tempfile.TemporaryDirectory(prefix="gemkiln-kits-") as name:
        Path(name).chmod(0o755)
        yield Path(name)
