"""Changes a finished graph, so that an adapter needs no checkpoint and writes no base weight."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from gemkiln.bundle.model import Model
from gemkiln_export.adapters.fitting import AdaptedWeight, Factors, common_name
from gemkiln_export.families import family_of
from gemkiln_export.graphs.builder import Builder, Operand
from gemkiln_export.weights.file import WeightFile


class GraphEditor(Builder, ABC):
    """Nodes are known by the names of their weights. `folder` has the graph's files of weights by
    the time that `file` is filled.
    """

    def __init__(
        self,
        graph: bytes,
        model: Model,
        weights: Mapping[str, AdaptedWeight],
        file: WeightFile,
        folder: Path,
    ) -> None:
        self._model = ir.from_proto(onnx.load_model_from_string(graph))
        self.graph = self._model.graph
        self.inputs = {str(value.name): value for value in self.graph.inputs}
        self._numbers = count(1 + max(int(str(n.name).rpartition("_")[2]) for n in self.graph))
        self._names = family_of(model).names(model, self.graph.initializers)
        self._weights, self._file, self._folder = weights, file, folder
        self._scales: dict[tuple[bytes, np.dtype[Any]], ir.Value] = {}
        # The common names of the weights whose updates are now in the graph.
        self.applied: set[str] = set()

    def adapted(self) -> bytes:
        for node in list(self.graph):
            stored = [v for v in node.inputs if v is not None and v.is_initializer()]
            if stored and (found := common_name(self._names, str(stored[0].name))):
                self._adapt(node, found[0])
        for name, value in list(self.graph.initializers.items()):
            if not value.uses():
                del self.graph.initializers[name]
        self.graph.sort()
        return bytes(ir.to_proto(self._model).SerializeToString())

    @abstractmethod
    def _adapt(self, node: ir.Node, name: str) -> None:
        """`name` is the common name of the node's first weight."""

    def _take(self, *names: str) -> Factors:
        self.applied.update(names)
        return Factors([self._weights[name] for name in names])

    def _row_scales(self, factors: Factors, dtype: Any = np.float32) -> ir.Value:
        """[rows, rank], or [1, rank] in a graph whose rows have no kinds. Layers share them."""
        table = factors.scales.astype(dtype)
        if (key := (table.tobytes(), table.dtype)) not in self._scales:
            kinds = self.inputs.get("row_kinds")
            self._scales[key] = self.op("Gather", table, kinds) if kinds else self._value(table[:1])
        return self._scales[key]

    def _copy(self, node: ir.Node) -> ir.Value:
        [y] = self.node(node.op_type, node.inputs, 1, node.domain, dict(node.attributes))
        return y

    def _rewrite(self, node: ir.Node, op_type: str, inputs: Sequence[Operand | None]) -> None:
        """Its outputs keep their names and their readers."""
        node.op_type = op_type
        node.resize_inputs(len(inputs))
        for index, operand in enumerate(inputs):
            node.replace_input_with(index, None if operand is None else self._value(operand))

    def _replace(self, node: ir.Node, op_type: str, *inputs: Operand) -> None:
        """With a standard operator that has no attributes."""
        node.domain = ""
        node.attributes.clear()
        self._rewrite(node, op_type, inputs)


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]
