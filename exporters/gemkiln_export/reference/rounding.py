"""The yardstick for a quantised bundle: the same weights, rounded to nearest at the same widths."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from gemkiln.bundle.manifest import Precision
from gemkiln_export.checkpoint.folder import local_tensors
from gemkiln_export.graphs.cuda_products import has_fused_kernel
from gemkiln_export.weights.grid import find_steps
from gemkiln_export.weights.packing import BLOCK

# From a weight's name and its values to the values that a replay uses.
Rounding = Callable[[str, torch.Tensor], torch.Tensor]

QUANTISED_PARTS: tuple[str, ...] = (".self_attn.", ".mlp.", ".self_conditioning.", ".experts.")
QUANTISED_PARTS += tuple(
    f".linear_attn.{part}." for part in ("in_proj_qkv", "in_proj_z", "out_proj")
)


def plainly_rounded(
    precision: Precision, name: str, weight: torch.Tensor, *, dense: bool = False
) -> torch.Tensor:
    """In a `dense` model, the text model's MLPs have the precision that experts have elsewhere."""
    if name.endswith(".embed_tokens.weight"):
        return weight.bfloat16().float()
    bits = _bits(precision, name, dense=dense) if weight.ndim > 1 else None
    return round_to_nearest(weight, bits) if bits else weight


def yardstick_precision(precision: Precision, checkpoint: Path, *, dense: bool) -> Precision:
    """A bundle loses nothing to 4 bits if its source lies on that grid, and is then held to q8."""
    tensors = local_tensors(checkpoint)
    samples = [
        tensors.read(name, slice(1)).astype(np.float32)
        for name in tensors.names()
        if name.endswith(("_proj", "_proj.weight")) and _bits(precision, name, dense=dense) == 4
    ]
    return "q8" if samples and all(map(_is_on_grid, samples)) else precision


def _is_on_grid(rows: NDArray[np.float32]) -> bool:
    first_blocks = rows.reshape(-1, rows.shape[-1])[:, :BLOCK]
    return find_steps(first_blocks.T) is not None


def _bits(precision: Precision, name: str, *, dense: bool) -> int | None:
    if not any(part in name for part in QUANTISED_PARTS):
        return None
    is_bulk = ".experts." in name or (dense and ".mlp." in name and ".vision_tower." not in name)
    in_4_bits = {"q4": is_bulk, "q4-small": ".vision_tower." not in name}
    return 4 if in_4_bits.get(precision) else 8


def rounded_for_cuda(
    precision: Precision, name: str, weight: torch.Tensor, *, dense: bool = False
) -> torch.Tensor:
    """A CUDA bundle keeps in bf16 the tower, and any matrix that has no fused kernel."""
    is_kept = precision == "full" or ".vision_tower." in name
    if is_kept or not (".experts." in name or has_fused_kernel(weight.shape)):
        return weight
    return plainly_rounded(precision, name, weight, dense=dense)


def round_to_nearest(weight: torch.Tensor, bits: int) -> torch.Tensor:
    """Symmetric: each block's largest magnitude becomes the largest code."""
    width = weight.shape[-1]
    blocks = torch.nn.functional.pad(weight, (0, -width % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = (blocks.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)).clamp_min(1e-30)
    return torch.div(blocks, scales).round_().mul_(scales).flatten(-2)[..., :width]
