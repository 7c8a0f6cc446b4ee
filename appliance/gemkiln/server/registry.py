"""How `gemkiln chat` finds a server of the same user that has its model loaded.

A server keeps a record under the data folder, and holds a lock for as long as it lives. A record
without its lock is a killed server's, and whatever has that port now must not be sent a prompt.
"""

import ipaddress
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from gemkiln.bundle.manifest import Manifest, read_manifest
from gemkiln.paths import home


class ServerRecord(BaseModel):
    version: Literal[1] = 1
    host: str
    port: int
    token: str
    folder: str
    manifest: Manifest


@contextmanager
def announced(listener: socket.socket, token: str, folder: Path) -> Iterator[None]:
    host, port, *_ = listener.getsockname()
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    record = ServerRecord(
        host=host,
        port=port,
        token=token,
        folder=ascii(str(folder)),
        manifest=read_manifest(folder),
    )
    path = _folder() / f"{secrets.token_hex(8)}.json"
    with ExitStack() as undo:
        with suppress(OSError, ValueError):  # unannounced, the server still serves
            path.parent.mkdir(parents=True, exist_ok=True)
            undo.enter_context(_lock(path))
            undo.callback(_remove, path)
            path.touch(0o600, exist_ok=False)
            path.write_text(record.model_dump_json(), "utf-8")
        yield


def find_server(folder: Path, manifest: Manifest) -> ServerRecord | None:
    """One that runs this bundle as it is now."""
    for path in sorted(_folder().glob("*.json")):
        with suppress(OSError, ValueError):
            if path.stat().st_uid != os.getuid() or _is_stale(path):
                continue
            record = ServerRecord.model_validate_json(path.read_bytes())
            if (record.folder, record.manifest) == (ascii(str(folder)), manifest):
                return record
    return None


def _folder() -> Path:
    """By machine, since a data folder may be shared."""
    return home() / "servers" / socket.gethostname()


def _lock(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"), blocking=False)


def _is_stale(path: Path) -> bool:
    try:
        with _lock(path):
            _remove(path)
    except Timeout:
        return False
    return True


def _remove(path: Path) -> None:
    for each in (path, path.with_suffix(".lock")):
        each.unlink(missing_ok=True)
