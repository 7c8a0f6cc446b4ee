"""The SQLite file, its schema and its transactions."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gemkiln import GemkilnError

FILE_NAME = "conversations.sqlite"
# Entry n takes a file from version n to n + 1. A released entry is never changed.
MIGRATIONS = [
    """
    CREATE TABLE conversations (
        id TEXT PRIMARY KEY, title TEXT NOT NULL, settings TEXT NOT NULL, leaf INTEGER,
        created REAL NOT NULL, updated REAL NOT NULL);
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE, parent INTEGER,
        role TEXT NOT NULL, text TEXT NOT NULL, thinking TEXT NOT NULL, files TEXT NOT NULL,
        calls TEXT NOT NULL, state TEXT NOT NULL, error TEXT NOT NULL, model TEXT NOT NULL,
        stats TEXT NOT NULL, created REAL NOT NULL);
    CREATE INDEX messages_by_conversation ON messages (conversation);
    CREATE TABLE steps (
        id INTEGER PRIMARY KEY, message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE,
        canvas_index INTEGER NOT NULL, step INTEGER NOT NULL, mean_entropy REAL NOT NULL,
        accepted_share REAL NOT NULL, positions BLOB NOT NULL);
    CREATE INDEX steps_by_message ON steps (message);
    CREATE TABLE files (digest TEXT PRIMARY KEY, uploaded REAL NOT NULL, content BLOB NOT NULL)
    """,
    """
    ALTER TABLE messages ADD COLUMN writer TEXT NOT NULL DEFAULT '';
    ALTER TABLE messages ADD COLUMN has_draft INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE messages ADD COLUMN tokens INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE messages ADD COLUMN seconds REAL NOT NULL DEFAULT 0;
    ALTER TABLE messages ADD COLUMN shown INTEGER NOT NULL DEFAULT 0;
    UPDATE messages SET shown = 1 WHERE id IN (SELECT leaf FROM conversations);
    UPDATE messages SET tokens = json_extract(stats, '$.returned_tokens'),
        seconds = json_extract(stats, '$.seconds') WHERE stats != 'null';
    DROP INDEX messages_by_conversation;
    CREATE INDEX message_tree ON messages (conversation, id, parent, role, shown);
    CREATE INDEX running_replies ON messages (conversation, writer) WHERE state = 'running'
    """,
]
SCHEMA_VERSION = len(MIGRATIONS)
BUSY_SECONDS = 30


class StorageError(GemkilnError):
    """The conversations cannot be read or written."""


class Database:
    """Without a usable file it works in memory, and `fault` says why: the API must still serve."""

    def __init__(self, folder: Path) -> None:
        self.path, self.fault = folder / FILE_NAME, ""
        self._lock = threading.RLock()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():
                self.path.touch(0o600)  # SQLite gives its journal the same mode
            self._connection = _connect(self.path)
        except (OSError, sqlite3.Error, StorageError) as error:
            reason = getattr(error, "strerror", None) or error
            remedy = "Upgrade gemkiln" if isinstance(error, StorageError) else "Mend or move it"
            self.fault = (
                f"Conversations are not being saved. {self.path} cannot be used, and is left as it "
                f"is: {reason}. {remedy}, or set GEMKILN_HOME, and start again."
            )
            self._connection = _connect(":memory:")

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                yield self._connection
        except sqlite3.Error as error:
            raise StorageError(
                f"Cannot use {self.path}: {error}. Check the disk's free space, and try again."
            ) from error

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self.reading() as connection:
            if connection.in_transaction:  # it becomes part of the outer one
                yield connection
                return
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection

    def wipe_journal(self) -> None:
        """What was deleted stays in the write-ahead log until that is overwritten."""
        with self.reading() as connection:
            connection.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            self._connection.close()


def _connect(path: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        connection.row_factory = sqlite3.Row
        # SQLite's own LIKE and lower() know the cases of ASCII alone.
        connection.create_function("casefold", 1, str.casefold, deterministic=True)
        if (found := _version(connection)) > SCHEMA_VERSION:
            raise StorageError(f"it has version {found}, and this gemkiln reads {SCHEMA_VERSION}")
        # A commit to the log survives a kill without waiting for the disk, so every word gets one.
        connection.executescript(
            "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;"
            "PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON"
        )
        with connection:
            connection.execute("BEGIN IMMEDIATE")  # another server may be starting too
            for migration in MIGRATIONS[_version(connection) :]:
                for statement in migration.split(";"):
                    connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
    except BaseException:
        connection.close()
        raise
    return connection


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
