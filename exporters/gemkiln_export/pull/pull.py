"""Puts a model in the store, from the hub, the hub's cache or a folder."""

import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from gemkiln.bundle.manifest import Manifest, Precision, Source, Target
from gemkiln.bundle.model import Model
from gemkiln.errors import ExportError
from gemkiln.paths import user_path
from gemkiln.store.integrity import mark_checked
from gemkiln.store.names import unfinished_pull
from gemkiln_export.checkpoint.tensors import shard_names
from gemkiln_export.disk import claimed, publish, require_space
from gemkiln_export.export import write_bundle
from gemkiln_export.hub.repository import Repository, UnreachableError
from gemkiln_export.plan import plan_bundle
from gemkiln_export.pull.order import OnProgress
from gemkiln_export.pull.outline import Outline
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
    """`approve` is told the needs before any weight is fetched, and may raise."""

    destination: Path
    precision: Precision
    template: Path | None
    approve: Callable[[Needs], None]
    on_progress: OnProgress
    target: Target = "cpu"

    def from_folder(self, source: str) -> Manifest:
        folder = user_path(source).resolve()
        return self._export(folder, Source(name=str(folder)))

    def from_hub(self, name: str) -> Manifest:
        try:
            repository = Repository(name)
            repository.require_checkpoint()
        except ExportError as error:
            if cached := whole_in_cache(name):
                return self._export(cached, Source(name=name, revision=cached.name))
            if not isinstance(error, UnreachableError):
                raise
            raise ExportError(
                f"Cannot reach {huggingface_hub.constants.ENDPOINT}: {error}. Check the network, "
                f"or bring the checkpoint on a disk: run `hf download {name} --local-dir DIR` on a "
                f"machine that is online, and `gemkiln pull DIR --name "
                f"{shlex.quote(self.destination.name)}` here."
            ) from error
        work = unfinished_pull(self.destination)
        with claimed(self.destination):
            fresh = not work.exists()
            try:
                transfer = self._prepare(repository, work, resuming=not fresh)
                plan, download, disk = transfer.plan, transfer.download_size, transfer.disk_size
                self.approve(
                    Needs(plan.checkpoint.model, plan.precision, download, disk, plan.size)
                )
                require_space(work, disk, "This pull")
            except BaseException:
                if fresh:  # no weights have come, so there is nothing to resume
                    shutil.rmtree(work, ignore_errors=True)
                raise
            manifest = transfer.run(self.on_progress)
            publish(transfer.bundle, self.destination)
            shutil.rmtree(work)
        mark_checked(self.destination, manifest)
        return manifest

    def _prepare(self, repository: Repository, work: Path, *, resuming: bool) -> Transfer:
        try:
            outline = Outline(repository, work, self.template)
            return Transfer(outline, work, self.precision, self.target)
        except ExportError as error:
            if not resuming:
                raise
            raise ExportError(
                f"{error} `gemkiln rm {self.destination.name}` discards the unfinished pull."
            ) from error

    def _export(self, folder: Path, source: Source) -> Manifest:
        checkpoint = read_checkpoint(folder, source, template=self.template)
        size = plan_bundle(checkpoint, self.precision, self.target).size
        self.approve(Needs(checkpoint.model, self.precision, 0, size, size))
        return write_bundle(
            checkpoint,
            self.destination,
            self.precision,
            lambda done, total: self.on_progress(done, total, "Exporting"),
            target=self.target,
        )


def whole_in_cache(name: str) -> Path | None:
    config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if all((folder / shard).exists() for shard in shard_names(folder)) else None
