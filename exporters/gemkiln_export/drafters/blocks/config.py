"""Reads a block drafter's config.json, in z-lab's, DeepSpec's, speculators' or SpecForge's layout.

Each layout's defaults are those of its own code.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gemkiln.bundle.blocks import BlockModel, Markov
from gemkiln.bundle.model import Attention, LayerKind, Rotary
from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.config import configuration, require
from gemkiln_export.checkpoint.tensors import read_json
from gemkiln_export.families.gemma.config import GELU, attention_of

Fields = dict[str, Any]
Layout = Callable[[Fields, Path], Fields]

KINDS: dict[str, LayerKind] = {"sliding_attention": "sliding", "full_attention": "global"}
GEMMA_DSPARK = "Gemma4DSparkModel"


def layout_of(config: Fields, name: str) -> Layout | None:
    """None if it is no block drafter. Raises for a variant that gemkiln leaves out."""
    classes, own = str(config.get("architectures")), config.get("dflash_config")
    own = own if isinstance(own, dict) else {}
    method, projector = config.get("speculators_model_type"), own.get("projector_type")
    if "DFlash2" in classes or method == "dflash2" or "selector_rank" in own:
        raise _left_out(name, "DFlash 2")
    if "eagle" in f"{classes} {method}".lower():
        raise _left_out(name, "EAGLE")
    if method not in (None, "dflash", "dspark") or projector not in (None, "dspark"):
        raise _left_out(name, repr(method or projector))
    if method:
        return _speculators
    # DeepSpec's comes first, since people add a dflash_config to it for other servers.
    if "Qwen3DSparkModel" in classes or GEMMA_DSPARK in classes or "num_anchors" in config:
        return _deepspec
    if projector or "DSparkDraftModel" in classes:
        return _specforge
    return _z_lab if "DFlashDraftModel" in classes else None


def describe_blocks(folder: Path, name: str) -> BlockModel:
    config = read_json(folder / "config.json")
    layout = layout_of(config, name)
    assert layout
    try:
        drafter = BlockModel(**layout(config, folder))
        _check_sense(drafter)
    except ValidationError as error:
        fault = error.errors()[0]
        raise _unusable(name, f"{fault['input']!r} is no valid {fault['loc'][0]}") from None
    except KeyError as error:
        raise _unusable(name, f"it lacks {error}") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise _unusable(name, str(error)) from None
    return drafter


def _z_lab(config: Fields, _: Path) -> Fields:
    given = config | (config.get("dflash_config") or {})
    require("output_multiplier", given.get("output_multiplier", 1), 1)
    causal = given.get("causal", given.get("is_causal"))
    return _qwen3_layers(config) | {
        "taps": given["target_layer_ids"],
        "target_layers": given.get("num_target_layers"),
        "block_size": given.get("block_size", 16),
        "first_row": 1,
        "mask_token": given["mask_token_id"],
        "causal": {None: ["sliding"], True: ["sliding", "global"], False: []}[causal],
        "embedding_scale": given.get("input_embedding_scale"),
        "soft_cap": given.get("final_logit_softcapping") or 0,
    }


def _specforge(config: Fields, folder: Path) -> Fields:
    own = config["dflash_config"]
    usual = {"enable_confidence_head": bool(own.get("confidence_head_alpha"))}
    changed = {"first_row": 0, "embedding_scale": 1, "soft_cap": 0}
    return _z_lab(config, folder) | changed | _dspark_heads(usual | own)


def _deepspec(config: Fields, folder: Path) -> Fields:
    is_gemma = GEMMA_DSPARK in str(config.get("architectures"))
    layers = _gemma_layers(folder) if is_gemma else _qwen3_layers(config) | {"embedding_scale": 1}
    return {
        **layers,
        **_dspark_heads(config),
        "taps": config["target_layer_ids"],
        "target_layers": config.get("num_target_layers"),
        "block_size": config["block_size"],
        "first_row": 0,
        "mask_token": config["mask_token_id"],
        "own_embedding": True,
        "head_tokens": layers["vocabulary"],
    }


def _speculators(config: Fields, _: Path) -> Fields:
    layers = _qwen3_layers(config["transformer_layer_config"])
    is_dspark = config["speculators_model_type"] == "dspark"
    usual = {"markov_rank": 256, "enable_confidence_head": True}
    usual["confidence_head_with_markov"] = True
    width, tokens = layers["width"], config.get("draft_vocab_size", 32000)
    require("target_hidden_size", config.get("target_hidden_size") or width, width)
    return {
        **layers,
        **(_dspark_heads(usual | config) if is_dspark else {}),
        "taps": [index - 1 for index in config["aux_hidden_state_layer_ids"]],
        "block_size": config.get("block_size", 8),
        "first_row": int(not config.get("sample_from_anchor", is_dspark)),
        "mask_token": config["mask_token_id"],
        "shared_window": True,
        "causal": [] if config.get("sliding_window_non_causal") else ["sliding"],
        "embedding_scale": 1,
        "head_tokens": None if tokens == layers["vocabulary"] else tokens,
    }


def _dspark_heads(given: Fields) -> Fields:
    heads: Fields = {}
    if rank := given.get("markov_rank"):
        kind = given.get("markov_head_type", "vanilla")
        require("markov_head_type", kind, "vanilla", "gated")
        heads["markov"] = Markov(rank=rank, gated=kind == "gated")
    if given.get("enable_confidence_head"):
        with_token = given.get("confidence_head_with_markov")
        heads["confidence"] = "state and token" if with_token else "state"
    return heads


def _qwen3_layers(config: Fields) -> Fields:
    """Qwen3's layers ignore what a config inherits from its target, such as a partial rotation."""
    given: Fields = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope: Fields = given.get("sliding_attention", given)
    require("rope_type", rope.get("rope_type", rope.get("type", "default")), "default")
    require("hidden_act", config.get("hidden_act", "silu"), "silu")
    require("attention_bias", config.get("attention_bias", False), False)
    heads, count = config["num_attention_heads"], config["num_hidden_layers"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    theta = rope.get("rope_theta") or config["rope_theta"]
    types = config.get("layer_types") or ["full_attention"] * count
    for layer_type in types:
        require("layer_types", layer_type, *KINDS)
    shape = {
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_size": size,
        "has_values": True,
        "rotary": Rotary(theta=theta, span=size, pairs=size // 2),
    }
    return {
        "vocabulary": config["vocab_size"],
        "width": config["hidden_size"],
        "mlp_width": config["intermediate_size"],
        "layers": [Attention(kind=KINDS[layer_type], **shape) for layer_type in types[:count]],
        "epsilon": config.get("rms_norm_eps", 1e-6),
        "window": config["sliding_window"] if "sliding_attention" in types else None,
    }


def _gemma_layers(folder: Path) -> Fields:
    with configuration(folder) as text:
        require("hidden_activation", text.hidden_activation, GELU)
        require("attention_bias", text.attention_bias, False)
        return {
            "formulas": "gemma4",
            "vocabulary": text.vocab_size,
            "width": text.hidden_size,
            "mlp_width": text.intermediate_size,
            "layers": [attention_of(text, index) for index in range(text.num_hidden_layers)],
            "epsilon": text.rms_norm_eps,
            "embedding_scale": text.hidden_size**0.5,
            "soft_cap": text.final_logit_softcapping or 0,
        }


def _check_sense(drafter: BlockModel) -> None:
    faults = {
        "it has no layers or no taps": not (drafter.layers and drafter.taps),
        "it taps a layer twice": len(set(drafter.taps)) < len(drafter.taps),
        "its block has no room for a draft": not drafter.most_drafts,
        "its mask token is outside its vocabulary": drafter.mask_token >= drafter.vocabulary,
        "its query heads are no multiple of its key heads": any(
            layer.heads % layer.kv_heads for layer in drafter.layers
        ),
        "its sliding_window does not hold a block": "sliding" in drafter.kinds
        and (drafter.window or 0) < drafter.block_size,
        "its confidence head reads a Markov head that it lacks": not drafter.markov
        and drafter.confidence == "state and token",
    }
    for fault in filter(faults.get, faults):
        raise ValueError(fault)


def _left_out(name: str, variant: str) -> ExportError:
    return ExportError(
        f"{name} is a drafter of the kind {variant}, which gemkiln does not implement. "
        "Use a DFlash or DSpark drafter, or Gemma 4's assistant."
    )


def _unusable(name: str, fault: str) -> ExportError:
    return ExportError(
        f"The config.json of {name} cannot be used: {fault}. Restore the drafter's own."
    )
