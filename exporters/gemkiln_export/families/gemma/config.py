"""Turns a Gemma checkpoint's configuration files into the bundle's model description."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gemkiln.bundle.model import (
    Attention,
    Denoising,
    Model,
    Rotary,
    TextModel,
    Tokens,
    VisionModel,
)
from gemkiln.families.gemma import markers as gemma
from gemkiln_export.checkpoint.config import configuration, require
from gemkiln_export.checkpoint.tensors import optional_json

ASSISTANT = "gemma4_assistant"
GELU = "gelu_pytorch_tanh"


def describe(folder: Path, markers: Mapping[str, int], names: Mapping[str, str]) -> Model:
    generation = optional_json(folder / "generation_config.json")
    with configuration(folder) as config:
        denoises = config.model_type == "diffusion_gemma"
        vision = getattr(config, "vision_config", None)
        if vision:
            _check_pixels(folder)
        return Model(
            architecture="diffusion_gemma" if denoises else "gemma4",
            text=_text(config, denoises),
            vision=_vision(vision) if vision else None,
            tokens=_tokens(config, generation, markers, names),
            denoising=_denoising(config, generation) if denoises else None,
        )


def _text(config: Any, denoises: bool) -> TextModel:
    text = config.get_text_config()
    require("tie_word_embeddings", config.tie_word_embeddings, True)
    require("hidden_activation", text.hidden_activation, GELU)
    require("attention_bias", text.attention_bias, False)
    require("use_bidirectional_attention", text.use_bidirectional_attention, "vision", None)
    has_experts = denoises or text.enable_moe_block
    if has_experts and text.top_k_experts > text.num_experts:
        raise ValueError("top_k_experts is above num_experts")
    return TextModel(
        vocabulary=text.vocab_size,
        width=text.hidden_size,
        mlp_width=text.intermediate_size,
        experts=text.num_experts if has_experts else 0,
        experts_per_token=text.top_k_experts if has_experts else 0,
        expert_width=text.moe_intermediate_size if has_experts else 0,
        layers=tuple(attention_of(text, index) for index in range(text.num_hidden_layers)),
        window=text.sliding_window,
        max_context=text.max_position_embeddings,
        epsilon=text.rms_norm_eps,
        soft_cap=text.final_logit_softcapping or 0,
        bidirectional_images=text.use_bidirectional_attention == "vision",
        windowed_images=not denoises,
    )


def attention_of(text: Any, index: int) -> Attention:
    layer_type = text.layer_types[index]
    require("layer_types", layer_type, "sliding_attention", "full_attention")
    layer, rope = text.per_layer_config[index], text.rope_parameters[layer_type]
    require("rope_type", rope["rope_type"], "default", "proportional")
    proportional = rope["rope_type"] == "proportional"
    share = rope.get("partial_rotary_factor", 1.0)
    if not proportional:
        require("partial_rotary_factor", share, 1.0)
    if text.num_attention_heads % layer.num_key_value_heads:
        raise ValueError("num_attention_heads is no multiple of the key heads")
    sliding = layer_type == "sliding_attention"
    return Attention(
        kind="sliding" if sliding else "global",
        heads=text.num_attention_heads,
        kv_heads=layer.num_key_value_heads,
        head_size=layer.head_dim,
        has_values=sliding or not getattr(text, "attention_k_eq_v", True),
        rotary=Rotary(
            theta=rope["rope_theta"],
            span=layer.head_dim,
            pairs=int(share * layer.head_dim // 2),
            factor=rope.get("factor", 1.0) if proportional else 1.0,
        ),
    )


def _vision(vision: Any) -> VisionModel:
    require("the vision model_type", vision.model_type, "gemma4_vision")
    require("the vision hidden_activation", vision.hidden_activation, GELU)
    require("use_clipped_linears", vision.use_clipped_linears, False)
    size = vision.head_dim
    return VisionModel(
        width=vision.hidden_size,
        mlp_width=vision.intermediate_size,
        layers=vision.num_hidden_layers,
        attention=Attention(
            kind="global",
            heads=vision.num_attention_heads,
            kv_heads=vision.num_key_value_heads,
            head_size=size,
            has_values=True,
            rotary=Rotary(
                theta=vision.rope_parameters["rope_theta"], span=size // 2, pairs=size // 4
            ),
        ),
        patch_size=vision.patch_size,
        pool_size=vision.pooling_kernel_size,
        max_position=vision.position_embedding_size,
        epsilon=vision.rms_norm_eps,
        standardize=vision.standardize,
    )


def _check_pixels(folder: Path) -> None:
    processor = optional_json(folder / "processor_config.json").get("image_processor")
    processor = processor or optional_json(folder / "preprocessor_config.json")
    require("do_normalize", processor.get("do_normalize", False), False)
    require("do_rescale", processor.get("do_rescale", True), True)


def _tokens(
    config: Any, generation: Mapping[str, Any], markers: Mapping[str, int], names: Mapping[str, str]
) -> Tokens:
    def as_list(ids: int | list[int] | None) -> list[int]:
        return [ids] if isinstance(ids, int) else ids or []

    end = as_list(generation.get("eos_token_id")) or [
        *as_list(getattr(config, "eos_token_id", None) or config.get_text_config().eos_token_id),
        *(markers[marker] for marker in gemma.MARKERS.ends if marker in markers),
    ]
    return Tokens(
        end=tuple(dict.fromkeys(end)),
        image=getattr(config, "image_token_id", None),
        image_start=getattr(config, "boi_token_id", None),
        image_end=getattr(config, "eoi_token_id", None),
        template_names={"bos_token": gemma.START_OF_TEXT, "eos_token": gemma.END_OF_TEXT, **names},
    )


def _denoising(config: Any, generation: Mapping[str, Any]) -> Denoising:
    given = {
        "canvas_length": config.canvas_length,
        "max_steps": generation.get("max_denoising_steps"),
        "min_temperature": generation.get("t_min"),
        "max_temperature": generation.get("t_max"),
        "entropy_bound": (generation.get("sampler_config") or {}).get("entropy_bound"),
        "confidence_threshold": generation.get("confidence_threshold"),
        "stable_steps": generation.get("stability_threshold"),
    }
    return Denoising(**{name: value for name, value in given.items() if value is not None})
