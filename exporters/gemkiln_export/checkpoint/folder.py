"""A checkpoint as the exporter sees it, and reading one from a folder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from gemkiln.bundle.manifest import MANIFEST_FILE, TOKENIZER_FILE, Source
from gemkiln.bundle.model import Model
from gemkiln.bundle.vocabulary import special_tokens
from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.decoding import Decoded
from gemkiln_export.checkpoint.schemes import check_scheme
from gemkiln_export.checkpoint.template import read_template
from gemkiln_export.checkpoint.tensors import Tensors, find_places, local_shards, optional_json
from gemkiln_export.families.gemma.config import describe
from gemkiln_export.families.gemma.variants import check_architecture

# Given a folder with a config.json and its name, it raises for the wrong kind of model.
CheckKind = Callable[[Path, str], None]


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


def check_layout(folder: Path, name: str, check_kind: CheckKind = check_architecture) -> None:
    if folder.is_file():
        with folder.open("rb") as file:
            refuse_gguf(name, [".gguf"] if file.read(4) == b"GGUF" else [folder.name])
        raise ExportError(f"{name} is a file. Name the checkpoint's folder, with its config.json.")
    refuse_gguf(name, (path.name for path in folder.iterdir()))
    if not (folder / "config.json").exists():
        if (folder / MANIFEST_FILE).exists():
            raise ExportError(f"{name} is a bundle. Name the checkpoint that it was made from.")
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


def read_checkpoint(
    folder: Path, source: Source, *, template: Path | None = None, tensors: Tensors | None = None
) -> Checkpoint:
    """`template` and `tensors` take the place of the folder's own."""
    with reading(folder):
        check_layout(folder, source.name)
        tensors = tensors or local_tensors(folder)
        content, tokenizer = _read_tokenizer(folder / TOKENIZER_FILE)
        settings = optional_json(folder / "tokenizer_config.json")
        model = describe(folder, special_tokens(tokenizer), _template_names(settings))
        template_text = read_template(folder, settings, template, denoises=bool(model.denoising))
    tokens = model.tokens
    highest = max(
        *tokenizer.get_vocab().values(), tokens.image, tokens.image_start, tokens.image_end
    )
    if highest >= model.text.vocabulary:
        raise ExportError(
            f"The tokenizer or config uses token {highest:,}, and the model has only "
            f"{model.text.vocabulary:,}. Use the tokenizer that the model was trained with."
        )
    return Checkpoint(source, model, content, template_text, tensors)


def _read_tokenizer(path: Path) -> tuple[bytes, Tokenizer]:
    if not path.exists():
        raise ExportError(f"{path} is missing. Copy it, or save the tokenizer beside the model.")
    content = path.read_bytes()
    try:
        return content, Tokenizer.from_buffer(content)
    except ValueError as error:
        raise ExportError(f"{path} is damaged ({error}). Download it again.") from None


def _template_names(settings: dict[str, Any]) -> dict[str, str]:
    """The special tokens that a template may use by name, such as bos_token."""
    named = {"bos_token": "<bos>", "eos_token": "<eos>", **settings}
    spelled = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in named.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in spelled.items() if isinstance(token, str)}
