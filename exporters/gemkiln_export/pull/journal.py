"""What an unfinished pull is making, and how far it has come."""

import hashlib
from pathlib import Path

from pydantic import BaseModel, ValidationError

from gemkiln.bundle.manifest import Precision, Target
from gemkiln.errors import ExportError
from gemkiln_export.disk import flush
from gemkiln_export.hub.digest import Digest
from gemkiln_export.pull.outline import Outline

JOURNAL_FILE = "job"
# What decides each byte of the bundle. The version does not, in a checkout that is updated.
PACKAGE = Path(__file__).parents[1]
LAYOUT_CODE = (
    *("checkpoint/*.py", "families/**/*.py", "graphs/*.py", "weights/*.py"),
    *("plan.py", "pull/schedule.py"),
)
# The most that one part adds to the saved journal.
BYTES_A_PART = 320


class Journal(BaseModel):
    """`digests` has the state of a shard's SHA-256 after each part of it that has been swept.

    Earlier versions wrote only the fields that name the job, and some no `target`.
    """

    source: str
    precision: str
    target: str = "cpu"
    weights: str
    exporter: str
    steps_done: int = 0
    digests: dict[int, dict[int, Digest]] = {}

    def save(self, folder: Path) -> None:
        unfinished = folder / f"{JOURNAL_FILE}.partial"
        unfinished.write_text(self.model_dump_json(), "utf-8")
        flush(unfinished)
        unfinished.replace(folder / JOURNAL_FILE)
        flush(folder)

    def can_resume(self, begun: "Journal") -> bool:
        """False for the work of another version of gemkiln. Raises for that of another job."""
        if (begun.source, begun.precision, begun.target) != (
            self.source,
            self.precision,
            self.target,
        ):
            raise ExportError(
                f"An unfinished pull has this name. To resume it, pull {begun.source} with "
                f"--precision {begun.precision} --target {begun.target}, "
                "or give this one another --name."
            )
        if begun.exporter == self.exporter and begun.weights != self.weights:
            raise ExportError("The model has changed since this pull began.")
        return begun.exporter == self.exporter


def new_journal(outline: Outline, precision: Precision, target: Target) -> Journal:
    """By content and not by commit, so that a new model card does not cost the work so far."""
    return Journal(
        source=outline.repository.name,
        precision=precision,
        target=target,
        weights=_digest([outline.source / "config.json"], repr([s.remote for s in outline.shards])),
        exporter=_digest(sorted(path for part in LAYOUT_CODE for path in PACKAGE.glob(part))),
    )


def read_journal(folder: Path) -> Journal | None:
    try:
        return Journal.model_validate_json((folder / JOURNAL_FILE).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def _digest(paths: list[Path], more: str = "") -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths)) + more.encode()).hexdigest()
