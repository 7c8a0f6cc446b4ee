"""Reads a checkpoint's tensors from safetensors files, a slice at a time.

The safetensors library cannot give numpy fp8, nor read a header whose file has yet to arrive.
"""

import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from huggingface_hub import constants, errors, parse_local_safetensors_file_metadata
from numpy.typing import NDArray

from gemkiln.errors import ExportError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
ALL_ROWS = slice(None)
LENGTH_BYTES = 8

ELEMENTS: dict[str, Any] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
}


@dataclass(frozen=True)
class Stored:
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Place:
    """Where a tensor's bytes are."""

    stored: Stored
    path: Path
    offset: int
    size: int

    def read(self, rows: slice = ALL_ROWS) -> NDArray[Any]:
        """A scalar comes as one row."""
        count, *rest = self.stored.shape or (1,)
        chosen, element = range(count)[rows], np.dtype(ELEMENTS[self.stored.dtype])
        row_size = math.prod(rest) * element.itemsize
        size = len(chosen) * row_size
        content = self.content(chosen.start * row_size, size)
        if len(content) != size:
            raise _damaged(self.path, "it shrank while it was being read")
        return np.reshape(content.view(element), (len(chosen), *rest))

    def content(self, start: int, size: int) -> NDArray[np.uint8]:
        return np.fromfile(self.path, np.uint8, size, offset=self.offset + start)


class Tensors(Protocol):
    def names(self) -> Collection[str]: ...

    def find(self, name: str, due: tuple[int, ...]) -> Stored | None:
        """How a tensor is stored. Generated weights take the shape that is `due`."""

    def read(self, name: str, rows: slice = ALL_ROWS) -> NDArray[Any]: ...

    def steps(self, name: str, rows: slice = ALL_ROWS) -> NDArray[np.float32] | None:
        """For int4 weights, the scale of each 32 inputs, with NaN in any part that is not int4."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ExportError(f"{path} is not valid JSON: {error}. Download it again.") from None
    if not isinstance(content, dict):
        raise ExportError(f"{path} does not hold a JSON object. Download it again.")
    return content


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def shard_names(folder: Path) -> list[str]:
    """What the folder's index lists, or else the single file."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ExportError(f"{folder / INDEX_FILE} has no weight_map. Download it again.")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise ExportError(
                f"{folder / INDEX_FILE} lists {name!r}, which is no safetensors file beside it. "
                "Use a sound copy of the checkpoint."
            )
    return names


def adapter_as_model(name: str) -> ExportError:
    return ExportError(
        f"{name} is an adapter. Name its base model, and give it as --adapter; "
        "or pull it, which finds its base."
    )


def local_shards(folder: Path) -> dict[Path, int]:
    """A whole checkpoint's shards, with their sizes."""
    paths = [folder / name for name in shard_names(folder)]
    if not ((folder / SINGLE_FILE).exists() or (folder / INDEX_FILE).exists()):
        if (folder / ADAPTER_CONFIG_FILE).exists():  # it may have a config.json too
            raise adapter_as_model(str(folder))
        raise ExportError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. "
            "Download the whole checkpoint in safetensors format."
        )
    if missing := [path.name for path in paths if not path.is_file()]:
        raise ExportError(
            f"{folder} is missing {len(missing)} of its {len(paths)} shards: "
            f"{', '.join(missing)}. Download what is missing and export again."
        )
    if unread := sorted(set(folder.glob("[!.]*.safetensors")) - set(paths)):
        raise ExportError(
            f"{unread[0]} is not one of the checkpoint's shards, and would be left out. "
            f"Move it away. If it is a LoRA adapter, put it and its {ADAPTER_CONFIG_FILE} in a "
            "folder of their own, and name that with --adapter."
        )
    return {path: path.stat().st_size for path in paths}


def find_places(shards: dict[Path, int]) -> dict[str, Place]:
    """Every tensor of some shards, of which only the headers need be there."""
    places: dict[str, Place] = {}
    for path, size in shards.items():
        for name, place in _header_entries(path, size):
            if places.setdefault(name, place) is not place:
                raise ExportError(
                    f"{name} is in {path} and in another shard. Download the checkpoint again."
                )
    return places


def header_size(path: Path) -> int:
    """The bytes before a shard's first tensor."""
    with path.open("rb") as file:
        opening = file.read(LENGTH_BYTES)
    if opening == b"version ":
        raise ExportError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
    length = int.from_bytes(opening, "little")
    if length > constants.SAFETENSORS_MAX_HEADER_LENGTH:
        raise _damaged(path, "it does not begin with a header")
    return LENGTH_BYTES + length


def _header_entries(path: Path, size: int) -> Iterator[tuple[str, Place]]:
    end = start = header_size(path)
    if start > size:
        raise _damaged(path, f"{size:,} bytes, less than its header")
    try:
        entries = parse_local_safetensors_file_metadata(path).tensors.items()
        for name, entry in sorted(entries, key=lambda entry: entry[1].data_offsets):
            first, last = map(int, entry.data_offsets)
            stored = Stored(str(entry.dtype), tuple(map(int, entry.shape)))
            element = ELEMENTS.get(stored.dtype)  # another type is refused when it is asked for
            due = math.prod(stored.shape) * np.dtype(element).itemsize if element else last - first
            if (start + first, start + last) != (end, end + due):
                raise _damaged(path, f"{name} is out of place")
            yield name, Place(stored, path, end, due)
            end += due
    except (errors.SafetensorsParsingError, ValueError, TypeError, AttributeError):
        raise _damaged(path, "its header cannot be read") from None
    if end != size:
        raise _damaged(path, f"{size:,} bytes where {end:,} are due")


def _damaged(path: Path, fault: str) -> ExportError:
    return ExportError(f"{path} is truncated or damaged ({fault}). Download that file again.")
