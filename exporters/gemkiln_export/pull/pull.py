"""Writes a model's bundle into the store, from the hub or from a folder."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gemkiln.bundle.manifest import Manifest, Precision, Target
from gemkiln.bundle.model import Model
from gemkiln.errors import ExportError
from gemkiln.store.integrity import mark_checked
from gemkiln.store.names import unfinished_pull
from gemkiln_export.adapters.checkpoint import Adapter
from gemkiln_export.adapters.plan import plan_adapter
from gemkiln_export.checkpoint.folder import Checkpoint
from gemkiln_export.disk import claimed, publish, require_space
from gemkiln_export.export import write_bundle
from gemkiln_export.hub.repository import Repository
from gemkiln_export.plan import plan_bundle, save_manifest, write_files
from gemkiln_export.pull.order import OnProgress
from gemkiln_export.pull.outline import Outline
from gemkiln_export.pull.reach import Folder
from gemkiln_export.pull.transfer import Transfer
from gemkiln_export.reading import read_checkpoint


@dataclass(frozen=True)
class Needs:
    """Bytes still to download, the most disk that this will add, and the finished bundle."""

    model: Model
    precision: Precision
    download: int
    disk: int
    bundle: int


@dataclass(frozen=True)
class Pull:
    """`approve` is told the needs before any weight is fetched, and may raise.

    The adapter is added before the bundle gets its name, so that no stop leaves the bare base
    under the name of a fine-tune.
    """

    destination: Path
    precision: Precision | Callable[[Checkpoint], Precision]
    template: Path | None
    approve: Callable[[Needs], None]
    on_progress: OnProgress
    target: Target = "cpu"
    adapter: Adapter | None = None

    def run(self, place: Repository | Folder) -> Manifest:
        return self._export(place) if isinstance(place, Folder) else self._download(place)

    def _download(self, repository: Repository) -> Manifest:
        repository.require_checkpoint()
        work = unfinished_pull(self.destination)
        with claimed(self.destination):
            fresh = not work.exists()
            try:
                transfer = self._prepare(repository, work, resuming=not fresh)
                plan, download, disk = transfer.plan, transfer.download_size, transfer.disk_size
                model = plan.checkpoint.model
                adapted = self.adapter and plan_adapter(
                    self.adapter, model, self.target, plan.documents, transfer.bundle
                )
                self.approve(Needs(model, plan.precision, download, disk, plan.size))
                require_space(work, disk + (adapted.size if adapted else 0), "This pull")
            except BaseException:
                if fresh:  # no weights have come, so there is nothing to resume
                    shutil.rmtree(work, ignore_errors=True)
                raise
            if adapted:
                adapted.warn(plan.checkpoint.source)
            manifest = transfer.run(self.on_progress)
            if adapted:
                write_files([adapted], transfer.bundle, None)
                manifest = adapted.added_to(manifest, transfer.bundle)
                save_manifest(manifest, transfer.bundle)
            publish(transfer.bundle, self.destination)
            shutil.rmtree(work)
        mark_checked(self.destination, manifest)
        return manifest

    def _prepare(self, repository: Repository, work: Path, *, resuming: bool) -> Transfer:
        try:
            outline = Outline(repository, work, self.template)
            return Transfer(outline, work, self._precision_for(outline.checkpoint), self.target)
        except ExportError as error:
            if not resuming:
                raise
            raise ExportError(
                f"{error} `gemkiln rm {self.destination.name}` discards the unfinished pull."
            ) from error

    def _export(self, folder: Folder) -> Manifest:
        checkpoint = read_checkpoint(folder.path, folder.source, template=self.template)
        precision = self._precision_for(checkpoint)
        size = plan_bundle(checkpoint, precision, self.target).size
        self.approve(Needs(checkpoint.model, precision, 0, size, size))
        return write_bundle(
            checkpoint,
            self.destination,
            precision,
            lambda done, total: self.on_progress(done, total, "Exporting"),
            target=self.target,
            adapter=self.adapter,
        )

    def _precision_for(self, checkpoint: Checkpoint) -> Precision:
        return self.precision(checkpoint) if callable(self.precision) else self.precision
