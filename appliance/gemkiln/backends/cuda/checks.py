"""Holds each of our CUDA kernels, and the expert operator, against the CPU on small inputs.

Run as a program with the names of some checks, it prints a line of JSON for each.
"""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from gemkiln.backends.cpu.engine import CpuEngine
from gemkiln.backends.cuda.engine import CudaEngine
from gemkiln.backends.cuda.kernel_choice import OPERATORS
from gemkiln.backends.cuda.selftest import experts_check
from gemkiln.backends.engine import Engine
from gemkiln.backends.runtime_graphs import small_graph
from gemkiln.backends.tensors import DTYPES, ELEMENTS
from gemkiln.bundle import contract
from gemkiln.bundle.contract import EXPERT_BLOCK, PAGE_TOKENS, Element, Port, Signature
from gemkiln.bundle.manifest import PRECISIONS, Precision

BF16 = DTYPES[Element.BFLOAT16]
# As a share of the largest value due. Rounding one value to bf16 moves it by up to 0.004 of itself.
BF16_TOLERANCE, ENTROPY_TOLERANCE = 0.02, 1e-3
# Heads, key heads and size: the sliding layers', the global ones' and the vision tower's.
HEADS = ((4, 2, 256), (8, 1, 512), (2, 2, 72))
VOCABULARY, SOFT_CAP, EXPERTS = 20_011, 30.0, 128
# ONNX Runtime has expert kernels for one row, for a round of drafts, for a canvas and for more.
EXPERT_ROWS = (1, 7, 70, 300)

Arrays = Mapping[str, NDArray[Any]]
# A name, what the GPU gave, what is due, and the tolerance.
Comparisons = Iterator[tuple[str, NDArray[Any], NDArray[Any], float]]


def fault_of(name: str) -> str | None:
    with (
        closing(CudaEngine([name] if name in OPERATORS else [])) as gpu,
        closing(CpuEngine(1)) as cpu,
    ):
        for what, found, due, tolerance in CHECKS[name](gpu, cpu, np.random.default_rng(0)):
            error = np.abs(found.astype(np.float64) - due.astype(np.float64)).max()
            allowed = tolerance * np.abs(due.astype(np.float64)).max()
            if not error <= allowed:
                return f"its {what} is off by {error:.3g}, where {allowed:.3g} is allowed"
    return None


def _run(
    engine: Engine,
    operator: str,
    inputs: Arrays,
    outputs: Arrays,
    constants: Arrays | None = None,
    **attributes: Any,
) -> dict[str, NDArray[Any]]:
    """`outputs` gives the type and shape of each. One that updates an input does so in place."""
    ports = (
        tuple(Port(name, ELEMENTS[array.dtype], array.shape) for name, array in arrays.items())
        for arrays in (inputs, outputs)
    )
    signature, constants = Signature(*ports), constants or {}
    names = [*inputs, *constants]
    if constants:  # the experts', with no bias after the first matrix
        names.insert(len(inputs) + len(constants) // 2, "")
    domain = contract.STOCK_DOMAIN if constants else contract.DOMAIN
    node = helper.make_node(operator, names, list(outputs), domain=domain, **attributes)
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    caches = {n: engine.kept(a.copy()) for n, a in inputs.items() if contract.updated(n) in outputs}
    results = engine.open(small_graph([node], signature, weights), signature, caches).run(inputs)
    found = dict(zip(outputs, [*results, *caches.values()], strict=True))
    return {name: np.asarray(tensor) for name, tensor in found.items()}


def _normal(random: np.random.Generator, *shape: int, spread: float = 1) -> NDArray[Any]:
    return (random.standard_normal(shape, np.float32) * spread).astype(BF16)


def _attention(operator: str, gpu: Engine, cpu: Engine, random: np.random.Generator) -> Comparisons:
    """A chunk across a page's edge beside a canvas, and one row with many keys. With more tiles
    than any GPU splits them into, a block goes through several; with one tile, none is split.
    """
    pages = random.permutation(24).astype(np.int32).reshape(2, 12)
    chunk = [(0, at, 1, max(0, at - 70), at + 1, 0, 0) for at in range(110, 131)]
    canvas = [(1, at, 0, 30, 201, 21, 40) for at in range(201, 220)]
    is_shared = operator == "SharedAttention"
    one_tile = [([(0, 50, 0, 0, 50, 0, 0)], pages[:, :1])] * is_shared
    for heads, kv_heads, size in HEADS:
        for batch, tables in (
            (chunk + canvas, pages),
            ([(1, 700, 1, 0, 701, 0, 0)], pages),
            ([(1, 8400, 0, 5, 8400, 0, 0)], np.tile(pages, 11)),
            *one_tile,
        ):
            rows = np.array(batch, np.int32)[:: 6 if is_shared else 1]
            queries = _normal(random, len(rows), heads, size, spread=2 * size**-0.5)
            fresh = {
                name: _normal(random, len(rows), kv_heads, size) for name in ("keys", "values")
            }
            caches = {
                "key_cache": _normal(random, pages.size, kv_heads, size, PAGE_TOKENS),
                "value_cache": _normal(random, pages.size, kv_heads, PAGE_TOKENS, size),
            }
            data = {"page_table": tables, "positions": rows[:, 1], "sequences": rows[:, 0]}
            data |= {"writes": rows[:, 2], "visible": rows[:, 3:]}
            updated = {contract.updated(name): cache for name, cache in caches.items()}
            if is_shared:
                fresh, updated = {}, {}
                data = {"page_table": tables[rows[:, 0]], "visible": rows[:, 3:5]}

            def run(engine: Engine, given: Arrays, rest: Arrays, changed: Arrays) -> Arrays:
                dtype = DTYPES[contract.activations(engine.target)]
                typed = {name: array.astype(dtype) for name, array in given.items()}
                mixed = typed["queries"].reshape(len(typed["queries"]), -1)
                return _run(engine, operator, {**typed, **rest}, {"output": mixed, **changed})

            arguments = {"queries": queries, **fresh}, caches | data, updated
            found, due = run(gpu, *arguments), run(cpu, *arguments)
            for name in due:
                tolerance = 0 if name in updated else BF16_TOLERANCE
                yield f"{name} at head size {size}", found[name], due[name], tolerance


def _shaping(random: np.random.Generator) -> dict[str, NDArray[Any]]:
    return {
        "draw_temperature": np.array([0, 0.5, 1, 1, 1, 2, 1, 1.5], np.float32),
        "top_k": np.array([0, 0, 0, 64, 0, 7, 64, 0], np.int32),
        "top_p": np.array([1, 1, 1, 1, 0.9, 0.8, 0.95, 1], np.float32),
        "counters": random.integers(2**64, size=8, dtype=np.uint64),
    }


def _sample(gpu: Engine, cpu: Engine, random: np.random.Generator) -> Comparisons:
    logits = _normal(random, 8, VOCABULARY, spread=4)
    logits[range(8), logits.argmax(1)] += 1  # no tie for the first place
    temperature = np.linspace(0.4, 1, 8, dtype=np.float32)
    settings = {"temperature": temperature, **_shaping(random)}
    samples = {"argmax": np.empty(8, np.int32), "drawn": np.empty(8, np.int32)}
    outputs = {**samples, "entropy": temperature}
    found = _run(
        gpu, "Sample", {"logits": logits, **settings}, {**outputs, "all": logits}, soft_cap=SOFT_CAP
    )
    # The CPU's multiplies states by a table, so these states pick its columns.
    states = np.eye(8, dtype=np.float32)
    inputs = {"hidden": states, "table": logits.T, **settings, "dropped_mass": states.sum(1)}
    due = _run(cpu, "Sample", inputs, {**outputs, "soft": states}, soft_cap=SOFT_CAP, allow_bf16=0)
    for name in outputs:
        yield name, found[name], due[name], 0 if name in samples else ENTROPY_TOLERANCE
    weights = np.exp(np.tanh(logits.astype(float) / SOFT_CAP) * SOFT_CAP / temperature[:, None])
    yield "distribution", found["all"], weights / weights.sum(1, keepdims=True), BF16_TOLERANCE


def _draw(gpu: Engine, cpu: Engine, random: np.random.Generator) -> Comparisons:
    logits = 4 * random.standard_normal((8, VOCABULARY), np.float32)
    masks = random.integers(-(2**31), 2**31, (8, contract.mask_words(VOCABULARY)), np.int32)
    for allowed in (masks, masks[:0]):
        inputs = {"logits": logits, **_shaping(random), "allowed": allowed}
        found, due = (_run(e, "Draw", inputs, {"drawn": np.empty(8, np.int32)}) for e in (gpu, cpu))
        yield "token", found["drawn"], due["drawn"], 0


def _expert_stack(
    precision: Precision, random: np.random.Generator, *shape: int
) -> tuple[Sequence[NDArray[Any]], NDArray[np.float32]]:
    """As the operator takes it, and what that stands for."""
    if precision == "full":
        weights = _normal(random, *shape, spread=shape[-1] ** -0.5)
        return [weights], weights.astype(np.float32)
    half = 8 if precision == "q4" else 128
    codes = random.integers(2 * half, size=shape, dtype=np.uint8)
    spread = 2 * shape[-1] ** -0.5 / half
    scales = _normal(random, *shape[:2], shape[2] // EXPERT_BLOCK, spread=spread)  # of either sign
    matrices = (codes.astype(np.float32) - half) * scales.astype(np.float32).repeat(EXPERT_BLOCK, 2)
    return [codes[..., ::2] | codes[..., 1::2] << 4 if half == 8 else codes, scales], matrices


def _experts(
    precision: Precision, gpu: Engine, _: Engine, random: np.random.Generator
) -> Comparisons:
    """As wide and as many as it takes to get the real model's kernels."""
    count, distinct, chosen, width, inner = EXPERTS, 11, 8, 512, 576
    first, gate_up = _expert_stack(precision, random, distinct, 2 * inner, width)
    second, down = _expert_stack(precision, random, distinct, width, inner)
    copies = np.arange(count) % distinct
    constants = {f"weights_{n}": array[copies] for n, array in enumerate([*first, *second])}
    operator = "MoE" if precision == "full" else "QMoE"
    for rows in EXPERT_ROWS:
        x = _normal(random, rows, width)
        logits = random.permuted(np.tile(np.arange(count) / -4, (rows, 1)), axis=1)
        shares = np.where(logits > -chosen / 4, np.exp(logits), 0)
        both = x.astype(np.float32) @ gate_up.transpose(0, 2, 1)
        gate, up = both[..., ::2], both[..., 1::2]
        opened = gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)))
        each = opened * up @ down.transpose(0, 2, 1)
        shares = shares / shares.sum(1, keepdims=True) @ np.eye(distinct)[copies]
        due = np.einsum("re,erw->rw", shares, each)
        inputs = {"x": x, "logits": logits.astype(BF16)}
        attributes = contract.expert_attributes(chosen, precision)
        found = _run(gpu, operator, inputs, {"y": x}, constants, **attributes)
        yield f"output for {rows} row{'s' * (rows > 1)}", found["y"], due, BF16_TOLERANCE


CHECKS: dict[str, Callable[[Engine, Engine, np.random.Generator], Comparisons]] = {
    "MaskedAttention": partial(_attention, "MaskedAttention"),
    "SharedAttention": partial(_attention, "SharedAttention"),
    "Sample": _sample,
    "Draw": _draw,
    **{experts_check(precision): partial(_experts, precision) for precision in PRECISIONS["cuda"]},
}


def main(names: Sequence[str]) -> None:
    for name in names:
        try:
            print(json.dumps({"name": name, "fault": fault_of(name)}), flush=True)
        except Exception as error:
            print(json.dumps({"name": name, "fault": f"it could not run: {error}"}), flush=True)
            return  # the fault may have spoilt the GPU for this process


if __name__ == "__main__":
    main(sys.argv[1:])
