"""Views of a block drafter's tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemkiln_export.checkpoint.inventory import Tensor
from gemkiln_export.checkpoint.names import HEAD
from gemkiln_export.checkpoint.tensors import ALL_ROWS
from gemkiln_export.weights.quantize import Floats

EMBEDDING = "embed_tokens.weight"
# Trainers save these beside a drafter. Those that it has no use for are the target's own.
SPARE = (EMBEDDING, HEAD, "verifier_lm_head.weight", "verifier_norm.weight", "t2d", "d2t")


@dataclass(frozen=True)
class Derived(Tensor):
    """Each of its rows is made from that row of `original`."""

    original: Tensor
    change: Callable[[Floats], Floats]

    def read(self, rows: slice = ALL_ROWS) -> NDArray[np.float32]:
        return self.change(self.original.read(rows))

    def steps(self, rows: slice = ALL_ROWS) -> None:
        return None


def scaled(tensor: Tensor, factor: float) -> Tensor:
    def change(values: Floats) -> Floats:
        return values * np.float32(factor)

    return Derived(tensor.source, tensor.name, tensor.shape, False, tensor, change)


def columns(tensor: Tensor, first: int, end: int) -> Tensor:
    name, shape = f"{tensor.name}.{first}-{end}", (tensor.shape[0], end - first)
    return Derived(
        tensor.source, name, shape, tensor.is_bf16, tensor, lambda rows: rows[:, first:end]
    )
