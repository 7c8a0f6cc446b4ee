"""LoRA adapters that PEFT drew at random and saved, and PEFT's own model with one, unmerged."""

import copy
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.small_models import oracle

LINEARS = r"layers\.\d+\.(self_attn|mlp)\.\w+_proj"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
SETTINGS = {
    "encoder": {"target_modules": rf".*language_model\.{LINEARS}"},
    "decoder": {"target_modules": rf".*decoder\.({LINEARS}|self_conditioning\.\w+_proj)"},
    "both": {"target_modules": rf".*(language_model|decoder)\.{LINEARS}"},
    "some": {"target_modules": r".*(decoder.*\.(v|up)_proj|language_model.*\.(k|down)_proj)"},
    "tower": {"target_modules": r".*(\.linear|input_proj|embedding_projection)"},
    "experts": {"target_modules": [], "target_parameters": EXPERTS},
    "one stack each": {
        "target_modules": [],
        "target_parameters": [
            "decoder.layers.0.experts.down_proj",
            "language_model.layers.1.experts.gate_up_proj",
            "router.proj.weight",
        ],
        "alpha_pattern": {"proj.weight": 3},
    },
    "linears": {"target_modules": "all-linear"},
    "everything": {
        "target_modules": "all-linear",
        "target_parameters": EXPERTS,
        "use_rslora": True,
        "lora_alpha": 3,
        "rank_pattern": {"q_proj": 35, r"decoder\..*\.gate_up_proj": 2, "down_proj": 7},
        "alpha_pattern": {"k_proj": 1, "down_proj": 2, r"layers\.0\..*proj": 5},
    },
}


def save_adapter(checkpoint, folder, kind=None, *, seed=0, trained=True, **settings):
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, **SETTINGS.get(kind, {}), **settings}
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(copy.deepcopy(oracle(checkpoint)), LoraConfig(**settings))
        for name, factor in model.named_parameters():
            if trained and "lora_B" in name:
                factor.data.normal_(std=0.1)
        model.save_pretrained(folder)
    return folder


def unmerged(checkpoint, adapter):
    with warnings.catch_warnings(action="ignore"):
        model = PeftModel.from_pretrained(copy.deepcopy(oracle(checkpoint)), adapter)
    return model.get_base_model().eval()
