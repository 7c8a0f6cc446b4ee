"""The denoising steps of each reply."""

import zlib
from statistics import fmean

from gemkiln_ui.history.database import Database
from gemkiln_ui.history.records import GoneError, StepSummary, StoredStep


class Steps:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, message: int, step: StoredStep) -> None:
        summary = [step.canvas_index, step.step, fmean(step.entropy), fmean(step.accepted)]
        with self._database.writing() as sql:
            sql.execute(
                "INSERT INTO steps SELECT NULL, id, ?, ?, ?, ?, ? FROM messages WHERE id = ?",
                [*summary, zlib.compress(step.model_dump_json().encode()), message],
            )

    def summaries(self, message: int) -> list[StepSummary]:
        query = "SELECT canvas_index, step, mean_entropy, accepted_share FROM steps"
        with self._database.reading() as sql:
            rows = sql.execute(f"{query} WHERE message = ? ORDER BY id", [message])
            return [StepSummary(*row) for row in rows]

    def at(self, message: int, index: int) -> StoredStep:
        query = "SELECT positions FROM steps WHERE message = ? ORDER BY id LIMIT 1 OFFSET ?"
        with self._database.reading() as sql:
            row = sql.execute(query, [message, index]).fetchone()
        if row is None:
            raise GoneError("This reply has no such step. Close the inspector and open it again.")
        return StoredStep.model_validate_json(zlib.decompress(row[0]))

    def last(self, message: int) -> StoredStep | None:
        count = self.count(message)
        return self.at(message, count - 1) if count else None

    def count(self, message: int) -> int:
        with self._database.reading() as sql:
            row = sql.execute("SELECT count(*) FROM steps WHERE message = ?", [message]).fetchone()
        return int(row[0])
