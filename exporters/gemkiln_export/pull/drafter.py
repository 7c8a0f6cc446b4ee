"""The drafter's part of a pull: checked before the target is fetched, and added after it."""

import tempfile
from pathlib import Path

from gemkiln.bundle.contract import Element
from gemkiln.bundle.manifest import Manifest, Precision, Source, Target
from gemkiln.bundle.model import TextModel
from gemkiln.store.locks import locked
from gemkiln.store.names import unfinished_pull
from gemkiln_export.add_drafter import add_drafter
from gemkiln_export.checkpoint.schemes import SETTINGS
from gemkiln_export.checkpoint.tensors import INDEX_FILE, shard_names
from gemkiln_export.disk import require_space
from gemkiln_export.drafters.checkpoint import DrafterCheckpoint, describe_drafter, read_drafter
from gemkiln_export.generated.checkpoint import GeneratedTensors
from gemkiln_export.hub.names import Origin
from gemkiln_export.hub.repository import RemoteFile, Repository
from gemkiln_export.plan import plan_drafter
from gemkiln_export.pull.order import OnProgress
from gemkiln_export.pull.reach import Folder, reach

SMALL_FILES = (*SETTINGS, INDEX_FILE)


class DrafterPull:
    """Making one fetches no weights."""

    def __init__(self, origin: Origin) -> None:
        self.name = origin.name
        self._shards: list[RemoteFile] = []
        self._local: DrafterCheckpoint | None = None
        if isinstance(place := reach(origin), Folder):
            self._local = read_drafter(place.path, place.source)
        else:
            self._outline(place)
        self._model = self._local.model if self._local else self._remote_model

    @property
    def download_size(self) -> int:
        return sum(shard.size for shard in self._shards if not self._repository.cached(shard))

    def size_for(self, text: TextModel, precision: Precision, target: Target) -> int:
        """What it adds to the bundle. Raises if it does not fit this model."""
        stand_in = DrafterCheckpoint(Source(name=self.name), self._model, GeneratedTensors())
        return plan_drafter(self._local or stand_in, text, precision, Element.BFLOAT16, target).size

    def add_to(self, bundle: Path, on_progress: OnProgress) -> Manifest:
        return add_drafter(
            bundle,
            self._local or self._download(bundle, on_progress),
            lambda done, total: on_progress(done, total, "Exporting the drafter"),
        )

    def _outline(self, repository: Repository) -> None:
        repository.require_checkpoint()
        self._repository = repository
        with tempfile.TemporaryDirectory() as scratch:
            self._repository.fetch_any(SMALL_FILES, folder := Path(scratch))
            self._remote_model = describe_drafter(folder, self.name)
            self._shards = [self._repository.find_shard(name) for name in shard_names(folder)]

    def _download(self, bundle: Path, on_progress: OnProgress) -> DrafterCheckpoint:
        repository, total = self._repository, sum(shard.size for shard in self._shards)
        folder = unfinished_pull(bundle) / f"drafter-{repository.revision.encode().hex()[:24]}"

        def advance(_: int) -> None:
            done = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
            on_progress(done, total, "Downloading the drafter")

        with locked(bundle):
            require_space(folder, self.download_size, "The drafter")
            folder.mkdir(parents=True, exist_ok=True)
            repository.fetch_any(SMALL_FILES, folder)
            for shard in self._shards:
                repository.complete(shard, folder / shard.name, advance)
        return read_drafter(folder, Source(name=self.name, revision=repository.revision))
