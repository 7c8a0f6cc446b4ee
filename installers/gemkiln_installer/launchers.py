"""The ways to start gemkiln: commands, a systemd user service and a desktop entry."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from gemkiln_installer import say
from gemkiln_installer.data import xdg_folder
from gemkiln_installer.description import INSTALLER
from gemkiln_installer.prefix import Prefix, State, write_whole

COMMANDS = ("gemkiln", "gemkiln-manage")
UNIT = "gemkiln.service"
# The link is resolved first, so that a server keeps to its own version through an upgrade.
COMMAND = """\
#!/bin/sh
version=$(cd -P {link} && pwd) || exit
unset PYTHONPATH PYTHONHOME
[ -n "$GEMKILN_HOME" ] || export GEMKILN_HOME={data}
{start}
"""
# The stop's timeout is longer than the minute in which the server finishes its replies.
# systemd gives up only if all the starts of a burst fall within the interval, and one start may
# take many minutes to fail.
SERVICE = """\
[Unit]
Description=gemkiln, a private DiffusionGemma
StartLimitIntervalSec=86400
StartLimitBurst=5

[Service]
ExecStart=/bin/sh {command} serve --port {port}
Restart=on-failure
RestartSec=10
KillMode=mixed
TimeoutStopSec=75

[Install]
WantedBy=default.target
"""
DESKTOP_ENTRY = """\
[Desktop Entry]
Type=Application
Name=gemkiln
Comment=Chat with DiffusionGemma on this machine
Exec=/bin/sh {command} open
Icon={icon}
Terminal=true
Categories=Utility;
"""


def write_commands(prefix: Prefix, state: State, python: str) -> None:
    """The manager runs on the system's Python, so that it can roll a broken version back."""
    manager = f'{shlex.quote(python)} -I "$version/{INSTALLER}" {shlex.quote(str(prefix.folder))}'
    starts = ('"$version/env/bin/python" -I -m gemkiln', manager)
    for name, start in zip(COMMANDS, starts):
        places = {"link": shlex.quote(str(prefix.link)), "data": shlex.quote(state.data)}
        write_whole(prefix.bin / name, COMMAND.format(**places, start=f'exec {start} "$@"'), 0o755)


def integrate(prefix: Prefix, state: State) -> None:
    """A failure here only warns, since the install works without any of it."""
    steps = [_link_commands, *[_add_service] * state.service, *[_add_entry] * state.desktop]
    for step in steps:
        try:
            step(prefix, state)
        except OSError as error:
            say(f"Warning: cannot write {error.filename}: {error.strerror}.")
    prefix.save(state)


def remove_outside(state: State) -> None:
    for path in map(Path, state.outside):
        path.unlink(missing_ok=True)
    if state.service:
        systemctl("daemon-reload")


def systemctl(*words: str) -> bool:
    with suppress(OSError):
        return not subprocess.run(["systemctl", "--user", *words], capture_output=True).returncode
    return False


def start_service(verb: str = "start") -> bool:
    """A start that a person asks for must not count against the limit on restarts."""
    systemctl("reset-failed", UNIT)
    return systemctl(verb, UNIT)


def command_name(prefix: Prefix, name: str) -> str:
    """As the user can type it."""
    found, own = shutil.which(name), prefix.bin / name
    return name if found and Path(found).resolve() == own.resolve() else shlex.quote(str(own))


def _link_commands(prefix: Prefix, state: State) -> None:
    for name in COMMANDS:
        link = Path.home() / ".local/bin" / name
        if not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(prefix.bin / name)
            _note(state, link)


def _add_service(prefix: Prefix, state: State) -> None:
    unit = xdg_folder("XDG_CONFIG_HOME", ".config") / "systemd/user" / UNIT
    command = re.sub(r'["\\]', r"\\\g<0>", str(prefix.bin / "gemkiln"))
    command = command.replace("%", "%%").replace("$", "$$")
    _write_own(unit, SERVICE.format(command=f'"{command}"', port=state.port), state)


def _add_entry(prefix: Prefix, state: State) -> None:
    entry = xdg_folder("XDG_DATA_HOME", ".local/share") / "applications/gemkiln.desktop"
    # An argument is escaped for its quotes, and then again as the value of a key.
    command = re.sub(r'["`$\\]', r"\\\g<0>", str(prefix.bin / "gemkiln-manage"))
    command = command.replace("\\", "\\\\").replace("%", "%%")
    icons = prefix.link.glob("env/lib/*/site-packages/gemkiln_ui/static/icon.svg")
    icon = str(next(icons, "utilities-terminal")).replace("\\", "\\\\")
    _write_own(entry, DESKTOP_ENTRY.format(command=f'"{command}"', icon=icon), state)


def _write_own(path: Path, text: str, state: State) -> None:
    if path.exists() and str(path) not in state.outside:
        raise FileExistsError(0, "it is not this install's; remove it and run this again", path)
    write_whole(path, text)
    _note(state, path)


def _note(state: State, path: Path) -> None:
    if str(path) not in state.outside:
        state.outside.append(str(path))


def has_service(state: State) -> bool:
    return any(Path(path).name == UNIT for path in state.outside)
