"""The command lines of `install.sh` and `gemkiln-manage`."""

from __future__ import annotations

import argparse
import errno
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gemkiln_installer import InstallError, manage, say
from gemkiln_installer.data import default_data_folder
from gemkiln_installer.install import Install
from gemkiln_installer.kit import Kit
from gemkiln_installer.prefix import Prefix, State

DEFAULT_PREFIX = "~/.local/opt/gemkiln"


def install_main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "install.sh [KIT]", description="Installs, upgrades or repairs gemkiln, with no network."
    )
    option = parser.add_argument
    option("--prefix", type=_folder, default=DEFAULT_PREFIX, help=f"default: {DEFAULT_PREFIX}")
    option("--data", type=_folder, help="for models and conversations; default: GEMKILN_HOME")
    option("--port", type=_port, help="of the service and the launcher; default: 7860")
    option("--python", help="the interpreter to use")
    option("--service", action="store_true", help="add a systemd user service, and start it")
    option("--desktop", action="store_true", help="add a desktop launcher")
    option("--allow-cpu", action="store_true", help="install a GPU kit without a usable GPU")
    option("--no-models", action="store_true", help="leave the kit's models out")
    option("--check", action="store_true", help="only check this machine and the kit")
    given = parser.parse_args(arguments[1:])
    prefix = Prefix(given.prefix)
    with _explained(prefix, installing=True):
        home = os.environ.get("GEMKILN_HOME")
        state = prefix.state() or State(str(_folder(home) if home else default_data_folder()))
        state.data, state.port = str(given.data or state.data), given.port or state.port
        state.service, state.desktop = (
            state.service or given.service,
            state.desktop or given.desktop,
        )
        kit = Kit(Path(arguments[0]).absolute())
        install = Install(kit, prefix, state, given.python, not given.no_models, given.allow_cpu)
        if not given.check:
            install.run()
            return
        install.check()
        for name in kit.description.sizes:
            kit.check(name)
        say(f"The kit is whole, and gemkiln {kit.description.version} can be installed here.")


def manage_main() -> None:
    prefix, parser = Prefix(Path(sys.argv[1])), argparse.ArgumentParser("gemkiln-manage")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("status", help="show the versions, the folders and the address")
    commands.add_parser("open", help="open the page, and start the server if need be")
    commands.add_parser("rollback", help="switch to the version before the last upgrade")
    commands.add_parser("uninstall", help="remove gemkiln").add_argument(
        "--purge", action="store_true", help="remove the models and conversations too"
    )
    given = parser.parse_args(sys.argv[2:])
    with _explained(prefix, installing=False):
        if not (state := prefix.state()):
            raise InstallError(f"The install in {prefix.folder} is damaged. Run install.sh again.")
        if given.command == "uninstall":
            manage.uninstall(prefix, state, purge=given.purge)
        else:
            actions = {"status": manage.status, "open": manage.open_page}
            actions.get(given.command, manage.rollback)(prefix, state)


@contextmanager
def _explained(prefix: Prefix, *, installing: bool) -> Iterator[None]:
    for number in (signal.SIGTERM, signal.SIGHUP):  # as an exception, they also clean up
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    before = None
    try:
        before = prefix.current()
        yield
        return
    except InstallError as error:
        message = str(error)
    except KeyboardInterrupt:
        message = "Interrupted. The same command starts again."
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "The disk is full: free some" if is_full else "Check the path and its permissions"
        message = f"{error}. {remedy}, and try again."
    if installing and before and before == prefix.current():
        message += "\nThe version that was installed is unchanged."
    sys.exit(f"Error: {message}")


def _folder(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111


def _port(text: str) -> int:
    if not (text.isdigit() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError("give a number from 1 to 65535")
    return int(text)
