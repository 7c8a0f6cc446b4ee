"""Which members of the Gemma family can be exported. Any other is refused by what it has."""

from pathlib import Path
from typing import Any

from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.names import NAMES
from gemkiln_export.checkpoint.tensors import read_json

ASSISTANT = "gemma4_assistant"
SUPPORTED = "google/diffusiongemma-26B-A4B-it, google/gemma-4-26B-A4B-it or a fine-tune of either"


def check_architecture(folder: Path, name: str) -> None:
    fields = read_json(folder / "config.json")
    kind = fields.get("model_type")
    if kind == ASSISTANT:
        raise ExportError(f"{name} is a drafter. Name its target, and give it as --drafter.")
    if kind not in [*NAMES]:
        raise ExportError(
            f"{name} is a model of type {kind!r}, and gemkiln exports "
            f"{' and '.join(map(repr, NAMES))}. Use {SUPPORTED}."
        )
    if kind == "gemma4" and (lacking := _lacking(fields)):
        raise ExportError(
            f"{name} is a Gemma 4 with {' and '.join(lacking)}, which gemkiln does not "
            f"implement. Use {SUPPORTED}."
        )


def check_assistant(folder: Path, name: str) -> None:
    kind = read_json(folder / "config.json").get("model_type")
    if kind != ASSISTANT:
        raise ExportError(
            f"{name} is a model of type {kind!r}, and a drafter must be a {ASSISTANT!r}. "
            "Use google/gemma-4-26B-A4B-it-assistant or a fine-tune of it."
        )


def _lacking(fields: dict[str, Any]) -> list[str]:
    """The defaults are those of transformers."""
    text = fields.get("text_config")
    text = text if isinstance(text, dict) else {}
    present = {
        "dense layers only (enable_moe_block is off)": not text.get("enable_moe_block"),
        "per-layer embeddings (hidden_size_per_layer_input)": text.get(
            "hidden_size_per_layer_input", True
        ),
        "layers that share a cache (num_kv_shared_layers)": text.get("num_kv_shared_layers"),
        "an audio tower (audio_config)": fields.get("audio_config"),
    }
    return [feature for feature, value in present.items() if value]
