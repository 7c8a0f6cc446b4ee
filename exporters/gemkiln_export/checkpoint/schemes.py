"""Which quantised releases can be read. Any other is refused by the name that it gives itself."""

from pathlib import Path
from typing import Any

from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.tensors import optional_json, read_json

MODELOPT_FILE = "hf_quant_config.json"
# The files that show whether a checkpoint can be exported at all.
SETTINGS = ("config.json", MODELOPT_FILE)
# Type, bits, strategy and group size, in the words of compressed-tensors.
READABLE_WEIGHTS = (
    ("int", 4, "group", 32),
    ("float", 4, "tensor_group", 16),
    ("float", 8, "channel", None),
    ("float", 8, "tensor", None),
)


def check_scheme(folder: Path, name: str) -> None:
    config = read_json(folder / "config.json")
    declared = [
        config.get("quantization_config"),
        optional_json(folder / MODELOPT_FILE).get("quantization"),
    ]
    try:
        unreadable = [scheme for settings in declared if settings and (scheme := _other(settings))]
    except (AttributeError, TypeError):
        unreadable = ["settings that cannot be read"]
    if config.get("quantization"):
        unreadable.insert(0, "MLX")
    if unreadable:
        raise ExportError(
            f"{name} is already quantised with {unreadable[0]}, which gemkiln does not read. "
            "Use the unquantised checkpoint, a compressed-tensors release in symmetric int4 with "
            "groups of 32, or an NVFP4 or FP8 release."
        )


def _other(settings: dict[str, Any]) -> str | None:
    method = settings.get("quant_method")
    if "quant_algo" in settings:
        readable = settings["quant_algo"] in ("NVFP4", "FP8")
        return None if readable else f"ModelOpt's {settings['quant_algo']}"
    if method not in ("compressed-tensors", "modelopt"):
        return str(method or "an unnamed scheme")
    if settings.get("transform_config"):
        return f"{method} and a transform of its weights"
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            kind, bits, strategy, size = scheme = tuple(
                weights.get(field) for field in ("type", "num_bits", "strategy", "group_size")
            )
            if scheme not in READABLE_WEIGHTS:
                return f"{method} {kind}{bits} by {strategy}{f' of {size}' if size else ''}"
            if weights.get("symmetric") is False:
                return f"{method} asymmetric {kind}{bits}"
            if weights.get("actorder") in (True, "group", "dynamic"):
                return f"{method} {kind}{bits} whose groups are reordered (actorder)"
    return None
