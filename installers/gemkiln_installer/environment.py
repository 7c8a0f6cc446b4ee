"""Builds a version's Python environment from the kit, and tests it."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from gemkiln_installer import InstallError, say
from gemkiln_installer.description import DESCRIPTION, INSTALLER, LICENCES, REQUIREMENTS, WHEELS
from gemkiln_installer.kit import Kit

QUESTION, ANSWER = "Count from 1 to 5", "1 2 3 4 5"
# What the starter's reply does not load, with compiled code of its own.
PAGE_MODULES = "gemkiln_ui.site, gemkiln.server.listener, pillow_heif, pypdfium2"
FULL_DISK = ("No space left on device", "Disk quota exceeded")


class Environment:
    def __init__(self, folder: Path, log: Path, lock: int) -> None:
        self.folder, self._log, self._lock = folder, log, lock
        self._scratch = folder / "scratch"
        self._python = str(folder / "env/bin/python")

    def build(self, kit: Kit, python: str) -> None:
        say("Checking and copying the packages")
        for name in (DESCRIPTION, INSTALLER, LICENCES, REQUIREMENTS):
            kit.copy(name, self.folder / name)
        for name in kit.description.under(WHEELS):
            kit.copy(name, self._scratch / name)
        say("Installing them")
        venv = [python, "-I", "-m", "venv", "--without-pip", str(self.folder / "env")]
        self._run("Making the environment", venv)
        [pip] = (self._scratch / WHEELS).glob("pip-*.whl")  # it runs from its own wheel
        options = ["--no-index", "--no-deps", "--require-hashes", "--no-cache-dir", "--no-compile"]
        places = ["--find-links", WHEELS, "--requirement", f"../{REQUIREMENTS}"]
        self._run("pip", [self._python, "-I", f"{pip}/pip", "install", *options, *places])
        # No `pip check`: it fails on a platform tag misspelled inside one of NVIDIA's wheels.
        shutil.rmtree(self._scratch)

    def doctor(self, data: str) -> tuple[str, bool]:
        """Its report, and whether it found all well."""
        done = self._gemkiln(["doctor"], data)
        if done.returncode and not done.stdout:
            raise self._failure("gemkiln doctor", done)
        return (done.stdout + done.stderr).rstrip(), not done.returncode

    def ask_starter(self, device: str) -> str:
        """In a data folder of its own, so that the user's default model stays what it is."""
        words = ["chat", "starter", "--device", device, "--context", "1024", "--seed", "1"]
        try:
            self._run("Loading the page", [self._python, "-I", "-c", f"import {PAGE_MODULES}"])
            done = self._gemkiln([*words, "-p", QUESTION], str(self._scratch / "data"))
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
        if done.returncode:
            raise self._failure("The starter's reply", done)
        if ANSWER not in done.stdout:
            raise InstallError(
                f'Asked to "{QUESTION}", the starter said {done.stdout.strip()!r:.200}. This '
                f"version computes wrongly on this machine: please report it, with {self._log}."
            )
        return done.stdout.strip()

    def _gemkiln(self, words: list[str], data: str) -> subprocess.CompletedProcess[str]:
        return self._call([self._python, "-I", "-m", "gemkiln", *words], GEMKILN_HOME=data)

    def _run(self, what: str, command: list[str]) -> None:
        if (done := self._call(command)).returncode:
            raise self._failure(what, done)

    def _call(self, command: list[str], **variables: str) -> subprocess.CompletedProcess[str]:
        """The user's settings must not lead pip or Python to a network or other packages."""
        self._scratch.mkdir(parents=True, exist_ok=True)
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "PYTHON"))}
        quiet = {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        try:
            done = subprocess.run(
                command,
                cwd=self._scratch,
                env={**kept, **quiet, "TMPDIR": str(self._scratch), **variables},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                pass_fds=[self._lock],
            )
        except FileNotFoundError:
            raise InstallError(f"{command[0]} is missing. Install the kit again.") from None
        if not any(words in done.stderr for words in FULL_DISK):
            with self._log.open("a", encoding="utf-8", errors="replace") as log:
                log.write(f"$ {' '.join(command)}\n{done.stdout}{done.stderr}\n")
        return done

    def _failure(self, what: str, done: subprocess.CompletedProcess[str]) -> InstallError:
        if any(words in done.stderr for words in FULL_DISK):
            return InstallError(f"The disk of {self.folder} is full. Free some, and try again.")
        said = (done.stderr.strip() or done.stdout.strip()).splitlines()
        reason = said[-1] if said else f"it ended with status {done.returncode}"
        return InstallError(f"{what} failed: {reason.rstrip('.')}. {self._log} has the details.")
