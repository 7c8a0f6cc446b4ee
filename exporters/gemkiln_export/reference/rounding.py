"""The yardstick for a quantised bundle: the same weights, rounded to nearest at the same widths."""

import torch

from gemkiln.bundle.manifest import Precision
from gemkiln_export.weights.packing import BLOCK

QUANTISED_PARTS = (".self_attn.", ".mlp.", ".self_conditioning.", ".experts.")


def plainly_rounded(
    precision: Precision, name: str, weight: torch.Tensor, *, dense: bool = False
) -> torch.Tensor:
    """In a `dense` model, the text model's MLPs have the precision that experts have elsewhere."""
    if name.endswith(".embed_tokens.weight"):
        return weight.bfloat16().float()
    if weight.ndim == 1 or not any(part in name for part in QUANTISED_PARTS):
        return weight
    is_bulk = ".experts." in name or (dense and ".mlp." in name and ".vision_tower." not in name)
    in_4_bits = {"q4": is_bulk, "q4-small": ".vision_tower." not in name}
    return round_to_nearest(weight, 4 if in_4_bits.get(precision) else 8)


def experts_rounded(precision: Precision, name: str, weight: torch.Tensor) -> torch.Tensor:
    """A CUDA bundle quantises nothing else."""
    is_quantised = precision != "full" and ".experts." in name
    return plainly_rounded(precision, name, weight) if is_quantised else weight


def round_to_nearest(weight: torch.Tensor, bits: int) -> torch.Tensor:
    """Symmetric: each block's largest magnitude becomes the largest code."""
    width = weight.shape[-1]
    blocks = torch.nn.functional.pad(weight, (0, -width % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = (blocks.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)).clamp_min(1e-30)
    return torch.div(blocks, scales).round_().mul_(scales).flatten(-2)[..., :width]
