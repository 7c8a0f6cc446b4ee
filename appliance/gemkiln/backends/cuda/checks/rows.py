"""The fused kernels between a layer's products, against numpy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.cuda.checks.running import (
    BF16,
    BF16_TOLERANCE,
    Arrays,
    Comparisons,
    gelu,
    normal,
    run_operator,
)
from gemkiln.backends.engine import Engine

ROWS, WIDTH, EPSILON = 11, 2816, 1e-6
# A head's size and the span of a rotary part: the text model's two kinds, and the vision tower's.
HEADS = ((256, 256), (512, 512), (72, 36))


def check_add_norm(gpu: Engine, _: Engine, random: np.random.Generator) -> Comparisons:
    x, update = normal(random, ROWS, WIDTH), normal(random, ROWS, WIDTH, spread=20)
    weight, next_weight, scalars = (normal(random, size) for size in (WIDTH, WIDTH, 3))
    for count in (ROWS, 1):
        kinds = random.integers(3, size=(count, 1), dtype=np.int32)
        total = (_wide(x) + _normed(update) * _wide(weight)) * _wide(scalars)[kinds]
        due = {"sum": total, "normed": _normed(total) * _wide(next_weight)}
        inputs = _numbered(x, update, weight, next_weight, scalars, kinds)
        found = run_operator(gpu, "AddNorm", inputs, dict.fromkeys(due, x), epsilon=EPSILON)
        yield from ((name, found[name], due[name], BF16_TOLERANCE) for name in due)


def check_norm_heads(gpu: Engine, _: Engine, random: np.random.Generator) -> Comparisons:
    for size, span in HEADS:
        given = [normal(random, ROWS, heads * size, spread=5) for heads in (4, 2, 2)]
        weights = [normal(random, size) for _ in range(2)]
        angles = random.uniform(0, 7, (ROWS, size // span, span // 2))
        cosines, sines = np.cos(angles).astype(BF16), np.sin(angles).astype(BF16)
        heads = [_normed(x.reshape(ROWS, -1, size)) for x in given]
        cosine, sine = _wide(cosines)[:, None], _wide(sines)[:, None]
        for head, weight in zip(heads, weights, strict=False):
            x, y = np.split((head * _wide(weight)).reshape(*head.shape[:2], -1, span), 2, axis=3)
            turned = np.concatenate([x * cosine - y * sine, y * cosine + x * sine], axis=3)
            head[:] = turned.reshape(head.shape)
        due = dict(zip(("queries", "keys", "values"), heads, strict=True))
        inputs = _numbered(*given, *weights, cosines, sines)
        outputs = {name: head.astype(BF16) for name, head in due.items()}
        found = run_operator(gpu, "NormHeads", inputs, outputs, epsilon=EPSILON)
        for name in due:
            yield f"{name} at head size {size}", found[name], due[name], BF16_TOLERANCE


def check_gated_gelu(gpu: Engine, _: Engine, random: np.random.Generator) -> Comparisons:
    gate, up = (normal(random, ROWS, 2112) for _ in range(2))
    found = run_operator(gpu, "GatedGelu", _numbered(gate, up), {"y": up})
    yield "output", found["y"], gelu(_wide(gate)) * _wide(up), BF16_TOLERANCE


def check_route(gpu: Engine, _: Engine, random: np.random.Generator) -> Comparisons:
    logits, chosen, passed_over = random.standard_normal((ROWS, 128), np.float32), 8, -9.0
    routes = np.argsort(-logits)[:, :chosen].astype(np.int32)
    best = np.take_along_axis(logits, routes, axis=1)
    kept = np.where(logits >= best[:, -1:], logits - best[:, :1], passed_over).astype(BF16)
    due = {"kept": kept, "routes": routes}
    found = run_operator(
        gpu, "Route", _numbered(logits), due, chosen=chosen, passed_over=passed_over
    )
    yield from ((name, found[name], due[name], 0) for name in due)


def _numbered(*arrays: NDArray[Any]) -> Arrays:
    return {f"input_{number}": array for number, array in enumerate(arrays)}


def _wide(x: NDArray[Any]) -> NDArray[np.float32]:
    return x.astype(np.float32)


def _normed(x: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(_wide(x) / np.sqrt(np.square(_wide(x)).mean(-1, keepdims=True) + EPSILON))
