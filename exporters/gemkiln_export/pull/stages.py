"""The order of a pull's work: what each shard lets it write, and what must outlast that shard."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gemkiln_export.checkpoint.decoding import Decoded, Places
from gemkiln_export.weights.file import Region


@dataclass(frozen=True)
class Stage:
    """`kept` names this shard's tensors that later stages read, up to stage `last_reader`."""

    regions: list[Region]
    kept: list[str]
    last_reader: int


def plan_stages(
    shards: Sequence[Path], places: Places, tensors: Decoded, regions: Sequence[Region]
) -> list[Stage]:
    """Each region is written with the last shard that it reads."""
    numbers = {path: number for number, path in enumerate(shards)}
    home = {name: numbers[place.path] for name, place in places.items()}
    due: list[list[Region]] = [[] for _ in shards]
    last_read = dict(home)
    for region in regions:
        parts = [part for source in region.sources for part in tensors.parts(source.name)]
        number = max(home[part] for part in parts)
        due[number].append(region)
        last_read |= {part: max(last_read[part], number) for part in parts}
    stages = []
    for number in numbers.values():
        kept = [name for name in places if home[name] == number < last_read[name]]
        stages.append(
            Stage(due[number], kept, max(map(last_read.__getitem__, kept), default=number))
        )
    return stages
