"""A pull's work, in a hidden folder from which a killed one goes on.

job        the journal
source/    the checkpoint's small files
headers/   each shard's header
parts/     the ranges of the shards that the current step holds
bundle/    the bundle so far
"""

import logging
import shutil
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

from gemkiln.bundle.manifest import Manifest, Precision, Target
from gemkiln.errors import ExportError
from gemkiln.store.names import disk_used
from gemkiln_export.disk import flush
from gemkiln_export.hub.repository import damaged
from gemkiln_export.plan import plan_bundle
from gemkiln_export.pull.journal import BYTES_A_PART, JOURNAL_FILE, new_journal, read_journal
from gemkiln_export.pull.order import OnProgress
from gemkiln_export.pull.outline import Outline
from gemkiln_export.pull.parts import MismatchError, Parts
from gemkiln_export.pull.schedule import Part, Step, plan_steps, size_of
from gemkiln_export.weights.file import fill

# Earlier versions had kept/ in place of parts/, and whole shards in source/.
WORK_FOLDERS = ("bundle", "parts", "kept")


class Transfer:
    """Earlier work is neither changed nor deleted before `run`."""

    def __init__(
        self, outline: Outline, folder: Path, precision: Precision, target: Target
    ) -> None:
        self._folder, self.bundle = folder, folder / "bundle"
        self._source, self._shards = outline.source, outline.shards
        self._journal, begun = new_journal(outline, precision, target), read_journal(folder)
        self._resumes = bool(begun and self._journal.can_resume(begun) and self.bundle.exists())
        if begun and self._resumes:
            self._journal = begun
        elif begun and begun.exporter != self._journal.exporter:
            logging.getLogger("gemkiln").warning(
                "Another version of gemkiln began this pull, so it starts again."
            )
        self.plan = plan_bundle(outline.checkpoint, precision, target)
        paths, places = [shard.path for shard in self._shards], outline.places
        self._steps = plan_steps(paths, places, outline.tensors, self.plan.regions)
        self._every_part = frozenset[Part]().union(*(step.held for step in self._steps))
        self._parts = Parts(outline, folder / "parts", self._every_part, self._journal.digests)
        places.update({name: self._parts.placed(place) for name, place in places.items()})

    @property
    def download_size(self) -> int:
        first = self._journal.steps_done
        if first == len(self._steps):
            return 0
        now, own = self._steps[first].held, self._parts.own
        later = sum(size_of(own(self._arriving(n))) for n in range(first + 1, len(self._steps)))
        return later + (self._parts.missing(now) if self._resumes else size_of(own(now)))

    @property
    def disk_size(self) -> int:
        """The most that the work adds to what is on the disk now."""
        begun = disk_used(self.bundle) if self._resumes else 0
        written = accumulate(step.written for step in self._steps)
        peaks = [
            max(begun, bundle) + size_of(self._parts.own(step.held))
            for bundle, step in zip(written, self._steps, strict=True)
        ]
        peak = max([begun, *peaks[self._journal.steps_done :]])
        records = sum(map(len, self.plan.documents.values()))
        records += 2 * BYTES_A_PART * len(self._every_part)
        there = sum(disk_used(self._folder / name) for name in WORK_FOLDERS)
        there += sum(path.stat().st_size for path in self._source.glob("*.safetensors"))
        return max(0, peak + records - there)

    def run(self, on_progress: OnProgress) -> Manifest:
        if not self._resumes:
            self._start_afresh()
        costs = (size_of(self._arriving(n)) + step.written for n, step in enumerate(self._steps))
        ends, done, label = list(accumulate(costs)), 0, ""

        def advance(size: int) -> None:
            nonlocal done
            done += size
            on_progress(max(0, min(done, ends[-1])), ends[-1], label)

        for number in range(self._journal.steps_done, len(self._steps)):
            step = self._steps[number]
            done = ends[number] - step.written - self._parts.missing(step.held)
            label = self._label(number)
            self._take(step, advance)
            self._journal.steps_done = number + 1
            self._journal.save(self._folder)
        on_progress(ends[-1], ends[-1], "Computing checksums")
        self._parts.hold((), advance)
        self.plan.write_documents(self.bundle)
        return self.plan.write_manifest(self.bundle)

    def _start_afresh(self) -> None:
        (self._folder / JOURNAL_FILE).unlink(missing_ok=True)
        for path in self._source.glob("*.safetensors"):
            path.unlink()
        for name in WORK_FOLDERS:
            shutil.rmtree(self._folder / name, ignore_errors=True)
        self.bundle.mkdir()
        self._journal.save(self._folder)

    def _take(self, step: Step, advance: Callable[[int], None]) -> None:
        try:
            self._parts.hold(step.held, advance)
        except MismatchError as error:
            shard = self._shards[error.part.shard]
            self._parts.discard(error.part)
            if not self._parts.is_verified(error.part.shard):
                self._go_back_to(error.part.shard)
            raise damaged(shard.remote, shard.path if shard.cached else None) from None
        advance(0)
        try:
            fill(self.bundle, step.regions, advance)
        except ExportError as error:
            if self._parts.is_verified(number := max(step.held).shard):
                raise
            self._go_back_to(number)
            raise ExportError(
                f"{error} {self._shards[number].remote.name} had yet to be checked against its "
                "checksum, so the download may be at fault: another pull fetches it anew."
            ) from error
        if step.regions:
            flush(*self.bundle.iterdir(), self.bundle)  # before the journal vouches for them

    def _go_back_to(self, shard: int) -> None:
        """Nothing shows which bytes of a shard are wrong, so all that was made of it is redone."""
        self._parts.discard_shard(shard)
        self._journal.steps_done = next(
            number for number, step in enumerate(self._steps) if max(step.held).shard >= shard
        )
        self._journal.save(self._folder)

    def _arriving(self, number: int) -> frozenset[Part]:
        before = self._steps[number - 1].held if number else frozenset()
        return self._steps[number].held - before

    def _label(self, number: int) -> str:
        if self._steps[number].regions:
            return "Exporting"
        shard = max(self._arriving(number)).shard
        verb = "Checking" if self._shards[shard].cached else "Downloading"
        return f"{verb} shard {shard + 1} of {len(self._shards)}"
