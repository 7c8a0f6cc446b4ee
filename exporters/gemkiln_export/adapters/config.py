"""PEFT's adapter_config.json. Plain LoRA and rsLoRA are read, and other kinds refused by name."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import FiniteFloat, PositiveInt, ValidationError

from gemkiln.bundle.model import Record
from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.tensors import read_json

# Settings that change what an adapter computes, and the names that they go by.
VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "biases",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trained tokens",
}
# PEFT gains variants often, under names of this form. One that is not known may change anything.
POSSIBLE_VARIANT = re.compile(r"use_\w+|\w+_config")
HARMLESS = re.compile(r"use_rslora|(megatron|runtime|eva|loftq|corda|astra|lora_ga)_config")
# Other starts, such as PiSSA's, take the first update out of the base's own weights.
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")

T = TypeVar("T")


class LoraConfig(Record):
    """The defaults are PEFT's."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    target_parameters: tuple[str, ...] | None = None
    modules_to_save: tuple[str, ...] | None = None

    def rank(self, target: str) -> int:
        return _by_pattern(self.rank_pattern, target, self.r)

    def scale(self, target: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, target, self.lora_alpha), self.rank(target)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{end}") for end in self.target_parameters or ())


def read_config(path: Path, name: str) -> LoraConfig:
    fields = read_json(path)
    if kind := _other_kind(fields):
        raise ExportError(
            f"The adapter {name} {kind}. gemkiln applies only LoRA and rsLoRA adapters that PEFT "
            "saved; train or convert it as one of those."
        )
    try:
        return LoraConfig.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise ExportError(
            f"{path} has no valid {first['loc'][0]}: {first['msg']}. Restore the adapter's own."
        ) from None


def _other_kind(fields: Mapping[str, Any]) -> str | None:
    if "peft_type" not in fields:
        return "is in MLX's format" if "lora_parameters" in fields else "names no peft_type"
    if fields["peft_type"] != "LORA":
        return f"is of the kind {fields['peft_type']}"
    for key in (key for key, value in fields.items() if value):
        if key in VARIANTS:
            return f"uses {VARIANTS[key]} ({key})"
        if POSSIBLE_VARIANT.fullmatch(key) and not HARMLESS.fullmatch(key):
            return f"sets {key}"
    if (start := fields.get("init_lora_weights", True)) not in PLAIN_STARTS:
        return f"was started with {start} (init_lora_weights), and may need an altered base"
    return None


def _by_pattern(patterns: Mapping[re.Pattern[str], T] | None, target: str, default: T) -> T:
    """As in PEFT, the first pattern wins that matches the name from one of its dots on."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern.pattern})", target):
            return value
    return default
