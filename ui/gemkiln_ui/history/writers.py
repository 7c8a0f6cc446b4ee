"""Tells a reply that another server is writing from one whose server has died."""

import secrets
from pathlib import Path

from filelock import FileLock, Timeout

from gemkiln_ui.history.database import Database


class Writers:
    """Each server on a home holds a lock file, which the system releases if it is killed."""

    def __init__(self, database: Database) -> None:
        self.own = secrets.token_hex(8)
        self._folder = database.path.with_name("writers")
        self._lock = FileLock(self._path(self.own), thread_local=False)
        if database.fault:  # no other server can see conversations in memory
            return
        with database.writing():  # so that no starting server's file is taken for a dead one's
            for path in self._folder.glob("*.lock"):
                if not self.is_other_server(path.stem):
                    path.unlink(missing_ok=True)
            self._lock.acquire()

    def is_other_server(self, writer: str) -> bool:
        """Whether `writer` names another server that is still running."""
        if writer == self.own or not self._path(writer).exists():
            return False
        try:
            with FileLock(self._path(writer), blocking=False):
                return False
        except Timeout:
            return True

    def other_servers(self) -> list[str]:
        names = sorted(path.stem for path in self._folder.glob("*.lock"))
        return [*filter(self.is_other_server, names)]

    def close(self) -> None:
        if self._lock.is_locked:
            self._lock.release()
            self._path(self.own).unlink(missing_ok=True)

    def _path(self, writer: str) -> Path:
        return self._folder / f"{writer}.lock"
