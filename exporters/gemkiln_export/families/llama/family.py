"""Llama's and Qwen3.5's side of the family seam."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
from tokenizers import Tokenizer, decoders

from gemkiln.bundle.contract import CUDA_DELTA_SIZE
from gemkiln.bundle.model import Model
from gemkiln.errors import ExportError
from gemkiln.families.chatml.calls import FUNCTION_OPEN
from gemkiln.families.chatml.format import MARKERS
from gemkiln_export.checkpoint.names import Names
from gemkiln_export.families.family import Family, Lowering
from gemkiln_export.families.llama.backbone import build_backbone
from gemkiln_export.families.llama.config import describe

WITH_EXPERTS = ("qwen3_5_moe", "qwen3_5_moe_text")
NESTED = "model.language_model"
LEFT_OUT = (("vision tower", "model.visual"), ("multi-token prediction (MTP) head", "mtp"))


class Llama(Family):
    model_types = ("llama", "qwen3_5", "qwen3_5_text", *WITH_EXPERTS)
    architectures = ("llama", "qwen3_5")
    examples = ("Qwen/Qwen3.5-27B", "HuggingFaceTB/SmolLM2-135M-Instruct")
    takes_adapters = False

    def check_variant(self, fields: Mapping[str, Any], name: str) -> None:
        if (kind := fields["model_type"]) in WITH_EXPERTS:
            raise ExportError(
                f"{name} is a Qwen3.5 with experts ({kind}), which gemkiln does not implement. "
                f"Use a dense one, such as {self.examples[0]}."
            )

    def describe(self, folder: Path, markers: Mapping[str, int], names: Mapping[str, str]) -> Model:
        return describe(folder, markers, names)

    def with_chat(self, model: Model, tokenizer: Tokenizer, template: str, name: str) -> Model:
        turn = MARKERS.turn_open
        if turn not in template or tokenizer.token_to_id(turn) is None:
            raise ExportError(
                f"{name} does not chat in ChatML ({turn}), the only format that gemkiln has for "
                f"this family. Use one that does, such as {self.examples[1]}."
            )
        if not isinstance(tokenizer.decoder, decoders.ByteLevel):
            raise ExportError(
                f"{name} has no byte-level tokenizer, the only kind that gemkiln has for this "
                f"family. Use a model that has one, such as {self.examples[1]}."
            )
        tokens = model.tokens.model_copy(update={"starts_text": bool(tokenizer.encode("").ids)})
        chat_format = "qwen" if FUNCTION_OPEN in template else "chatml"
        return model.model_copy(update={"chat_format": chat_format, "tokens": tokens})

    def names(self, model: Model, stored: Collection[str]) -> Names:
        text = NESTED if any(name.startswith(f"{NESTED}.") for name in stored) else "model"
        left_out = LEFT_OUT if model.architecture == "qwen3_5" else ()
        return Names(text, text, tied_head=model.text.tied_head, left_out=left_out)

    def build_backbone(self, lowering: Lowering, embedding: ir.ExternalTensor) -> bytes:
        net = lowering.model.text.delta_net
        if (
            net
            and lowering.target == "cuda"
            and max(net.key_size, net.value_size) > CUDA_DELTA_SIZE
        ):
            raise ExportError(
                f"This model's DeltaNet heads have more than {CUDA_DELTA_SIZE} dimensions, which "
                "gemkiln runs only on the CPU. Export it with --target cpu."
            )
        return build_backbone(lowering, embedding)
