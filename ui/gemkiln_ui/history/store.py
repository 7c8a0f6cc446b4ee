"""Reads and writes conversations, their files and their steps."""

import hashlib
import json
import secrets
import sqlite3
import time
import zlib
from statistics import fmean

from gemkiln import RequestError
from gemkiln_ui.history.database import Database
from gemkiln_ui.history.records import (
    Conversation,
    Json,
    Listing,
    Message,
    StepSummary,
    StoredStep,
)

JSON_COLUMNS = ("files", "calls", "stats")
COLUMNS = [name for name in Message.model_fields if name != "id"]
TITLE_LENGTH = 60
# An upload that no message holds yet may be waiting in some tab's tray.
UNSENT_SECONDS = 7 * 24 * 3600
FILES_IN_USE = "SELECT json_extract(value, '$.digest') FROM messages, json_each(messages.files)"


class GoneError(RequestError):
    """What a tab refers to has been deleted since."""


class ConversationStore:
    def __init__(self, database: Database) -> None:
        self.database = database
        with database.writing() as sql:
            sql.execute(
                f"DELETE FROM files WHERE uploaded < ? AND digest NOT IN ({FILES_IN_USE})",
                [time.time() - UNSENT_SECONDS],
            )

    def listings(self, search: str, limit: int) -> list[Listing]:
        """Newest first. With a search, those that hold each of its words somewhere."""
        words = search.casefold().split()[:20]
        holding = (
            "SELECT text FROM messages WHERE conversation = c.id AND instr(casefold(text), ?{})"
        )
        conditions = [
            f"(instr(casefold(title), ?{n}) OR EXISTS ({holding.format(n)}))"
            for n in range(2, len(words) + 2)
        ]
        query = (
            f"SELECT id, title, updated, ({holding.format(2) if words else 'NULL'}) "
            f"FROM conversations c WHERE {' AND '.join(conditions) or 1} "
            "ORDER BY updated DESC LIMIT ?1"
        )
        with self.database.reading() as sql:
            return [Listing(*row) for row in sql.execute(query, [limit, *words])]

    def conversation(self, identity: str) -> Conversation:
        with self.database.reading() as sql:
            row = sql.execute("SELECT * FROM conversations WHERE id = ?", [identity]).fetchone()
            rows = sql.execute(
                "SELECT * FROM messages WHERE conversation = ? ORDER BY id", [identity]
            ).fetchall()
        if row is None:
            raise GoneError("This conversation has been deleted. Start a new one.")
        messages = {message.id: message for message in map(_message, rows)}
        settings = json.loads(row["settings"])
        return Conversation(identity, row["title"], settings, row["leaf"], row["created"], messages)

    def holding(self, message: int) -> Conversation:
        with self.database.reading() as sql:
            row = sql.execute(
                "SELECT conversation FROM messages WHERE id = ?", [message]
            ).fetchone()
        return self.conversation(row[0] if row else "")

    def add(self, messages: list[Message], settings: Json) -> Message:
        """Each follows the one before. A first without a conversation begins one."""
        first, now = messages[0], time.time()
        identity, parent = first.conversation or secrets.token_hex(8), first.parent
        with self.database.writing() as sql:
            if not first.conversation:
                sql.execute(
                    "INSERT INTO conversations VALUES (?, ?, '{}', NULL, ?, ?)",
                    [identity, _title(first), now, now],
                )
            for message in messages:
                message.conversation, message.parent, message.created = identity, parent, now
                insert = f"INSERT INTO messages ({', '.join(COLUMNS)}) VALUES"
                values = ", ".join(f":{name}" for name in COLUMNS)
                parent = sql.execute(f"{insert} ({values})", _row(message)).lastrowid
                message.id = parent or 0
            self.touch(messages[-1], settings)
        return messages[-1]

    def save(self, message: Message) -> None:
        changes = ", ".join(f"{name} = :{name}" for name in COLUMNS)
        with self.database.writing() as sql:
            sql.execute(f"UPDATE messages SET {changes} WHERE id = :id", _row(message))

    def touch(self, leaf: Message, settings: Json) -> None:
        with self.database.writing() as sql:
            sql.execute(
                "UPDATE conversations SET leaf = ?, settings = ?, updated = ? WHERE id = ?",
                [leaf.id, json.dumps(settings), time.time(), leaf.conversation],
            )

    def show_branch(self, conversation: str, leaf: int) -> None:
        with self.database.writing() as sql:
            sql.execute("UPDATE conversations SET leaf = ? WHERE id = ?", [leaf, conversation])

    def rename(self, conversation: str, title: str) -> None:
        if not (title := " ".join(title.split())):
            raise RequestError("The name is empty. Type one.")
        with self.database.writing() as sql:
            sql.execute("UPDATE conversations SET title = ? WHERE id = ?", [title, conversation])

    def delete(self, conversation: str) -> None:
        """With its files, unless another holds them or they have been uploaded again since."""
        with self.database.writing() as sql:
            sql.execute(
                f"DELETE FROM files WHERE digest IN ({FILES_IN_USE} WHERE conversation = ?1) "
                f"AND digest NOT IN ({FILES_IN_USE} WHERE conversation != ?1) "
                "AND uploaded <= (SELECT max(created) FROM messages WHERE conversation = ?1)",
                [conversation],
            )
            sql.execute("DELETE FROM conversations WHERE id = ?", [conversation])
        self.database.wipe_journal()

    def add_file(self, content: bytes) -> str:
        digest = digest_of(content)
        with self.database.writing() as sql:
            sql.execute(
                "INSERT INTO files VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET uploaded = ?2",
                [digest, time.time(), content],
            )
        return digest

    def discard_file(self, digest: str) -> None:
        """Unless a message holds it."""
        with self.database.writing() as sql:
            sql.execute(
                f"DELETE FROM files WHERE digest = ? AND digest NOT IN ({FILES_IN_USE})", [digest]
            )

    def file(self, digest: str, name: str) -> bytes:
        with self.database.reading() as sql:
            row = sql.execute("SELECT content FROM files WHERE digest = ?", [digest]).fetchone()
        if row is None:
            raise _file_gone(name)
        return bytes(row[0])

    def require_file(self, digest: str, name: str) -> None:
        with self.database.reading() as sql:
            if not sql.execute("SELECT 1 FROM files WHERE digest = ?", [digest]).fetchone():
                raise _file_gone(name)

    def add_step(self, message: int, step: StoredStep) -> None:
        summary = [step.canvas_index, step.step, fmean(step.entropy), fmean(step.accepted)]
        with self.database.writing() as sql:
            sql.execute(
                "INSERT INTO steps SELECT NULL, id, ?, ?, ?, ?, ? FROM messages WHERE id = ?",
                [*summary, zlib.compress(step.model_dump_json().encode()), message],
            )

    def step_summaries(self, message: int) -> list[StepSummary]:
        query = "SELECT canvas_index, step, mean_entropy, accepted_share FROM steps"
        with self.database.reading() as sql:
            rows = sql.execute(f"{query} WHERE message = ? ORDER BY id", [message])
            return [StepSummary(*row) for row in rows]

    def step(self, message: int, index: int) -> StoredStep:
        query = "SELECT positions FROM steps WHERE message = ? ORDER BY id LIMIT 1 OFFSET ?"
        with self.database.reading() as sql:
            row = sql.execute(query, [message, index]).fetchone()
        if row is None:
            raise GoneError("This reply has no such step. Close the inspector and open it again.")
        return StoredStep.model_validate_json(zlib.decompress(row[0]))

    def with_steps(self, conversation: str) -> set[int]:
        query = (
            "SELECT id FROM messages m WHERE conversation = ? "
            "AND EXISTS (SELECT 1 FROM steps WHERE message = m.id)"
        )
        with self.database.reading() as sql:
            return {row[0] for row in sql.execute(query, [conversation])}


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _file_gone(name: str) -> GoneError:
    return GoneError(f"The file '{name}' is no longer stored. Remove it, and attach it again.")


def _row(message: Message) -> Json:
    fields = message.model_dump()
    return fields | {name: json.dumps(fields[name]) for name in JSON_COLUMNS}


def _message(row: sqlite3.Row) -> Message:
    return Message(**dict(row) | {name: json.loads(row[name]) for name in JSON_COLUMNS})


def _title(first: Message) -> str:
    words = " ".join(first.text[: 20 * TITLE_LENGTH].split())
    words = words or ", ".join(file.name for file in first.files) or "Untitled"
    return words if len(words) <= TITLE_LENGTH else f"{words[: TITLE_LENGTH - 1].rstrip()}…"
