"""From the final states of a canvas's chosen rows to its samples, or to its labels' logits."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.engine import Engine
from gemkiln.backends.tensors import DTYPES, Tensor, Tensors
from gemkiln.bundle import contract
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import EMBEDDING_FILE, HEAD_FILE
from gemkiln.runner.segments import Labels, Samples, Sampling


def mapped_table(bundle: Bundle, name: str = EMBEDDING_FILE) -> NDArray[Any]:
    text, dtype = bundle.model.text, DTYPES[bundle.embedding_element]
    return np.memmap(bundle.folder / name, dtype, "r", shape=(text.vocabulary, text.width))


class CanvasHead:
    def __init__(self, bundle: Bundle, engine: Engine, shared: Tensors, most_rows: int) -> None:
        """It samples `most_rows` at a time."""
        text = bundle.model.text
        self._soft_cap = text.soft_cap
        self._dropped_mass = 0.0 if bundle.manifest.precision == "full" else contract.DROPPED_MASS
        self._engine, self._most_rows = engine, most_rows
        self._graph = engine.open(
            bundle.folder / HEAD_FILE, contract.head(text, engine.target), shared
        )
        self._table = mapped_table(bundle)

    def sample(
        self, hidden: Tensor, canvases: Sequence[tuple[NDArray[Any], Sampling]]
    ) -> list[Samples]:
        """Each canvas is the rows of `hidden` to sample, and how."""
        if not canvases:
            return []
        rows, settings = zip(*canvases, strict=True)
        counts = [len(chosen) for chosen in rows]

        def per_row(values: list[Any], dtype: type[np.generic] = np.float32) -> NDArray[Any]:
            return np.repeat(np.array(values, dtype), counts)

        dropped = [self._dropped_mass if s.wants_soft_embedding else 1.0 for s in settings]
        feeds = {
            "chosen_rows": np.concatenate(rows).astype(np.int32),
            "temperature": per_row([s.temperature for s in settings]),
            "draw_temperature": per_row([s.draw_temperature for s in settings]),
            "top_k": per_row([s.top_k for s in settings], np.int32),
            "top_p": per_row([s.top_p for s in settings]),
            "counters": np.concatenate([s.counters for s in settings]),
            "dropped_mass": per_row(dropped),
        }
        pieces = []
        for first in range(0, sum(counts), self._most_rows):
            piece = {name: feed[first : first + self._most_rows] for name, feed in feeds.items()}
            pieces.append(self._graph.run({"hidden": hidden, **piece}))
        *small, soft = map(self._engine.joined, zip(*pieces, strict=True))
        argmax, drawn, entropy = self._engine.fetched(small)
        spans = map(slice, accumulate([0, *counts]), accumulate(counts))
        return [Samples(argmax[own], drawn[own], entropy[own], soft[own]) for own in spans]

    def label_logits(self, states: Tensor, labels: Labels) -> NDArray[np.float64]:
        """[state, label], from those rows of the table alone."""
        rows = self._table[labels.ids].astype(np.float64)
        logits: NDArray[np.float64] = np.einsum("sw,lw->sl", np.asarray(states, np.float64), rows)
        return np.tanh(logits / self._soft_cap) * self._soft_cap if self._soft_cap else logits

    def close(self) -> None:
        del self._table
