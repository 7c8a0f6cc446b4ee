"""A checkpoint as the exporter sees it, and the checks of its folder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gemkiln.bundle.manifest import MANIFEST_FILE, Source
from gemkiln.bundle.model import Model
from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.decoding import Decoded
from gemkiln_export.checkpoint.schemes import check_scheme
from gemkiln_export.checkpoint.tensors import (
    ADAPTER_CONFIG_FILE,
    Tensors,
    adapter_as_model,
    find_places,
    local_shards,
)

# Given a folder with a config.json and its name, it raises for the wrong kind of model.
CheckKind = Callable[[Path, str], object]


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    model: Model
    tokenizer: bytes
    template: str
    tensors: Tensors


def refuse_gguf(name: str, files: Iterable[str]) -> None:
    files = [file.lower() for file in files]
    if any(f.endswith(".gguf") for f in files) and not any(
        f.endswith(".safetensors") for f in files
    ):
        raise ExportError(
            f"{name} is in GGUF format, which gemkiln does not read. Export the safetensors "
            "checkpoint that it was made from, such as google/diffusiongemma-26B-A4B-it."
        )


def check_layout(folder: Path, name: str, check_kind: CheckKind) -> None:
    if folder.is_file():
        with folder.open("rb") as file:
            refuse_gguf(name, [".gguf"] if file.read(4) == b"GGUF" else [folder.name])
        raise ExportError(f"{name} is a file. Name the checkpoint's folder, with its config.json.")
    refuse_gguf(name, (path.name for path in folder.iterdir()))
    if not (folder / "config.json").exists():
        if (folder / MANIFEST_FILE).exists():
            raise ExportError(f"{name} is a bundle. Name the checkpoint that it was made from.")
        if (folder / ADAPTER_CONFIG_FILE).exists():
            raise adapter_as_model(name)
        raise ExportError(f"{name} has no config.json. Name the folder of a whole checkpoint.")
    check_kind(folder, name)
    check_scheme(folder, name)


def local_tensors(folder: Path) -> Tensors:
    return Decoded(find_places(local_shards(folder)))


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExportError(
            f"Cannot read {error.filename or folder}: {error.strerror or error}. "
            "Check that the checkpoint is complete and that you may read it."
        ) from error
