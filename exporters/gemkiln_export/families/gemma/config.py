"""Turns a checkpoint's configuration files into the bundle's model description."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gemkiln.bundle.model import (
    Assistant,
    Attention,
    Centroids,
    Denoising,
    Model,
    Rotary,
    TextModel,
    Tokens,
    VisionModel,
)
from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.tensors import optional_json

GELU = "gelu_pytorch_tanh"
# The turn's end and what follows a last tool call; config.json does not list both.
END_MARKERS = ("<turn|>", "<|tool_response>")


def describe(folder: Path, markers: Mapping[str, int], names: Mapping[str, str]) -> Model:
    generation = optional_json(folder / "generation_config.json")
    _check_pixels(folder)
    with _configuration(folder) as config:
        denoises = config.model_type == "diffusion_gemma"
        return Model(
            text=_text(config, denoises),
            vision=_vision(config.vision_config),
            tokens=_tokens(config, generation, markers, names),
            denoising=_denoising(config, generation) if denoises else None,
        )


def describe_assistant(folder: Path) -> Assistant:
    with _configuration(folder) as config:
        text, centroids = config.text_config, None
        _require("hidden_activation", text.hidden_activation, GELU)
        _require("attention_bias", text.attention_bias, False)
        if config.use_ordered_embeddings:
            centroids = Centroids(
                count=config.num_centroids, chosen=config.centroid_intermediate_top_k
            )
            if text.vocab_size % centroids.count or centroids.chosen > centroids.count:
                raise ValueError("its centroids do not divide its vocabulary, or are too few")
        return Assistant(
            vocabulary=text.vocab_size,
            target_width=config.backbone_hidden_size,
            width=text.hidden_size,
            mlp_width=text.intermediate_size,
            layers=tuple(_layer(text, index) for index in range(text.num_hidden_layers)),
            window=text.sliding_window,
            epsilon=text.rms_norm_eps,
            tied_head=config.tie_word_embeddings,
            centroids=centroids,
        )


@contextmanager
def _configuration(folder: Path) -> Iterator[Any]:
    from transformers import AutoConfig  # takes seconds, so other errors come first

    try:
        yield AutoConfig.from_pretrained(folder, local_files_only=True)
    except ExportError:
        raise
    except Exception as error:  # transformers' validators raise types of their own
        reason = " ".join(str(error).split("For further information")[0].split())
        raise ExportError(
            f"The configuration in {folder} cannot be used: {reason}. "
            "Restore the checkpoint's own config.json and generation_config.json."
        ) from error


def _require(setting: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise ExportError(
            f"The checkpoint sets {setting} to {value!r}, which gemkiln does not implement. "
            f"Export one that has {' or '.join(map(repr, supported))}."
        )


def _text(config: Any, denoises: bool) -> TextModel:
    text = config.text_config
    _require("tie_word_embeddings", config.tie_word_embeddings, True)
    _require("hidden_activation", text.hidden_activation, GELU)
    _require("attention_bias", text.attention_bias, False)
    _require("use_bidirectional_attention", text.use_bidirectional_attention, "vision", None)
    if text.top_k_experts > text.num_experts:
        raise ValueError("top_k_experts is above num_experts")
    return TextModel(
        vocabulary=text.vocab_size,
        width=text.hidden_size,
        mlp_width=text.intermediate_size,
        experts=text.num_experts,
        experts_per_token=text.top_k_experts,
        expert_width=text.moe_intermediate_size,
        layers=tuple(_layer(text, index) for index in range(text.num_hidden_layers)),
        window=text.sliding_window,
        max_context=text.max_position_embeddings,
        epsilon=text.rms_norm_eps,
        soft_cap=text.final_logit_softcapping or 0,
        bidirectional_images=text.use_bidirectional_attention == "vision",
        windowed_images=not denoises,
    )


def _layer(text: Any, index: int) -> Attention:
    layer_type = text.layer_types[index]
    _require("layer_types", layer_type, "sliding_attention", "full_attention")
    layer, rope = text.per_layer_config[index], text.rope_parameters[layer_type]
    _require("rope_type", rope["rope_type"], "default", "proportional")
    proportional = rope["rope_type"] == "proportional"
    share = rope.get("partial_rotary_factor", 1.0)
    if not proportional:
        _require("partial_rotary_factor", share, 1.0)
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
    if vision is None:
        raise ValueError("it has no vision_config")
    _require("the vision model_type", vision.model_type, "gemma4_vision")
    _require("the vision hidden_activation", vision.hidden_activation, GELU)
    _require("use_clipped_linears", vision.use_clipped_linears, False)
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
    _require("do_normalize", processor.get("do_normalize", False), False)
    _require("do_rescale", processor.get("do_rescale", True), True)


def _tokens(
    config: Any, generation: Mapping[str, Any], markers: Mapping[str, int], names: Mapping[str, str]
) -> Tokens:
    def as_list(ids: int | list[int] | None) -> list[int]:
        return [ids] if isinstance(ids, int) else ids or []

    end = as_list(generation.get("eos_token_id")) or [
        *as_list(getattr(config, "eos_token_id", None) or config.text_config.eos_token_id),
        *(markers[marker] for marker in END_MARKERS if marker in markers),
    ]
    return Tokens(
        end=tuple(dict.fromkeys(end)),
        image=config.image_token_id,
        image_start=config.boi_token_id,
        image_end=config.eoi_token_id,
        template_names=dict(names),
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
