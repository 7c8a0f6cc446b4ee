"""Small Llamas and Qwen3.5 hybrids of transformers' own classes, with a byte-level tokenizer."""

import functools
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
    Qwen3_5Config,
    Qwen3_5ForConditionalGeneration,
    Qwen3_5TextConfig,
)

from gemkiln.families.chatml.format import MARKERS

TEMPLATE = (Path(__file__).parent / "chatml_template.jinja").read_text()
LINEAR, FULL = "linear_attention", "full_attention"
COMMON = {"vocab_size": 320, "max_position_embeddings": 4096, "eos_token_id": 256}
TEXT = {
    "llama": {
        "hidden_size": 192,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "tie_word_embeddings": True,
    },
    # No size is a multiple of a panel or a vector, and the last layer is recurrent.
    "ragged": {
        "hidden_size": 53,
        "intermediate_size": 75,
        "layer_types": [LINEAR, FULL, FULL, LINEAR],
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 24,
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 3,
        "linear_key_head_dim": 10,
        "linear_value_head_dim": 7,
        "linear_conv_kernel_dim": 3,
        "tie_word_embeddings": True,
    },
    # As published: heads, bf16, an untied head, a vision tower and an MTP head.
    "hybrid": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
    },
}
TEXT["untied"] = TEXT["llama"] | {"hidden_size": 240, "head_dim": 128, "tie_word_embeddings": False}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def tokenizer():
    """As in Qwen's, the markers of thoughts and calls are added, and not special."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_tokens(
        [AddedToken(m, special=m.startswith("<|"), normalized=False) for m in MARKERS.all]
    )
    return made


def _model(geometry):
    text = COMMON | TEXT[geometry]
    if "layer_types" not in text:
        return AutoModelForCausalLM.from_config(LlamaConfig(**text))
    text["num_hidden_layers"] = len(text["layer_types"])
    if geometry == "ragged":
        return AutoModelForCausalLM.from_config(Qwen3_5TextConfig(**text))
    config = Qwen3_5Config(text_config=text, vision_config=VISION | {"out_hidden_size": 64})
    return Qwen3_5ForConditionalGeneration(config).bfloat16()


def save(geometry, folder, template=TEMPLATE):
    model = _model(geometry)
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape) * (tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.3)
        if name.endswith("model.norm.weight"):
            values = 3 * values.sign()
        elif name.endswith("norm.weight") and (
            "linear_attn" in name or "llama" in str(type(model))
        ):
            values += 1
        elif name.endswith("A_log"):  # from a memory of a few tokens to one of hundreds
            values = torch.linspace(-6, -1, len(tensor))
        tensor.copy_(values)
    # A token with a row of zeros is never the argmax, so replies run to their limit.
    model.lm_head.weight.data[256:] = 0
    model.save_pretrained(folder)
    if geometry == "hybrid":
        stored = load_file(path := folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(2)}
        save_file({name: t.clone() for name, t in stored.items()}, path, {"format": "pt"})
    PreTrainedTokenizerFast(tokenizer_object=tokenizer(), chat_template=template).save_pretrained(
        folder
    )
    return folder


@functools.cache
def oracle(folder, dtype):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def log_probabilities(folder, ids, dtype="float32"):
    """[position, token], of what follows each of `ids`."""
    with torch.no_grad():
        return oracle(folder, dtype)(torch.tensor([ids])).logits[0].float().log_softmax(1).numpy()
