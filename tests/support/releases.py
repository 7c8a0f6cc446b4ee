"""Quantised checkpoints in the published releases' layouts, encoded by compressed-tensors."""

import json
import re
import shutil

import torch
from compressed_tensors.compressors import (
    FloatQuantizationCompressor,
    NVFP4PackedCompressor,
    PackedQuantizationCompressor,
)
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

# The scheme, and which of a decoder layer's parts it covers.
RELEASES = {
    "nvfp4-nvidia": ("NVFP4", "experts"),
    "nvfp4-redhat": ("NVFP4", "experts|mlp"),
    "fp8-redhat": ("FP8_DYNAMIC", "experts|mlp|self_attn"),
    "int4": ("W4A16", "experts|mlp|self_attn"),
}


def write_release(release, original, folder):
    """Writes `folder`/quantised, and `folder`/decoded with the package's own decoding of it."""
    preset, parts = RELEASES[release]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if release == "int4":
        scheme.weights.group_size = 32
    stored, decoded = {}, {}
    for name, tensor in _single_experts(original):
        if not re.fullmatch(rf"model\.decoder\.layers\.\d+\.({parts})\..*_proj\.weight", name):
            stored[name] = decoded[name] = tensor
            continue
        leaves, decoded[name] = _encode(tensor, scheme)
        if release == "nvfp4-nvidia":
            leaves = _as_modelopt(leaves)
        stored |= {name.removesuffix("weight") + leaf: value for leaf, value in leaves.items()}
    for name, tensors in (("quantised", stored), ("decoded", _stacked(decoded))):
        shutil.copytree(original, folder / name, ignore=shutil.ignore_patterns("model*"))
        save_file({k: v.clone() for k, v in tensors.items()}, folder / name / "model.safetensors")
    _declare(release, scheme, folder / "quantised")
    return folder / "quantised", folder / "decoded"


def _single_experts(folder):
    for path in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(path).items():
            module, _, leaf = name.rpartition(".")
            if not module.endswith(".experts"):
                yield name, tensor
                continue
            halves = leaf.split("_")[:-1]
            for expert, both in enumerate(tensor):
                for half, matrix in zip(halves, both.chunk(len(halves)), strict=True):
                    yield f"{module}.{expert}.{half}_proj.weight", matrix


def _stacked(tensors):
    whole = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for module in {name.split(".experts.")[0] + ".experts" for name in tensors.keys() - whole}:
        count = sum(name.startswith(module) for name in tensors) // 3
        gate, up, down = (
            torch.stack([tensors[f"{module}.{e}.{half}_proj.weight"] for e in range(count)])
            for half in ("gate", "up", "down")
        )
        whole |= {f"{module}.gate_up_proj": torch.cat([gate, up], 1), f"{module}.down_proj": down}
    return whole


def _encode(weight, scheme):
    settings, leaves = scheme.weights, {"weight": weight}
    compressor, overall = FloatQuantizationCompressor, None
    if settings.type == "int":
        compressor = PackedQuantizationCompressor
    elif settings.group_size:
        compressor, overall = NVFP4PackedCompressor, generate_gparam(weight.min(), weight.max())
        leaves |= {"weight_global_scale": overall, "input_global_scale": torch.tensor(3.0)}
    groups = weight.unflatten(1, (-1, settings.group_size or weight.shape[1]))
    leaves["weight_scale"], _ = calculate_qparams(groups.amin(2), groups.amax(2), settings, overall)
    leaves = compressor.compress(leaves, scheme)
    return leaves, compressor.decompress(leaves, scheme)["weight"].to(
        weight.dtype if settings.type == "int" else torch.bfloat16
    )


def _as_modelopt(leaves):
    return {
        "weight": leaves["weight_packed"],
        "weight_scale": leaves["weight_scale"],
        "weight_scale_2": 1 / leaves["weight_global_scale"][0],
        "input_scale": leaves["input_global_scale"],
    }


def _declare(release, scheme, folder):
    if release == "nvfp4-nvidia":
        settings = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))
        return
    groups = {"group_0": {"weights": scheme.weights.model_dump(mode="json"), "targets": ["Linear"]}}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": groups}
    (folder / "config.json").write_text(json.dumps(config))
