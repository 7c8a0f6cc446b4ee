"""The starter and its drafter as transformers' own classes, and saving them as checkpoints."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import (
    DiffusionGemmaConfig,
    DiffusionGemmaForBlockDiffusion,
    Gemma4AssistantConfig,
    Gemma4AssistantForCausalLM,
    PreTrainedTokenizerFast,
)

from gemkiln.families.gemma import markers
from gemkiln.options import IMAGE_BUDGETS
from gemkiln_export.generated.tokenizer import END_IDS, MARKER_IDS, TEMPLATE, byte_tokenizer
from gemkiln_export.starter.initial import (
    add_sense_of_place,
    initialise,
    relate_story_words,
    relate_tokens,
)
from gemkiln_export.starter.phrases import known_words

SLIDING, GLOBAL = "sliding_attention", "full_attention"
WIDTH, WINDOW, CANVAS, PATCH, POOL = 128, 128, 32, 16, 3
TOKENIZER = byte_tokenizer(known_words())
VOCABULARY = -(-TOKENIZER.get_vocab_size() // 64) * 64

# The drafter reads the target's cache, so the two must agree on these.
SHARED: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "head_dim": 64,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "max_position_embeddings": 262_144,
}


def new_target() -> Any:
    settings: dict[str, Any] = {
        "text_config": SHARED
        | {
            "num_hidden_layers": 4,
            "layer_types": [SLIDING, GLOBAL] * 2,
            "intermediate_size": 128,
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
            "use_bidirectional_attention": "vision",
        },
        "vision_config": {
            "model_type": "gemma4_vision",
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "head_dim": 64,
            "patch_size": PATCH,
            "pooling_kernel_size": POOL,
            "position_embedding_size": max(IMAGE_BUDGETS) * POOL,
            "standardize": False,
        },
        "canvas_length": CANVAS,
        "boi_token_id": MARKER_IDS[markers.IMAGE_OPEN],
        "image_token_id": MARKER_IDS[markers.IMAGE],
        "eoi_token_id": MARKER_IDS[markers.IMAGE_CLOSE],
    }
    model: Any = DiffusionGemmaForBlockDiffusion(DiffusionGemmaConfig(**settings))
    # A colour does not depend on where it is, and training never sees most places.
    places = model.model.encoder.vision_tower.patch_embedder.position_embedding_table
    places.requires_grad_(False).zero_()
    initialise(model)
    relate_tokens(model.lm_head.weight, TOKENIZER)
    relate_story_words(model.lm_head.weight, TOKENIZER)
    add_sense_of_place(model.model.decoder)
    return model


def resumed_target(folder: Path) -> Any:
    """An earlier starter, with an embedding for each word that its tokenizer lacked."""
    model = new_target()
    earlier = DiffusionGemmaForBlockDiffusion.from_pretrained(folder, dtype=torch.float32)
    old_ids = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    old_table = earlier.lm_head.weight.detach()
    words = old_table[[index for token, index in old_ids.items() if token[1:].isalpha()]]
    table = words.mean(0) + words.std(0) * torch.randn(VOCABULARY, WIDTH)
    relate_story_words(table, TOKENIZER)
    for token, index in TOKENIZER.get_vocab().items():
        if token in old_ids:
            table[index] = old_table[old_ids[token]]
    weights = earlier.state_dict()
    tied = [name for name, weight in weights.items() if weight.is_set_to(old_table)]
    model.load_state_dict(weights | dict.fromkeys(tied, table))
    return model


def new_drafter() -> Any:
    settings: dict[str, Any] = {
        "backbone_hidden_size": WIDTH,
        "text_config": SHARED
        | {
            "model_type": "gemma4_text",
            "num_hidden_layers": 2,
            "num_kv_shared_layers": 2,
            "layer_types": [SLIDING, GLOBAL],
            "intermediate_size": 256,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        },
    }
    model = Gemma4AssistantForCausalLM(Gemma4AssistantConfig(**settings))
    initialise(model)
    return model


def save(model: Any, folder: Path) -> None:
    """In bf16, as the published checkpoints are."""
    model.to(torch.bfloat16).save_pretrained(folder)
    generation: dict[str, Any] = {"eos_token_id": END_IDS, "pad_token_id": MARKER_IDS[markers.PAD]}
    if isinstance(model, DiffusionGemmaForBlockDiffusion):
        generation |= {
            "max_denoising_steps": 48,
            "t_min": 0.4,
            "t_max": 0.8,
            "confidence_threshold": 0.005,
            "stability_threshold": 1,
            "sampler_config": {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": 0.1},
        }
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=TOKENIZER,
            bos_token=markers.START_OF_TEXT,
            eos_token=markers.END_OF_TEXT,
            chat_template=TEMPLATE,
        )
        tokenizer.save_pretrained(folder)
    else:
        generation["is_assistant"] = True
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
