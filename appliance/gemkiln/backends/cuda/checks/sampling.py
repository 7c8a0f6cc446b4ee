"""The samplers, against the CPU's operators, and the soft embedding, against numpy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.cuda.checks.running import (
    BF16,
    BF16_TOLERANCE,
    Comparisons,
    normal,
    run_operator,
)
from gemkiln.backends.engine import Engine
from gemkiln.bundle import contract

VOCABULARY, SOFT_CAP, ENTROPY_TOLERANCE = 20_011, 30.0, 1e-3


def _shaping(random: np.random.Generator) -> dict[str, NDArray[Any]]:
    return {
        "draw_temperature": np.array([0, 0.5, 1, 1, 1, 2, 1, 1.5], np.float32),
        "top_k": np.array([0, 0, 0, 64, 0, 7, 64, 0], np.int32),
        "top_p": np.array([1, 1, 1, 1, 0.9, 0.8, 0.95, 1], np.float32),
        "counters": random.integers(2**64, size=8, dtype=np.uint64),
    }


def check_sample(gpu: Engine, cpu: Engine, random: np.random.Generator) -> Comparisons:
    logits = normal(random, 8, VOCABULARY, spread=4)
    logits[range(8), logits.argmax(1)] += 1  # no tie for the first place
    temperature = np.linspace(0.4, 1, 8, dtype=np.float32)
    settings = {"temperature": temperature, **_shaping(random)}
    samples = {"argmax": np.empty(8, np.int32), "drawn": np.empty(8, np.int32)}
    outputs = {**samples, "entropy": temperature}
    found = run_operator(
        gpu, "Sample", {"logits": logits, **settings}, {**outputs, "all": logits}, soft_cap=SOFT_CAP
    )
    # The CPU's multiplies states by a table, so these states pick its columns.
    states = np.eye(8, dtype=np.float32)
    inputs = {"hidden": states, "table": logits.T, **settings, "dropped_mass": states.sum(1)}
    due = run_operator(
        cpu, "Sample", inputs, {**outputs, "soft": states}, soft_cap=SOFT_CAP, allow_bf16=0
    )
    for name in outputs:
        yield name, found[name], due[name], 0 if name in samples else ENTROPY_TOLERANCE
    weights = np.exp(np.tanh(logits.astype(float) / SOFT_CAP) * SOFT_CAP / temperature[:, None])
    yield "distribution", found["all"], weights / weights.sum(1, keepdims=True), BF16_TOLERANCE


def check_draw(gpu: Engine, cpu: Engine, random: np.random.Generator) -> Comparisons:
    logits = 4 * random.standard_normal((8, VOCABULARY), np.float32)
    masks = random.integers(-(2**31), 2**31, (8, contract.mask_words(VOCABULARY)), np.int32)
    for allowed in (masks, masks[:0]):
        inputs = {"logits": logits, **_shaping(random), "allowed": allowed}
        found, due = (
            run_operator(e, "Draw", inputs, {"drawn": np.empty(8, np.int32)}) for e in (gpu, cpu)
        )
        yield "token", found["drawn"], due["drawn"], 0


def check_soft_embedding(gpu: Engine, _: Engine, random: np.random.Generator) -> Comparisons:
    """Rows that need a few tokens each, and one that needs nearly all."""
    table = normal(random, 3001, 200)
    for spreads in (np.full(70, 9), np.array([0.5, 9])):
        weights = np.exp(spreads[:, None] * random.standard_normal((len(spreads), len(table))))
        probabilities = (weights / weights.sum(1, keepdims=True)).astype(BF16)
        due = probabilities.astype(np.float32) @ table.astype(np.float32)
        inputs, outputs = {"probabilities": probabilities, "table": table}, {"y": due.astype(BF16)}
        found = run_operator(
            gpu, "SoftEmbedding", inputs, outputs, dropped_mass=contract.DROPPED_MASS
        )
        yield "embedding", found["y"], due, BF16_TOLERANCE
