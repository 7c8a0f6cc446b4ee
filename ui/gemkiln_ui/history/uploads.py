"""The files that messages hold, each stored once under its SHA-256."""

import hashlib
import time

from gemkiln_ui.history.database import Database
from gemkiln_ui.history.records import GoneError

# An upload that no message holds yet may be waiting in some tab's tray.
UNSENT_SECONDS = 7 * 24 * 3600
FILES_IN_USE = "SELECT json_extract(value, '$.digest') FROM messages, json_each(messages.files)"


class Uploads:
    def __init__(self, database: Database) -> None:
        self._database = database
        with database.writing() as sql:
            sql.execute(
                f"DELETE FROM files WHERE uploaded < ? AND digest NOT IN ({FILES_IN_USE})",
                [time.time() - UNSENT_SECONDS],
            )

    def add(self, content: bytes) -> str:
        digest = digest_of(content)
        with self._database.writing() as sql:
            sql.execute(
                "INSERT INTO files VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET uploaded = ?2",
                [digest, time.time(), content],
            )
        return digest

    def discard(self, digest: str) -> None:
        """Unless a message holds it."""
        with self._database.writing() as sql:
            sql.execute(
                f"DELETE FROM files WHERE digest = ? AND digest NOT IN ({FILES_IN_USE})", [digest]
            )

    def content(self, digest: str, name: str) -> bytes:
        with self._database.reading() as sql:
            row = sql.execute("SELECT content FROM files WHERE digest = ?", [digest]).fetchone()
        if row is None:
            raise _file_gone(name)
        return bytes(row[0])

    def require(self, digest: str, name: str) -> None:
        with self._database.reading() as sql:
            if not sql.execute("SELECT 1 FROM files WHERE digest = ?", [digest]).fetchone():
                raise _file_gone(name)

    def delete_of(self, conversation: str) -> None:
        """Unless another conversation holds them, or they have been uploaded again since."""
        with self._database.writing() as sql:
            sql.execute(
                f"DELETE FROM files WHERE digest IN ({FILES_IN_USE} WHERE conversation = ?1) "
                f"AND digest NOT IN ({FILES_IN_USE} WHERE conversation != ?1) "
                "AND uploaded <= (SELECT max(created) FROM messages WHERE conversation = ?1)",
                [conversation],
            )


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _file_gone(name: str) -> GoneError:
    return GoneError(f"The file '{name}' is no longer stored. Remove it, and attach it again.")
