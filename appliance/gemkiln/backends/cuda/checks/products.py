"""ONNX Runtime's quantised products and its experts, against numpy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.cuda.checks.running import (
    BF16,
    BF16_TOLERANCE,
    Comparisons,
    gelu,
    normal,
    run_operator,
)
from gemkiln.backends.engine import Engine
from gemkiln.bundle import contract
from gemkiln.bundle.contract import EXPERT_BLOCK
from gemkiln.bundle.manifest import Precision

EXPERTS = 128
# ONNX Runtime has kernels for one row, for a round of drafts, for a canvas and for more.
ROWS = (1, 7, 70, 300)


def check_products(gpu: Engine, _: Engine, random: np.random.Generator) -> Comparisons:
    outputs, inputs = 576, 704
    precisions: tuple[Precision, ...] = ("q8", "q4")
    for precision in precisions:
        ([codes], [scales]), [matrix] = _stack(precision, random, 1, outputs, inputs)
        bits = contract.EXPERT_BITS[precision]
        constants = {"codes": codes.reshape(*scales.shape, -1), "scales": scales}
        attributes = contract.product_attributes(outputs, inputs, bits)
        for rows in ROWS:
            x = normal(random, rows, inputs)
            due = x.astype(np.float32) @ matrix.T
            found = run_operator(
                gpu, "MatMulNBits", {"x": x}, {"y": due.astype(BF16)}, constants, **attributes
            )
            yield f"{bits}-bit output for {_count(rows)}", found["y"], due, BF16_TOLERANCE


def check_experts(
    precision: Precision, gpu: Engine, _: Engine, random: np.random.Generator
) -> Comparisons:
    """As wide and as many as it takes to get the real model's kernels."""
    count, distinct, chosen, width, inner = EXPERTS, 11, 8, 512, 576
    first, gate_up = _stack(precision, random, distinct, 2 * inner, width)
    second, down = _stack(precision, random, distinct, width, inner)
    copies = np.arange(count) % distinct
    constants = {f"weights_{n}": array[copies] for n, array in enumerate([*first, *second])}
    operator = "MoE" if precision == "full" else "QMoE"
    for rows in ROWS:
        x = normal(random, rows, width)
        logits = random.permuted(np.tile(np.arange(count) / -4, (rows, 1)), axis=1)
        shares = np.where(logits > -chosen / 4, np.exp(logits), 0)
        both = x.astype(np.float32) @ gate_up.transpose(0, 2, 1)
        gate, up = both[..., ::2], both[..., 1::2]
        each = gelu(gate) * up @ down.transpose(0, 2, 1)
        shares = shares / shares.sum(1, keepdims=True) @ np.eye(distinct)[copies]
        due = np.einsum("re,erw->rw", shares, each)
        inputs = {"x": x, "logits": logits.astype(BF16)}
        attributes = contract.expert_attributes(chosen, precision)
        found = run_operator(gpu, operator, inputs, {"y": x}, constants, **attributes)
        yield f"output for {_count(rows)}", found["y"], due, BF16_TOLERANCE


def _stack(
    precision: Precision, random: np.random.Generator, *shape: int
) -> tuple[Sequence[NDArray[Any]], NDArray[np.float32]]:
    """As the operator takes it, and what that stands for."""
    if precision == "full":
        weights = normal(random, *shape, spread=shape[-1] ** -0.5)
        return [weights], weights.astype(np.float32)
    half = 8 if precision == "q4" else 128
    codes = random.integers(2 * half, size=shape, dtype=np.uint8)
    spread = 2 * shape[-1] ** -0.5 / half
    scales = normal(random, *shape[:2], shape[2] // EXPERT_BLOCK, spread=spread)  # of either sign
    matrices = (codes.astype(np.float32) - half) * scales.astype(np.float32).repeat(EXPERT_BLOCK, 2)
    return [codes[..., ::2] | codes[..., 1::2] << 4 if half == 8 else codes, scales], matrices


def _count(rows: int) -> str:
    return f"{rows} row{'s' * (rows > 1)}"
