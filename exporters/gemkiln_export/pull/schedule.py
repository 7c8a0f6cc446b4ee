"""The order of a pull's work, and which bytes of the checkpoint are on the disk at each step.

A shard's SHA-256 needs its bytes in order, so the shards are swept from first byte to last, in
parts. A region of the bundle is written once the sweep has passed all that it reads, and a part
is deleted after its last reader. If too many parts wait for later ones, those with the longest
wait are deleted meanwhile and fetched again.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gemkiln_export.checkpoint.decoding import Decoded, Places
from gemkiln_export.weights.file import Region

# The most disk that a pull takes beyond its bundle. The sizes below are shares of it.
SPARE_BYTES = 9_000_000_000
STEPS_IN_SPARE = 9
PARTS_IN_SPARE = 150
# Tensors with different readers share a part only up to this size, to spare a request for each.
MIXED_PARTS_IN_SPARE = 9_000


class Part(NamedTuple):
    """A range of the bytes of one shard. Parts sort in the order of the sweep."""

    shard: int
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Step:
    """It needs `held` on the disk, and then writes `regions`."""

    held: frozenset[Part]
    regions: Sequence[Region]

    @property
    def written(self) -> int:
        return sum(region.size for region in self.regions)


@dataclass
class _Batch:
    """Regions that are written in one step, and the tensors that they read."""

    regions: list[Region]
    tensors: set[Part]


def plan_steps(
    shards: Sequence[Path], places: Places, tensors: Decoded, regions: Sequence[Region]
) -> list[Step]:
    numbers = {path: number for number, path in enumerate(shards)}
    spans = {
        name: Part(numbers[place.path], place.offset, place.offset + place.size)
        for name, place in places.items()
    }
    reads = [
        (region, {spans[name] for source in region.sources for name in tensors.parts(source.name)})
        for region in regions
    ]
    batches = _batches(reads)
    parts = _parts(spans.values(), batches)
    return _within_bound(list(_sweep(parts, batches)))


def overlapping(parts: Sequence[Part], span: Part) -> Iterator[Part]:
    """Those of the sorted `parts` that hold some of `span`."""
    first = bisect_right(parts, (span.shard, span.start), key=lambda part: (part.shard, part.end))
    for part in map(parts.__getitem__, range(first, len(parts))):
        if (part.shard, part.start) >= (span.shard, span.end):
            return
        yield part


def size_of(parts: Iterable[Part]) -> int:
    return sum(part.size for part in parts)


def _batches(reads: Iterable[tuple[Region, set[Part]]]) -> list[_Batch]:
    batches, size, swept = [_Batch([], set())], 0, Part(0, 0, 0)
    for region, spans in sorted(reads, key=lambda read: max(read[1], default=())):
        more = size_of(spans - batches[-1].tensors)
        # Experts that are stored one by one interleave two regions. Parting those would cost a
        # request for each expert, so a region that is mostly swept already gets more leeway.
        interleaved = 2 * size_of(span for span in spans if span > swept) < more
        if size and more and size + more > (1 + interleaved) * SPARE_BYTES // STEPS_IN_SPARE:
            batches.append(_Batch([], set()))
            size, more = 0, size_of(spans)
        batches[-1].regions.append(region)
        batches[-1].tensors |= spans
        size, swept = size + more, max(spans, default=swept)
    return batches


def _parts(spans: Iterable[Part], batches: Sequence[_Batch]) -> list[Part]:
    """Joins neighbours that the same batches read, and cuts the runs to the size of a request."""
    readers: dict[Part, list[int]] = defaultdict(list)
    for number, batch in enumerate(batches):
        for span in batch.tensors:
            readers[span].append(number)
    runs: list[Part] = []
    common: list[int] | None = None  # the readers of the last run, if all its tensors share them
    for span in sorted(spans):
        alike = readers[span] == common
        if (
            runs
            and runs[-1].shard == span.shard
            and (alike or runs[-1].size + span.size <= SPARE_BYTES // MIXED_PARTS_IN_SPARE)
        ):
            runs[-1], common = runs[-1]._replace(end=span.end), common if alike else None
        else:
            runs.append(span)
            common = readers[span]
    longest = SPARE_BYTES // PARTS_IN_SPARE
    return [
        Part(run.shard, start, min(start + longest, run.end))
        for run in runs
        for start in range(run.start, run.end, longest)
    ]


def _sweep(parts: Sequence[Part], batches: Sequence[_Batch]) -> Iterator[Step]:
    """Steps that hold only what they use themselves. A download stays within one shard."""
    swept = 0

    def downloads(last: Part) -> Iterator[Step]:
        nonlocal swept
        while swept < len(parts) and parts[swept] <= last:
            first, size = swept, 0
            while (
                swept < len(parts)
                and parts[swept] <= last
                and parts[swept].shard == parts[first].shard
                and size < SPARE_BYTES // STEPS_IN_SPARE
            ):
                size, swept = size + parts[swept].size, swept + 1
            yield Step(frozenset(parts[first:swept]), ())

    for batch in batches:
        used = frozenset(part for span in batch.tensors for part in overlapping(parts, span))
        yield from downloads(max(used))
        yield Step(used, sorted(batch.regions, key=lambda region: (region.file, region.offset)))
    yield from downloads(parts[-1])  # nothing reads the rest, but the checksum covers it


def _within_bound(steps: Sequence[Step]) -> list[Step]:
    """Keeps each part from one use to its next, as far as there is room.

    The room includes what the bundle has yet to take.
    """
    uses: dict[Part, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        for part in step.held:
            uses[part].append(number)
    held = [set(step.held) for step in steps]
    room = SPARE_BYTES + sum(step.written for step in steps)
    waiting: dict[Part, range] = {}  # the steps that each part sits out before its next use
    for number, step in enumerate(steps):
        room -= step.written
        for part in step.held:
            for idle in waiting.pop(part, ()):
                held[idle].add(part)
        excess = size_of(step.held) + size_of(waiting) - room
        for part in sorted(waiting, key=lambda part: (waiting[part].stop, part), reverse=True):
            if excess > 0:
                excess -= part.size
                del waiting[part]
        for part in step.held:
            if later := [use for use in uses[part] if use > number]:
                waiting[part] = range(number + 1, later[0])
    return [Step(frozenset(parts), step.regions) for parts, step in zip(held, steps, strict=True)]
