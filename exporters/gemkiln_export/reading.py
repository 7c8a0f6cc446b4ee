"""Reads a checkpoint's folder, through its family."""

import logging
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from gemkiln.bundle.manifest import TOKENIZER_FILE, Source
from gemkiln.bundle.model import Model
from gemkiln.bundle.vocabulary import special_tokens
from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.folder import Checkpoint, check_layout, local_tensors, reading
from gemkiln_export.checkpoint.template import read_template
from gemkiln_export.checkpoint.tensors import Tensors, optional_json
from gemkiln_export.families import family_in, family_of


def read_checkpoint(
    folder: Path, source: Source, *, template: Path | None = None, tensors: Tensors | None = None
) -> Checkpoint:
    """`template` and `tensors` take the place of the folder's own."""
    with reading(folder):
        check_layout(folder, source.name, family_in)
        family, tensors = family_in(folder, source.name), tensors or local_tensors(folder)
        content, tokenizer = _read_tokenizer(folder / TOKENIZER_FILE)
        settings = optional_json(folder / "tokenizer_config.json")
        model = family.describe(folder, special_tokens(tokenizer), _template_names(settings))
        template_text, prompt = read_template(folder, settings, template)
    if not template and (warning := family.template_warning(model, prompt)):
        _warn(warning)
    model = family.with_chat(model, tokenizer, template_text, source.name)
    model = _without_absent_tower(model, tensors)
    _tell_what_is_left_out(model, tensors)
    tokens = model.tokens
    images = filter(None, (tokens.image, tokens.image_start, tokens.image_end))
    if (highest := max([*tokenizer.get_vocab().values(), *images])) >= model.text.vocabulary:
        raise ExportError(
            f"The tokenizer or config uses token {highest:,}, and the model has only "
            f"{model.text.vocabulary:,}. Use the tokenizer that the model was trained with."
        )
    return Checkpoint(source, model, content, template_text, tensors)


def _without_absent_tower(model: Model, tensors: Tensors) -> Model:
    """People strip the vision tower's weights to save room, and leave its config in."""
    stored = tensors.names()
    if model.vision and any(map(family_of(model).names(model, stored).is_vision, stored)):
        return model
    if model.vision:
        _warn("this checkpoint has no weights for its vision tower, so it will read text only.")
    tokens = model.tokens.model_copy(update=dict.fromkeys(["image", "image_start", "image_end"]))
    return model.model_copy(update={"vision": None, "tokens": tokens})


def _tell_what_is_left_out(model: Model, tensors: Tensors) -> None:
    stored = tensors.names()
    parts = [
        f"the {part}"
        for part, module in family_of(model).names(model, stored).left_out
        if any(name.startswith(f"{module}.") for name in stored)
    ]
    if parts:
        _warn(f"gemkiln leaves out {' and '.join(parts)} of this checkpoint. It reads text only.")


def _warn(message: str) -> None:
    logging.getLogger("gemkiln").warning("Warning: %s", message)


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
    spelled = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in spelled.items() if isinstance(token, str)}
