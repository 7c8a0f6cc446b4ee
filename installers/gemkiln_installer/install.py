"""An install, which is also an upgrade or a repair. The old version runs until the very end."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gemkiln_installer import InstallError, data, launchers, machine, say
from gemkiln_installer.description import INSTALLER, MODELS, WHEELS
from gemkiln_installer.environment import QUESTION, Environment
from gemkiln_installer.kit import Kit
from gemkiln_installer.prefix import Prefix, State, identity_of, processes_in, remove_version

# For compiled Python files, the starter's bundle and the file system's own use.
SPARE_BYTES = 300 * 10**6


@dataclass
class Install:
    kit: Kit
    prefix: Prefix
    state: State
    python: str | None
    with_models: bool
    allow_cpu: bool

    def run(self) -> None:
        self._clear_leftovers()
        python = self.check()
        with self.prefix.locked() as lock:
            self.prefix.log.write_text("")
            old = self.prefix.current()
            if old and self._is_this_kit(old) and self._passes(old, lock):
                with data.adding(self.kit, self._models()):
                    launchers.write_commands(self.prefix, self.state, python)
                say(f"gemkiln {self.kit.description.version} was already installed.")
            else:
                self._replace(old, python, lock)
            launchers.integrate(self.prefix, self.state)
        self._warn_of_data()
        self._start(changed=old != self.prefix.current())

    def check(self) -> str:
        """Raises with all that is wrong, or returns the Python to use."""
        kit, models = self.kit.description, self._models()
        found = machine.inspect(kit, self.python)
        size = kit.installed_size + kit.size_of(WHEELS) + SPARE_BYTES
        needs = [
            (
                self.prefix.folder,
                0 if self._is_this_kit(self.prefix.current()) else size,
                "--prefix",
            ),
            (Path(self.state.data), sum(kit.size_of(f"{MODELS}/{n}") for n in models), "--data"),
        ]
        problems = [
            *self.kit.incomplete(),
            *machine.problems(kit, found, needs_gpu=self._needs_gpu, models=list(models)),
            *self.prefix.problems(),
            *machine.disk_problems(needs),
        ]
        if problems:
            listed = "".join(f"\n  - {problem}" for problem in problems)
            raise InstallError(f"gemkiln cannot be installed here.{listed}")
        assert found.python
        return found.python.path

    @property
    def _needs_gpu(self) -> bool:
        return self.kit.description.needs_driver and not self.allow_cpu

    def _models(self) -> dict[str, Path]:
        return data.models_to_add(self.kit, Path(self.state.data)) if self.with_models else {}

    def _is_this_kit(self, version: Path | None) -> bool:
        return version is not None and identity_of(version) == self.kit.description.identity

    def _clear_leftovers(self) -> None:
        """Before the disk is measured."""
        if self.prefix.problems() or not self.prefix.versions.is_dir():
            return
        with self.prefix.locked():
            partials = [data.partial_of(place) for place in self._models().values()]
            if leftovers := [*self.prefix.unfinished(), *filter(Path.exists, partials)]:
                say("An earlier install was interrupted. Removing what it left.")
            for leftover in leftovers:
                shutil.rmtree(leftover, ignore_errors=True)

    def _passes(self, version: Path, lock: int) -> bool:
        for name in self.kit.description.under(WHEELS):
            self.kit.check(name)
        manager = version / INSTALLER
        if not (manager.exists() and manager.read_bytes() == self.kit.read(INSTALLER)):
            return False
        try:
            self._test(Environment(version, self.prefix.log, lock), None)
        except InstallError as error:
            say(f"{error} Installing it afresh.")
            return False
        return True

    def _replace(self, old: Path | None, python: str, lock: int) -> None:
        folder = self.prefix.new_version(self.kit.description.version)
        new = Environment(folder, self.prefix.log, lock)
        is_repair = self._is_this_kit(old)
        keep = self.prefix.previous() if is_repair else old
        try:
            new.build(self.kit, python)
            self._test(new, Environment(old, self.prefix.log, lock) if old else None)
            with data.adding(self.kit, self._models()):
                self.prefix.save(self.state)
                launchers.write_commands(self.prefix, self.state, python)
                self.prefix.switch_to(folder)
        finally:
            if self.prefix.current() != folder:
                remove_version(folder)
        self.prefix.prune(keep)
        say(f"Installed gemkiln {self.kit.description.version} in {self.prefix.folder}.")
        if keep:
            manage = launchers.command_name(self.prefix, "gemkiln-manage")
            say(f"The earlier version is kept. To go back to it: {manage} rollback")

    def _test(self, new: Environment, old: Environment | None) -> None:
        """A kernel that fails has a fallback, so the doctor's faults stop only a step backwards."""
        say("Testing")
        report, is_well = new.doctor(self.state.data)
        say(report)
        was_well = False
        if old and not is_well:
            with suppress(InstallError):
                was_well = old.doctor(self.state.data)[1]
        if was_well:
            raise InstallError(
                "The doctor finds a fault that the installed version has not. Please report it."
            )
        answer = new.ask_starter("cuda" if self._needs_gpu else "auto")
        say(f"> {QUESTION}\n{answer}")

    def _warn_of_data(self) -> None:
        for name in data.incomplete_models(self.kit, Path(self.state.data)):
            say(f"Warning: {name} is damaged. Run `gemkiln rm {name}`, and install this again.")
        if (home := os.environ.get("GEMKILN_HOME")) and Path(home) != Path(self.state.data):
            say(f"Warning: while GEMKILN_HOME is set, gemkiln uses {home}, not {self.state.data}.")

    def _start(self, *, changed: bool) -> None:
        address = f"http://127.0.0.1:{self.state.port}"
        if launchers.has_service(self.state):
            launchers.systemctl("daemon-reload")
            launchers.systemctl("stop", launchers.UNIT)  # its version, port or data may be others
            is_free = machine.is_port_free(self.state.port)
            if launchers.systemctl("enable", launchers.UNIT) and launchers.start_service():
                taken = (
                    f"Warning: another program has port {self.state.port}. Choose another --port."
                )
                say(f"\nThe service is starting. Open {address}" if is_free else taken)
                return
            say("Warning: systemd did not start the service. From a login session, run:")
            say("  systemctl --user enable --now gemkiln")
        elif changed and processes_in(self.prefix.versions):
            say("gemkiln is still running in the earlier version. Stop it first.")
        serve = f"{launchers.command_name(self.prefix, 'gemkiln')} serve --port {self.state.port}"
        say(f"\nStart it with: {serve}\nThen open {address}")
