"""Runs one operator as a graph of its own."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from gemkiln.backends.cuda.replay import ReplayedGraph
from gemkiln.backends.engine import Engine
from gemkiln.backends.runtime_graphs import small_graph
from gemkiln.backends.tensors import DTYPES, ELEMENTS
from gemkiln.bundle import contract
from gemkiln.bundle.contract import Element, Port, Signature

BF16 = DTYPES[Element.BFLOAT16]
# As a share of the largest value due. Rounding one value to bf16 moves it by up to 0.004 of itself.
BF16_TOLERANCE = 0.02

Arrays = Mapping[str, NDArray[Any]]
# A name, what the GPU gave, what is due, and the tolerance.
Comparisons = Iterator[tuple[str, NDArray[Any], NDArray[Any], float]]


def run_operator(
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
    if operator.endswith("MoE"):  # there is no bias after the first matrix
        names.insert(len(inputs) + len(constants) // 2, "")
    domain = contract.STOCK_DOMAIN if constants else contract.DOMAIN
    node = helper.make_node(operator, names, list(outputs), domain=domain, **attributes)
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    caches = {n: engine.kept(a.copy()) for n, a in inputs.items() if contract.updated(n) in outputs}
    graph = engine.open(small_graph([node], signature, weights), signature, caches)
    if isinstance(graph, ReplayedGraph):  # captured with other values than it is replayed with
        graph.run({name: np.zeros_like(array) for name, array in inputs.items()}, recurring=True)
    results = graph.run(inputs, recurring=True)
    found = dict(zip(outputs, [*results, *caches.values()], strict=True))
    return {name: np.asarray(tensor) for name, tensor in found.items()}


def normal(random: np.random.Generator, *shape: int, spread: float = 1) -> NDArray[Any]:
    return (random.standard_normal(shape, np.float32) * spread).astype(BF16)


def gelu(x: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))))
