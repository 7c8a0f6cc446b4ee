"""A checkpoint on the hub without its weights. That shows every fault but bad values."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from gemkiln.bundle.manifest import TEMPLATE_FILE, TOKENIZER_FILE, Source
from gemkiln_export.checkpoint.decoding import Decoded
from gemkiln_export.checkpoint.folder import check_layout
from gemkiln_export.checkpoint.schemes import SETTINGS
from gemkiln_export.checkpoint.tensors import (
    INDEX_FILE,
    LENGTH_BYTES,
    find_places,
    header_size,
    shard_names,
)
from gemkiln_export.families import family_in
from gemkiln_export.hub.repository import RemoteFile, Repository
from gemkiln_export.reading import read_checkpoint

SMALL_FILES = (
    *("generation_config.json", "processor_config.json", "preprocessor_config.json"),
    *("tokenizer_config.json", TOKENIZER_FILE, TEMPLATE_FILE, INDEX_FILE),
)


@dataclass(frozen=True)
class Shard:
    """`path` holds the header. If `cached`, it is the whole file in the hub's cache."""

    remote: RemoteFile
    path: Path
    cached: bool


class Outline:
    """Fetches the small files into `folder`/source, and the headers into `folder`/headers."""

    def __init__(self, repository: Repository, folder: Path, template: Path | None) -> None:
        self.repository, self.source = repository, folder / "source"
        self.source.mkdir(parents=True, exist_ok=True)
        repository.fetch_any(SETTINGS, self.source)
        # Before the wrong model's tokenizer is fetched.
        check_layout(self.source, repository.name, family_in)
        repository.fetch_any(SMALL_FILES, self.source)
        self.shards = [
            with_header(repository, name, folder / "headers") for name in shard_names(self.source)
        ]
        self.places = find_places({shard.path: shard.remote.size for shard in self.shards})
        self.tensors = Decoded(self.places)
        origin = Source(name=repository.name, revision=repository.revision)
        self.checkpoint = read_checkpoint(
            self.source, origin, template=template, tensors=self.tensors
        )


def with_header(repository: Repository, name: str, headers: Path) -> Shard:
    remote = repository.find_shard(name)
    if cached := repository.cached(remote):
        return Shard(remote, cached, True)
    # By content, so that the header of other weights is never taken for this one.
    path = headers / hashlib.sha256(remote.digest.encode()).hexdigest()[:8] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    repository.download(remote, path, LENGTH_BYTES)
    repository.download(remote, path, header_size(path))
    return Shard(remote, path, False)
