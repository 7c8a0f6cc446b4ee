"""Small models of transformers' own classes, with no weight left at a trivial value.

A geometry's name stands for a DiffusionGemma, and with "gemma4-" before it for a Gemma 4.
The Gemma 4s in DENSE have no experts, and "gemma4-text" has no vision tower either.
"""

import functools

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    DiffusionGemmaConfig,
    DiffusionGemmaForBlockDiffusion,
    Gemma4AssistantConfig,
    Gemma4AssistantForCausalLM,
    Gemma4Config,
    Gemma4ForCausalLM,
    Gemma4ForConditionalGeneration,
    Gemma4TextConfig,
    PreTrainedTokenizerFast,
)

from gemkiln_export.generated.tokenizer import END_IDS, MARKER_IDS, TEMPLATE, byte_tokenizer
from gemkiln_export.reference.streamed import CLASSES

SLIDING, FULL = "sliding_attention", "full_attention"
# The tokens that the template puts around a message.
TEMPLATE_TOKENS = 16

TEXT = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "layer_types": [SLIDING, SLIDING, FULL],
    "sliding_window": 24,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "use_bidirectional_attention": "vision",
}
VISION = {
    "model_type": "gemma4_vision",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "position_embedding_size": 3360,
    "standardize": True,
}
GEOMETRIES = {
    "plain": {"canvas": 16},
    # No size is a multiple of a panel, a vector or a page.
    "ragged": {
        "canvas": 21,
        "text": {
            "vocab_size": 1031,
            "hidden_size": 53,
            "intermediate_size": 75,
            "num_attention_heads": 3,
            "num_key_value_heads": 3,
            "head_dim": 10,
            "global_head_dim": 72,
            "layer_types": [FULL, SLIDING, SLIDING, FULL],
            "sliding_window": 70,
            "num_experts": 5,
            "top_k_experts": 3,
            "moe_intermediate_size": 41,
            "rope_parameters": {
                SLIDING: {"rope_type": "default", "rope_theta": 500.0},
                FULL: {
                    "rope_type": "proportional",
                    "rope_theta": 2e4,
                    "partial_rotary_factor": 0.5,
                    "factor": 2.0,
                },
            },
        },
        "vision": {
            "hidden_size": 27,
            "intermediate_size": 43,
            "num_attention_heads": 4,
            "head_dim": 12,
            "patch_size": 3,
            "pooling_kernel_size": 2,
            "standardize": False,
        },
    },
    # The published head sizes and type, in shards, with a canvas longer than window and page.
    "wide": {
        "canvas": 80,
        "dtype": torch.bfloat16,
        "shard": "1MB",
        "text": {
            "hidden_size": 128,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "global_head_dim": 512,
            "layer_types": [SLIDING, FULL],
            "sliding_window": 64,
            "num_experts": 40,
            "top_k_experts": 8,
        },
        "vision": {"head_dim": 72, "num_hidden_layers": 1},
    },
    # No sliding layer, no choice of experts, and pictures that are read causally.
    "global": {
        "canvas": 8,
        "dtype": torch.float16,
        "text": {"layer_types": [FULL], "num_experts": 2, "use_bidirectional_attention": None},
    },
}
GEMMA4_TEXT = {
    "enable_moe_block": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
# With the geometry that each takes its sizes from.
DENSE = {"gemma4-dense": "plain", "gemma4-text": "ragged"}
# Each is narrower than its target, and has another number of heads.
DRAFTERS = {
    "plain": {},
    "centroids": {
        "use_ordered_embeddings": True,
        "num_centroids": 12,
        "centroid_intermediate_top_k": 3,
    },
    "untied": {"tie_word_embeddings": False},
}


def _chosen(geometry):
    return GEOMETRIES[DENSE.get(geometry) or geometry.removeprefix("gemma4-")]


def _text(geometry):
    return TEXT | _chosen(geometry).get("text", {})


def window(geometry):
    return _text(geometry)["sliding_window"]


def canvas_length(geometry):
    return GEOMETRIES[geometry]["canvas"]


def _own_values(geometry):
    """Whether global layers have a value projection, as no published model with experts does."""
    return geometry == "gemma4-ragged"


def _model(geometry):
    chosen, text = _chosen(geometry), _text(geometry)
    text["num_hidden_layers"] = len(text["layer_types"])
    common = {
        "vision_config": VISION | chosen.get("vision", {}),
        "boi_token_id": MARKER_IDS["<|image>"],
        "image_token_id": MARKER_IDS["<|image|>"],
        "eoi_token_id": MARKER_IDS["<image|>"],
    }
    if geometry in GEOMETRIES:
        config = DiffusionGemmaConfig(text_config=text, canvas_length=chosen["canvas"], **common)
        return DiffusionGemmaForBlockDiffusion(config)
    text |= GEMMA4_TEXT | {"attention_k_eq_v": not _own_values(geometry)}
    if geometry in DENSE:
        text |= dict.fromkeys(["num_experts", "top_k_experts", "moe_intermediate_size"])
        text["enable_moe_block"] = False
    if geometry == "gemma4-text":
        return Gemma4ForCausalLM(Gemma4TextConfig(**text))
    return Gemma4ForConditionalGeneration(Gemma4Config(text_config=text, **common))


def save(geometry, folder, seed=0):
    chosen, model = _chosen(geometry), _model(geometry)
    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        tensor.copy_(_random(name.replace("model.norm", "language_model.norm"), tensor.shape))
    # A token that is never the argmax has a row of zeros, so replies run to their limit.
    ends = list(END_IDS)
    model.lm_head.weight.data[[*ends, MARKER_IDS["<|channel>"]]] = 0
    model.generation_config.eos_token_id = ends
    model.to(chosen.get("dtype", torch.float32))
    model.save_pretrained(folder, max_shard_size=chosen.get("shard", "1GB"))
    PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<bos>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def save_drafter(geometry, folder, variant="plain", *, text=(), **settings):
    target = _text(geometry)
    own = target | {
        "hidden_size": 40,
        "intermediate_size": 56,
        "num_attention_heads": 6,
        "layer_types": [SLIDING, SLIDING, FULL],
        "num_hidden_layers": 3,
        "attention_k_eq_v": not _own_values(geometry),
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "use_bidirectional_attention": None,
    }
    settings = {"backbone_hidden_size": target["hidden_size"], **DRAFTERS[variant], **settings}
    model = Gemma4AssistantForCausalLM(
        Gemma4AssistantConfig(text_config=own | dict(text), **settings)
    )
    torch.manual_seed(1)
    for name, tensor in model.state_dict().items():
        is_order = name.endswith("token_ordering")
        tensor.copy_(torch.randperm(len(tensor)) if is_order else _random(name, tensor.shape))
    model.save_pretrained(folder)
    return folder


def _random(name, shape):
    if len(shape) > 1:
        return (
            torch.randn(shape) * shape[-1] ** -0.5 * (shape[-1] ** 0.5 if "router" in name else 1)
        )
    values = torch.empty(shape).uniform_(0.5, 1.5)
    if name.endswith(("decoder.norm.weight", "language_model.norm.weight")):
        return 3 * values * torch.randn(shape).sign()
    return values * 1.5 * shape[0] ** -0.5 if "q_norm" in name else values


@functools.cache
def oracle(folder):
    return (
        CLASSES[AutoConfig.from_pretrained(folder).model_type]
        .from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
        .eval()
    )


def prompt_of(tokens, seed=0):
    """A message that makes a prompt of exactly this many tokens."""
    letters = np.random.default_rng(seed).choice(list("abcdefghijklmnop"), tokens - TEMPLATE_TOKENS)
    return "".join(letters)


def picture(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)
