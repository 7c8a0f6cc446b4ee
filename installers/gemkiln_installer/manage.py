"""What `gemkiln-manage` does to an install."""

from __future__ import annotations

import subprocess
import time
import webbrowser
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from gemkiln_installer import InstallError, data, launchers, say
from gemkiln_installer.environment import Environment
from gemkiln_installer.prefix import Prefix, State, processes_in


def status(prefix: Prefix, state: State) -> None:
    current, previous = prefix.current(), prefix.previous()
    running = "running" if _answers(state.port) else "not running"
    say(f"Version   {current and current.name}")
    say(f"Previous  {previous.name if previous else 'none'}")
    say(f"Programs  {prefix.folder}\nData      {state.data}")
    say(f"Address   http://127.0.0.1:{state.port} ({running})")
    if prefix.unfinished():
        say("An install was interrupted, or is at work. Running it again finishes it.")


def rollback(prefix: Prefix, state: State) -> None:
    with prefix.locked() as lock:
        if not (previous := prefix.previous()):
            raise InstallError("There is no earlier version here. Install its kit to go back.")
        say(f"Testing {previous.name}")
        Environment(previous, prefix.log, lock).ask_starter("auto")
        prefix.switch_to(previous)
    say(f"Switched to {previous.name}. Another rollback switches back.")
    restarted = launchers.has_service(state) and launchers.start_service("try-restart")
    if not restarted and processes_in(prefix.versions):
        say("gemkiln is still running in the other version. Stop it, and start it again.")


def uninstall(prefix: Prefix, state: State, *, purge: bool) -> None:
    with prefix.locked():
        if launchers.has_service(state):
            launchers.systemctl("stop", launchers.UNIT)
        if running := processes_in(prefix.versions):
            raise InstallError(f"gemkiln is running, as process {running[0]}. Stop it first.")
        if launchers.has_service(state):
            launchers.systemctl("disable", launchers.UNIT)
        if purge:  # first, so that a failure leaves the means to try again
            data.purge(Path(state.data))
        launchers.remove_outside(state)
        prefix.remove()
    kept = f"Models and conversations are kept in {state.data}."
    say(f"Removed gemkiln{', its models and its conversations.' if purge else f'. {kept}'}")


def open_page(prefix: Prefix, state: State) -> None:
    """Without a service the server runs here, so that closing the terminal frees its memory."""
    server = None
    if not _answers(state.port):
        say("Starting gemkiln")
        if not (launchers.has_service(state) and launchers.start_service()):
            server = subprocess.Popen([prefix.bin / "gemkiln", "serve", "--port", str(state.port)])
    while not _answers(state.port):
        if server.poll() is not None if server else not launchers.systemctl("is-active", "gemkiln"):
            where = "above" if server else "in: journalctl --user -u gemkiln"
            with suppress(EOFError):  # or the terminal would close on the reason
                input(f"gemkiln did not start. The reason is {where}. Press Enter to close. ")
            raise SystemExit(1)
        time.sleep(0.5)
    address = f"http://127.0.0.1:{state.port}"
    if not webbrowser.open(address):
        say(f"Open {address}")
    if server:
        server.wait()


def _answers(port: int) -> bool:
    """Not urllib, which would obey the proxy variables."""
    with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", port, 2)) as server:
        server.request("GET", "/health")
        return server.getresponse().status == 200
    return False
