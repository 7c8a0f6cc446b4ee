"""Reads and writes conversations."""

import json
import secrets
import sqlite3
import time
from collections.abc import Iterable

from gemkiln import RequestError
from gemkiln_ui.history.database import Database
from gemkiln_ui.history.records import Conversation, GoneError, Json, Listing, Message, Node
from gemkiln_ui.history.steps import Steps
from gemkiln_ui.history.uploads import Uploads
from gemkiln_ui.history.writers import Writers

JSON_COLUMNS = ("files", "calls", "stats")
COLUMNS = [name for name in Message.model_fields if name != "id"]
TITLE_LENGTH = 60
MOST_SEARCH_WORDS = 20
DELETED = "This conversation has been deleted. Start a new one."


class ConversationStore:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.uploads, self.steps = Uploads(database), Steps(database)
        self.writers = Writers(database)
        self._changes = 0
        self._last_read: tuple[object, Conversation] | None = None

    def close(self) -> None:
        self.writers.close()

    def revision(self) -> str:
        """Differs once any server has changed what a tab shows, or has started or died."""
        with self.database.reading() as sql:
            by_others = _writes_by_others(sql)
        return f"{self.writers.own} {self._changes} {by_others} {self.writers.other_servers()}"

    def note_change(self) -> None:
        self._changes += 1

    def listings(self, search: str, limit: int) -> list[Listing]:
        """Newest first. With a search, those that hold each of its words somewhere."""
        words = search.casefold().split()[:MOST_SEARCH_WORDS]
        numbers = range(2, len(words) + 2)
        holding = "SELECT id FROM messages WHERE conversation = c.id AND {}"
        holds = [f"(instr(casefold(text), ?{n}) > 0)" for n in numbers]
        conditions = [
            f"(instr(casefold(title), ?{n}) OR EXISTS ({holding.format(held)}))"
            for n, held in zip(numbers, holds, strict=True)
        ]
        score = " + ".join(holds)
        best = f"{holding.format(score)} ORDER BY {score} DESC, id LIMIT 1" if words else "NULL"
        query = (
            "SELECT c.id, title, updated, m.id, m.text FROM (SELECT * FROM conversations c "
            f"WHERE {' AND '.join(conditions) or 1} ORDER BY updated DESC LIMIT ?1) c "
            f"LEFT JOIN messages m ON m.id = ({best}) ORDER BY updated DESC"
        )
        with self.database.reading() as sql:
            return [Listing(*row) for row in sql.execute(query, [limit, *words])]

    def conversation(self, identity: str) -> Conversation:
        """A tab asks for the same one again and again, so it is read anew only after a write."""
        with self.database.reading() as sql:
            if sql.in_transaction:  # which may yet be rolled back
                return _conversation(sql, identity)
            state = identity, sql.total_changes, _writes_by_others(sql)
            if not self._last_read or self._last_read[0] != state:
                self._last_read = state, _conversation(sql, identity)
            return self._last_read[1]

    def messages(self, identities: Iterable[int]) -> list[Message]:
        """Oldest first, which is the order of a thread."""
        wanted = list(identities)
        query = "SELECT * FROM messages WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id"
        with self.database.reading() as sql:
            rows = sql.execute(query, [json.dumps(wanted)]).fetchall()
        if len(rows) < len(wanted):
            raise GoneError(DELETED)
        return [_message(row) for row in rows]

    def message(self, identity: int) -> Message:
        return self.messages([identity])[0]

    def written_elsewhere(self, conversation: str) -> int | None:
        """The reply that another server is writing, if one is."""
        query = "SELECT id, writer FROM messages WHERE conversation = ? AND state = 'running'"
        with self.database.reading() as sql:
            rows = sql.execute(query, [conversation]).fetchall()
        return next((reply for reply, name in rows if self.writers.is_other_server(name)), None)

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
                "UPDATE conversations SET settings = ?, updated = ? WHERE id = ?",
                [json.dumps(settings), time.time(), leaf.conversation],
            )
            self.show_branch(leaf.conversation, leaf.id)

    def show_branch(self, conversation: str, leaf: int) -> None:
        latest = "SELECT max(shown) FROM messages WHERE conversation = ?2"
        with self.database.writing() as sql:
            sql.execute("UPDATE conversations SET leaf = ? WHERE id = ?", [leaf, conversation])
            sql.execute(
                f"UPDATE messages SET shown = 1 + ({latest}) WHERE id = ?1", [leaf, conversation]
            )
            self.note_change()

    def rename(self, conversation: str, title: str) -> None:
        if not (title := " ".join(title.split())):
            raise RequestError("The name is empty. Type one.")
        with self.database.writing() as sql:
            sql.execute("UPDATE conversations SET title = ? WHERE id = ?", [title, conversation])
            self.note_change()

    def delete(self, conversation: str) -> None:
        with self.database.writing() as sql:
            self.uploads.delete_of(conversation)
            sql.execute("DELETE FROM conversations WHERE id = ?", [conversation])
            self.note_change()


def _writes_by_others(sql: sqlite3.Connection) -> int:
    return int(sql.execute("PRAGMA data_version").fetchone()[0])


def _conversation(sql: sqlite3.Connection, identity: str) -> Conversation:
    row = sql.execute("SELECT * FROM conversations WHERE id = ?", [identity]).fetchone()
    if row is None:
        raise GoneError(DELETED)
    tree = "SELECT id, parent, role, shown FROM messages WHERE conversation = ? ORDER BY id"
    nodes = {message: Node(*place) for message, *place in sql.execute(tree, [identity])}
    settings = json.loads(row["settings"])
    return Conversation(identity, row["title"], settings, row["leaf"], row["created"], nodes)


def _row(message: Message) -> Json:
    fields = message.model_dump()
    return fields | {name: json.dumps(fields[name]) for name in JSON_COLUMNS}


def _message(row: sqlite3.Row) -> Message:
    return Message(**dict(row) | {name: json.loads(row[name]) for name in JSON_COLUMNS})


def _title(first: Message) -> str:
    words = " ".join(first.text[: 20 * TITLE_LENGTH].split())
    words = words or ", ".join(file.name for file in first.files) or "Untitled"
    return words if len(words) <= TITLE_LENGTH else f"{words[: TITLE_LENGTH - 1].rstrip()}…"
