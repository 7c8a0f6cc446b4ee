"""Turns the configuration files of a Llama or a Qwen3.5 into the bundle's model description."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gemkiln.bundle.model import Attention, DeltaNet, Model, Rotary, Sampling, TextModel, Tokens
from gemkiln.families.chatml.format import MARKERS
from gemkiln_export.checkpoint.config import configuration, require
from gemkiln_export.checkpoint.tensors import optional_json

FULL, LINEAR = "full_attention", "linear_attention"


def describe(folder: Path, markers: Mapping[str, int], names: Mapping[str, str]) -> Model:
    generation = optional_json(folder / "generation_config.json")
    with configuration(folder) as config:
        listed = generation.get("eos_token_id", config.get_text_config().eos_token_id)
        end = [listed] if isinstance(listed, int) else list(listed or ())
        end += [markers[marker] for marker in MARKERS.ends if marker in markers]
        return Model(
            architecture="llama" if config.model_type == "llama" else "qwen3_5",
            chat_format="chatml",
            text=_text(config),
            vision=None,
            tokens=Tokens(end=tuple(dict.fromkeys(end)), template_names=dict(names)),
            denoising=None,
            sampling=_sampling(generation),
        )


def _sampling(generation: Mapping[str, Any]) -> Sampling:
    given = {n: generation[n] for n in Sampling.model_fields if generation.get(n) is not None}
    if given.get("top_k") == -1:  # vLLM's way to turn it off
        given["top_k"] = 0
    return Sampling(**given)


def _text(config: Any) -> TextModel:
    text = config.get_text_config()
    require("hidden_act", text.hidden_act, "silu")
    require("attention_bias", text.attention_bias, False)
    require("mlp_bias", getattr(text, "mlp_bias", False), False)
    kinds = [FULL] * text.num_hidden_layers if config.model_type == "llama" else text.layer_types
    for kind in kinds:
        require("layer_types", kind, FULL, LINEAR)
    if FULL not in kinds:
        raise ValueError(f"layer_types has no {FULL} layer")
    linear = tuple(index for index, kind in enumerate(kinds) if kind == LINEAR)
    return TextModel(
        vocabulary=text.vocab_size,
        width=text.hidden_size,
        mlp_width=text.intermediate_size,
        layers=(_attention(text),) * kinds.count(FULL),
        window=text.max_position_embeddings,
        max_context=text.max_position_embeddings,
        epsilon=text.rms_norm_eps,
        soft_cap=0,
        bidirectional_images=False,
        scaled_embedding=False,
        tied_head=config.tie_word_embeddings,
        delta_net=_delta_net(text, linear) if linear else None,
    )


def _attention(text: Any) -> Attention:
    """Without pictures, Qwen3.5's three rotary axes all hold the position, and so are one."""
    rope, size = text.rope_parameters, text.head_dim
    require("rope_type", rope["rope_type"], "default")
    if text.num_attention_heads % text.num_key_value_heads:
        raise ValueError("num_attention_heads is no multiple of num_key_value_heads")
    share = rope.get("partial_rotary_factor", 1.0)
    if text.model_type == "llama":
        require("partial_rotary_factor", share, 1.0)
    turned = int(size * share)
    return Attention(
        kind="global",
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_size=size,
        has_values=True,
        # The frequencies of a span of `turned`, stated for a span of the whole head.
        rotary=Rotary(theta=rope["rope_theta"] ** (size / turned), span=size, pairs=turned // 2),
    )


def _delta_net(text: Any, layers: tuple[int, ...]) -> DeltaNet:
    if text.linear_num_value_heads % text.linear_num_key_heads:
        raise ValueError("linear_num_value_heads is no multiple of linear_num_key_heads")
    return DeltaNet(
        layers=layers,
        key_heads=text.linear_num_key_heads,
        value_heads=text.linear_num_value_heads,
        key_size=text.linear_key_head_dim,
        value_size=text.linear_value_head_dim,
        taps=text.linear_conv_kernel_dim,
    )
