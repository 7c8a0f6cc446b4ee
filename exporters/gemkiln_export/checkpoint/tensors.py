"""Reads a checkpoint's tensors from safetensors files, a slice at a time."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes  # noqa: F401  (teaches numpy, and so safetensors, bf16)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from gemkiln.errors import ExportError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class Stored:
    dtype: str
    shape: tuple[int, ...]


class Tensors(Protocol):
    def names(self) -> Collection[str]: ...

    def find(self, name: str, due: tuple[int, ...]) -> Stored | None:
        """How a tensor is stored. Generated weights take the shape that is `due`."""

    def read(self, name: str, rows: slice = ALL_ROWS) -> NDArray[Any]: ...


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ExportError(f"{path} is not valid JSON: {error}. Download it again.") from None
    if not isinstance(content, dict):
        raise ExportError(f"{path} does not hold a JSON object. Download it again.")
    return content


class Shards:
    def __init__(self, folder: Path) -> None:
        self._slices: dict[str, Any] = {}
        paths = _shard_paths(folder)
        if unread := sorted(set(folder.glob("[!.]*.safetensors")) - set(paths)):
            raise ExportError(
                f"{unread[0]} is not one of the checkpoint's shards, and would be left out. "
                "Merge it into the model if it is an adapter, or move it away."
            )
        for path in paths:
            shard = _open_shard(path)
            for name in shard.keys():  # noqa: SIM118  (not a dict)
                if name in self._slices:
                    raise ExportError(
                        f"{name} is in {path} and in another shard. Download the checkpoint again."
                    )
                self._slices[name] = shard.get_slice(name)

    def names(self) -> Collection[str]:
        return self._slices.keys()

    def find(self, name: str, due: tuple[int, ...]) -> Stored | None:
        found = self._slices.get(name)
        return None if found is None else Stored(found.get_dtype(), tuple(found.get_shape()))

    def read(self, name: str, rows: slice = ALL_ROWS) -> NDArray[Any]:
        found = self._slices[name]
        values: NDArray[Any] = found[slice(*rows.indices(found.get_shape()[0])[:2])]
        return values


def _shard_paths(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise ExportError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. "
            "Download the whole checkpoint in safetensors format."
        )
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ExportError(f"{folder / INDEX_FILE} has no weight_map. Download it again.")
    names = sorted(set(map(str, weight_map.values())))
    missing = [name for name in names if not (folder / name).is_file()]
    if missing:
        raise ExportError(
            f"{folder} is missing {len(missing)} of its {len(names)} shards: "
            f"{', '.join(missing)}. Download what is missing and export again."
        )
    return [folder / name for name in names]


def _open_shard(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ExportError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
    try:
        return safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise ExportError(
            f"{path} is truncated or damaged ({path.stat().st_size:,} bytes; {error}). "
            "Download that file again."
        ) from None
