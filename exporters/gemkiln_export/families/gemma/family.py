"""Gemma's side of the family seam."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from gemkiln.bundle.manifest import TEMPLATE_FILE
from gemkiln.bundle.model import Model
from gemkiln.errors import ExportError
from gemkiln.families.gemma.markers import MARKERS
from gemkiln_export.checkpoint.names import Names
from gemkiln_export.families.family import Family, Lowering
from gemkiln_export.families.gemma.backbone import build_backbone
from gemkiln_export.families.gemma.config import ASSISTANT, describe
from gemkiln_export.families.gemma.vision import PROJECTOR, TOWER, build_vision

DIFFUSION_NAMES = Names(
    "model.decoder",
    "model.encoder.language_model",
    f"model.encoder.{TOWER}",
    f"model.encoder.{PROJECTOR}",
)
GEMMA4_NAMES = Names(
    "model.language_model", "model.language_model", f"model.{TOWER}", f"model.{PROJECTOR}"
)
# As Gemma4ForCausalLM saves them.
TEXT_ONLY_NAMES = Names("model", "model")


class Gemma(Family):
    model_types = ("diffusion_gemma", "gemma4", "gemma4_text", ASSISTANT)
    architectures = ("diffusion_gemma", "gemma4")
    examples = (
        "google/diffusiongemma-26B-A4B-it",
        "google/gemma-4-26B-A4B-it",
        "google/gemma-4-31B-it",
    )

    def check_variant(self, fields: Mapping[str, Any], name: str) -> None:
        kind = fields["model_type"]
        if kind == ASSISTANT:
            raise ExportError(f"{name} is a drafter. Name its target, and give it as --drafter.")
        if kind != "diffusion_gemma" and (lacking := _unimplemented(fields)):
            raise ExportError(
                f"{name} is a Gemma 4 with {' and '.join(lacking)}, which gemkiln does not "
                f"implement. Use {', '.join(self.examples)} or a fine-tune of one."
            )

    def describe(self, folder: Path, markers: Mapping[str, int], names: Mapping[str, str]) -> Model:
        return describe(folder, markers, names)

    def names(self, model: Model, stored: Collection[str]) -> Names:
        if model.architecture == "diffusion_gemma":
            return DIFFUSION_NAMES
        text_only = any(name.startswith(f"{TEXT_ONLY_NAMES.text}.layers.") for name in stored)
        return TEXT_ONLY_NAMES if text_only else GEMMA4_NAMES

    def build_backbone(self, lowering: Lowering, embedding: ir.ExternalTensor) -> bytes:
        return build_backbone(lowering, embedding)

    def build_vision(self, lowering: Lowering) -> bytes:
        return build_vision(lowering)

    def template_warning(self, model: Model, prompt: str) -> str | None:
        empty_thought = MARKERS.thought_open + MARKERS.thought_label + MARKERS.thought_close
        if not (model.denoising and prompt.endswith(empty_thought)):
            return None
        return (
            "this checkpoint carries Gemma 4's chat template, which puts an empty thought in the "
            "prompt where DiffusionGemma writes its own. For the prompts that it was trained on, "
            f"name the {TEMPLATE_FILE} of {self.examples[0]} with --template."
        )


def _unimplemented(fields: Mapping[str, Any]) -> list[str]:
    """A missing setting has transformers' default."""
    text = fields if fields["model_type"] == "gemma4_text" else fields.get("text_config")
    text = text if isinstance(text, Mapping) else {}
    present = {
        "per-layer embeddings (hidden_size_per_layer_input)": text.get(
            "hidden_size_per_layer_input", True
        ),
        "layers that share a cache (num_kv_shared_layers)": text.get("num_kv_shared_layers"),
        "an audio tower (audio_config)": fields.get("audio_config"),
    }
    return [feature for feature, value in present.items() if value]
