"""Puts an adapter on transformers' model through PEFT, unmerged."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gemkiln.errors import ExportError


def attach_adapter(model: Any, folder: Path, is_absent: Callable[[str], bool]) -> None:
    """Wraps the model's modules in place. `is_absent` tells the names of parts that never run."""
    import peft  # only needed with an adapter

    # PEFT puts its factors where the weights are, so these must be on the CPU. They take no memory.
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            hollow = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
            setattr(module, name, torch.nn.Parameter(hollow, requires_grad=False))
    stored = peft.load_peft_weights(str(folder), device="cpu")
    factors = {
        key: factor
        for key, factor in stored.items()
        if not is_absent(key.removeprefix("base_model.model."))
    }
    remedy = "Verify against the checkpoint that it was trained on, saved from the same class."
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about training and merging
            config = peft.LoraConfig.from_pretrained(str(folder))
            config.init_lora_weights = True  # so that a module with no stored factors is unchanged
            adapted = peft.PeftModel(model, config, autocast_adapter_dtype=False)
            loaded: Any = peft.set_peft_model_state_dict(adapted, factors)
    except (ValueError, RuntimeError) as error:
        raise ExportError(
            f"PEFT cannot load {folder}: {str(error).rstrip('.')}. {remedy}"
        ) from error
    if unused := loaded.unexpected_keys:
        raise ExportError(f"PEFT finds no place for {unused[0]} of {folder}. {remedy}")
