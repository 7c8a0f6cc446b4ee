"""Checkpoints at the published widths. transformers' classes give the tensors' names and shapes,
and the project's generator their values.
"""

import json
import math

import ml_dtypes
import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import (
    DiffusionGemmaConfig,
    DiffusionGemmaForBlockDiffusion,
    Gemma4AssistantConfig,
    Gemma4AssistantForCausalLM,
    Gemma4Config,
    Gemma4ForConditionalGeneration,
    PreTrainedTokenizerFast,
)

from gemkiln_export.generated.checkpoint import GeneratedTensors
from gemkiln_export.generated.tokenizer import END_IDS, MARKER_IDS, TEMPLATE, byte_tokenizer
from tests.support.published import published_files
from tests.support.small_models import FULL, GEMMA4_TEXT, SLIDING

TEXT = {
    "vocab_size": 262_144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 2,
    "global_head_dim": 512,
    "layer_types": ([SLIDING] * 5 + [FULL]) * 5,
    "sliding_window": 1024,
    "max_position_embeddings": 262_144,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "use_bidirectional_attention": "vision",
}
VISION = {
    "model_type": "gemma4_vision",
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "standardize": True,
}
GEMMA4 = GEMMA4_TEXT | {"attention_k_eq_v": True}
DENSE = dict.fromkeys(["num_experts", "top_k_experts", "moe_intermediate_size"])
DENSE["enable_moe_block"] = False
# How each model's text settings differ from DiffusionGemma's.
DIFFERENCES = {
    "diffusiongemma": {},
    "gemma4": GEMMA4,
    "gemma4-31b": {
        **GEMMA4,
        **DENSE,
        "hidden_size": 5376,
        "intermediate_size": 21_504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "layer_types": ([SLIDING] * 5 + [FULL]) * 10,
    },
    "assistant": {
        **GEMMA4,
        **DENSE,
        "hidden_size": 1024,
        "intermediate_size": 8192,
        "layer_types": [SLIDING] * 3 + [FULL],
        "final_logit_softcapping": None,
        "vocab_size_per_layer_input": 0,
        "use_bidirectional_attention": None,
    },
}
CLASSES = {
    DiffusionGemmaConfig: DiffusionGemmaForBlockDiffusion,
    Gemma4Config: Gemma4ForConditionalGeneration,
    Gemma4AssistantConfig: Gemma4AssistantForCausalLM,
}
SHARD_BYTES = 1e9


def config_of(model, *, short=False, **settings):
    """A `short` model keeps one layer of each kind, and two of the tower."""
    text = TEXT | DIFFERENCES[model] | ({"layer_types": [SLIDING, FULL]} if short else {})
    text["num_hidden_layers"] = len(text["layer_types"])
    if model == "assistant":
        return Gemma4AssistantConfig(text_config=text, backbone_hidden_size=TEXT["hidden_size"])
    kind = DiffusionGemmaConfig if model == "diffusiongemma" else Gemma4Config
    vision = VISION | ({"num_hidden_layers": 2} if short else {})
    return kind(text_config=text, vision_config=vision, **settings)


def tensor_shapes(config):
    """Of the tensors that a saved checkpoint holds, which has one copy of tied weights."""
    with torch.device("meta"):
        model = CLASSES[type(config)](config)
    return {
        name: tuple(tensor.shape)
        for name, tensor in model.state_dict().items()
        if name not in model.all_tied_weights_keys
    }


def save(model, folder):
    """A short checkpoint, with the published tokenizer and template where they can be had."""
    folder.mkdir()
    if files := published_files():
        for name in files.keys() - {"config.json", "generation_config.json"}:
            (folder / name).write_bytes(files[name])
        config = config_of(model, short=True)
    else:
        PreTrainedTokenizerFast(
            tokenizer_object=byte_tokenizer(), bos_token="<bos>", chat_template=TEMPLATE
        ).save_pretrained(folder)
        config = config_of(
            model,
            short=True,
            boi_token_id=MARKER_IDS["<|image>"],
            image_token_id=MARKER_IDS["<|image|>"],
            eoi_token_id=MARKER_IDS["<image|>"],
            eos_token_id=list(END_IDS),
        )
    config.save_pretrained(folder)
    _write_weights(tensor_shapes(config), folder)
    return folder


def _write_weights(shapes, folder):
    shards, generator = [[]], GeneratedTensors()
    for name in shapes:
        if 2 * sum(math.prod(shapes[held]) for held in shards[-1]) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    files = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: _generated(generator, name, shapes[name]) for name in names}
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(names, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _generated(generator, name, shape):
    generator.find(name, shape)
    values = np.empty(shape, ml_dtypes.bfloat16)
    step = max(1, (1 << 22) // math.prod(shape[1:]))
    for first in range(0, shape[0], step):
        values[first : first + step] = generator.read(name, slice(first, first + step))
    return values
