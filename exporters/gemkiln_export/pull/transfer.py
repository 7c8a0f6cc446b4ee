"""A pull's work, in a hidden folder from which a killed one goes on.

    job        what is being made, so that nothing else is made from this work
    source/    the checkpoint's small files, each shard's header, and the shard in hand
    kept/      for each finished shard, those of its tensors that later ones are joined with
    bundle/    the bundle so far

A shard is finished once it has a file in kept/.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gemkiln.bundle.manifest import (
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    Manifest,
    Precision,
    Source,
    Target,
)
from gemkiln.errors import ExportError
from gemkiln.store.names import disk_used
from gemkiln_export.checkpoint.decoding import Decoded
from gemkiln_export.checkpoint.folder import check_layout
from gemkiln_export.checkpoint.schemes import SETTINGS
from gemkiln_export.checkpoint.tensors import (
    INDEX_FILE,
    LENGTH_BYTES,
    find_places,
    header_size,
    read_json,
    shard_names,
)
from gemkiln_export.disk import flush
from gemkiln_export.families import family_in
from gemkiln_export.hub.repository import RemoteFile, Repository
from gemkiln_export.plan import plan_bundle
from gemkiln_export.pull.stages import Stage, plan_stages
from gemkiln_export.reading import read_checkpoint
from gemkiln_export.weights.file import fill

SMALL_FILES = (
    *("generation_config.json", "processor_config.json", "preprocessor_config.json"),
    *("tokenizer_config.json", TOKENIZER_FILE, TEMPLATE_FILE, INDEX_FILE),
)
COPIED_AT_ONCE = 1 << 24
# What decides where each byte goes. The version does not, in a checkout that is updated.
PACKAGE = Path(__file__).parents[1]
LAYOUT_CODE = ("families/**/*.py", "graphs/*.py", "weights/*.py", "pull/stages.py")

# Called with the bytes done and due, of downloading and writing together, and what is being done.
OnProgress = Callable[[int, int, str], None]


@dataclass(frozen=True)
class Shard:
    """`path` is in the hub's cache if `cached`, and is then only read."""

    remote: RemoteFile
    path: Path
    cached: bool
    kept: Path

    @property
    def missing(self) -> int:
        return 0 if self.kept.exists() else self.remote.size - self.path.stat().st_size


class Transfer:
    """Made from the small files and headers alone, which show every fault but bad values."""

    def __init__(
        self,
        repository: Repository,
        folder: Path,
        precision: Precision,
        target: Target,
        template: Path | None,
    ) -> None:
        self._repository = repository
        self._folder = folder
        self._source, self.bundle = folder / "source", folder / "bundle"
        self._source.mkdir(parents=True, exist_ok=True)
        repository.fetch_any(SETTINGS, self._source)
        check_layout(
            self._source, repository.name, family_in
        )  # before the wrong model's tokenizer is fetched
        repository.fetch_any(SMALL_FILES, self._source)
        remotes = [repository.find_shard(name) for name in shard_names(self._source)]
        self._begin(remotes, precision, target)
        self._shards = [self._with_header(remote) for remote in remotes]
        self._places = find_places({shard.path: shard.remote.size for shard in self._shards})
        tensors = Decoded(self._places)
        origin = Source(name=repository.name, revision=repository.revision)
        checkpoint = read_checkpoint(self._source, origin, template=template, tensors=tensors)
        self.model = checkpoint.model
        self.plan = plan_bundle(checkpoint, precision, target)
        paths = [shard.path for shard in self._shards]
        stages = plan_stages(paths, self._places, tensors, self.plan.regions)
        self._work = list(zip(self._shards, stages, strict=True))

    @property
    def download_size(self) -> int:
        return sum(shard.missing for shard in self._shards)

    @property
    def disk_size(self) -> int:
        """The most that the work adds to what is on the disk now."""
        finished = sum(_written(stage) for shard, stage in self._work if shard.kept.exists())
        begun = max(0, disk_used(self.bundle) - finished)  # which is only written over
        added = peak = sum(map(len, self.plan.documents.values())) - begun
        for number, (shard, stage) in enumerate(self._work):
            if shard.kept.exists():
                continue
            added += shard.missing + _written(stage) + self._kept_size(stage)
            peak = max(peak, added)
            added -= 0 if shard.cached else shard.remote.size - header_size(shard.path)
            added -= sum(self._kept_size(s) for _, s in self._work if s.last_reader == number)
        return max(0, peak)

    def run(self, on_progress: OnProgress) -> Manifest:
        total = sum(s.remote.size * (not s.cached) + _written(stage) for s, stage in self._work)
        done = total - sum(
            s.missing + _written(stage) for s, stage in self._work if not s.kept.exists()
        )
        label = ""

        def advance(size: int) -> None:
            nonlocal done
            done += size
            on_progress(done, total, label)

        for number, (shard, stage) in enumerate(self._work):
            if not shard.kept.exists():
                label = f"Downloading shard {number + 1} of {len(self._work)}"
                self._repository.complete(shard.remote, shard.path, advance, cached=shard.cached)
                label = f"Exporting shard {number + 1} of {len(self._work)}"
                fill(self.bundle, stage.regions, advance)
                self._mark_finished(shard, stage)
            self._let_go(number)
        on_progress(total, total, "Computing checksums")
        self.plan.write_documents(self.bundle)
        return self.plan.write_manifest(self.bundle)

    def _begin(self, shards: list[RemoteFile], precision: Precision, target: Target) -> None:
        """By content and not by commit, so that a new model card does not cost the work so far."""
        job = {
            "source": self._repository.name,
            "precision": precision,
            "target": target,
            "weights": _digest([self._source / "config.json"], repr(shards)),
            "exporter": _digest(sorted(p for part in LAYOUT_CODE for p in PACKAGE.glob(part))),
        }
        record = self._folder / "job"
        if not (record.exists() and self.bundle.exists()):
            record.unlink(missing_ok=True)
            for path in self._source.glob("*.safetensors"):
                path.unlink()
            for folder in (self._folder / "kept", self.bundle):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
            record.write_text(json.dumps(job))
        elif (begun := read_json(record)) != job:
            begun = {"target": "cpu"} | begun
            if all(
                begun.get(choice) == job[choice] for choice in ("source", "precision", "target")
            ):
                raise ExportError("The model or gemkiln has changed since this pull began.")
            raise ExportError(
                f"An unfinished pull has this name. To resume it, pull {begun.get('source')} "
                f"with --precision {begun.get('precision')} --target {begun['target']}, "
                "or give this one another --name."
            )

    def _with_header(self, remote: RemoteFile) -> Shard:
        path, kept = self._source / remote.name, self._folder / "kept" / remote.name
        if cached := self._repository.cached(remote):
            path.unlink(missing_ok=True)
            return Shard(remote, cached, True, kept)
        self._repository.download(remote, path, LENGTH_BYTES)
        self._repository.download(remote, path, header_size(path))
        return Shard(remote, path, False, kept)

    def _kept_size(self, stage: Stage) -> int:
        return sum(self._places[name].size for name in stage.kept)

    def _mark_finished(self, shard: Shard, stage: Stage) -> None:
        unfinished = shard.kept.with_suffix(".partial")
        with shard.path.open("rb") as source, unfinished.open("wb") as kept:
            for place in map(self._places.__getitem__, stage.kept):
                source.seek(place.offset)
                for start in range(0, place.size, COPIED_AT_ONCE):
                    kept.write(source.read(min(COPIED_AT_ONCE, place.size - start)))
        flush(
            unfinished, *self.bundle.iterdir(), self.bundle
        )  # before the mark that vouches for them
        unfinished.rename(shard.kept)
        flush(shard.kept.parent)

    def _let_go(self, number: int) -> None:
        """Frees a finished shard but for its header, and what was kept for it from earlier ones."""
        shard, stage = self._work[number]
        if not shard.cached:
            os.truncate(shard.path, header_size(shard.path))
        offset = 0
        for name in stage.kept:
            self._places[name] = replace(self._places[name], path=shard.kept, offset=offset)
            offset += self._places[name].size
        for earlier, its_stage in self._work:
            if its_stage.last_reader == number:
                os.truncate(earlier.kept, 0)


def _written(stage: Stage) -> int:
    return sum(region.size for region in stage.regions)


def _digest(paths: list[Path], more: str = "") -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths)) + more.encode()).hexdigest()
