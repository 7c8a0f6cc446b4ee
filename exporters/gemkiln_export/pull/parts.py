"""The parts of the shards that are on the disk: fetched, hashed, read as tensors, and deleted."""

from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gemkiln_export.checkpoint.tensors import Place, header_size
from gemkiln_export.disk import flush
from gemkiln_export.hub.connections import Download, download_all
from gemkiln_export.hub.digest import Digest
from gemkiln_export.pull.outline import Outline
from gemkiln_export.pull.schedule import Part, overlapping


class MismatchError(Exception):
    def __init__(self, part: Part) -> None:
        self.part = part


class Parts:
    """`digests` is the journal's: for each shard, the hash's state at the end of each part."""

    def __init__(
        self,
        outline: Outline,
        folder: Path,
        parts: Collection[Part],
        digests: dict[int, dict[int, Digest]],
    ) -> None:
        self._repository, self._shards, self._folder = outline.repository, outline.shards, folder
        self._parts, self._digests = sorted(parts), digests
        self._checked: set[Part] = set()

    def placed(self, place: Place) -> Place:
        """The same tensor, read from the parts and not from its shard."""
        number = [shard.path for shard in self._shards].index(place.path)
        if self._shards[number].cached:
            return place
        span = Part(number, place.offset, place.offset + place.size)
        files = tuple(map(self._download, overlapping(self._parts, span)))
        return _Scattered(place.stored, place.path, place.offset, place.size, files)

    def own(self, parts: Collection[Part]) -> list[Part]:
        """Those that take room here, since the hub's cache does not have them."""
        return [part for part in parts if not self._shards[part.shard].cached]

    def missing(self, parts: Collection[Part]) -> int:
        return sum(self._download(part).missing for part in self.own(parts))

    def is_verified(self, shard: int) -> bool:
        return self._shards[shard].remote.size in self._digests.get(shard, ())

    def hold(self, parts: Collection[Part], advance: Callable[[int], None]) -> None:
        """Deletes every other part, and fetches and hashes those that are new."""
        self._folder.mkdir(exist_ok=True)
        wanted = {self._download(part).path for part in self.own(parts)}
        for path in set(self._folder.iterdir()) - wanted:
            path.unlink()
        self._checked.intersection_update(parts)
        new = sorted(set(parts) - self._checked)
        downloads = list(map(self._download, self.own(new)))
        with closing(download_all(self._repository, downloads, advance)) as arrivals:
            for part in new:
                shard = self._shards[part.shard]
                if shard.cached:
                    self._check(part, _read(shard.path, part.start, part.size))
                else:
                    self._check(part, next(arrivals).path.read_bytes())
        flush(*(download.path for download in downloads))  # before the journal vouches for them

    def discard(self, part: Part) -> None:
        self._download(part).path.unlink(missing_ok=True)

    def discard_shard(self, number: int) -> None:
        self._digests.pop(number, None)
        for part in self._parts:
            if part.shard == number:
                self.discard(part)
        if not (shard := self._shards[number]).cached:
            shard.path.unlink()

    def _check(self, part: Part, content: bytes) -> None:
        """A part that was hashed before must lead to the same state, and a last one to the hub's
        checksum.
        """
        shard, known = self._shards[part.shard], self._digests.setdefault(part.shard, {})
        before = known.get(part.start) or Digest().extended(
            _read(shard.path, 0, header_size(shard.path))
        )
        after = before.extended(content)
        is_last = part.end == shard.remote.size
        if known.get(part.end, after) != after or (
            is_last and shard.remote.sha256 not in (None, after.hexdigest())
        ):
            raise MismatchError(part)
        known[part.end] = after
        self._checked.add(part)

    def _download(self, part: Part) -> Download:
        path = self._folder / f"{part.shard}-{part.start}"
        return Download(self._shards[part.shard].remote, part.start, part.end, path)


@dataclass(frozen=True)
class _Scattered(Place):
    files: tuple[Download, ...]

    def content(self, start: int, size: int) -> NDArray[np.uint8]:
        first, end = self.offset + start, self.offset + start + size
        pieces = [
            np.fromfile(file.path, np.uint8, high - low, offset=low - file.start)
            for file in self.files
            if (low := max(first, file.start)) < (high := min(end, file.end))
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])


def _read(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)
