"""From the final states of a canvas's chosen rows to its samples, or to its labels' logits."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle import contract
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import EMBEDDING_FILE, HEAD_FILE
from gemkiln.runtime.segments import Labels, Samples, Sampling
from gemkiln.runtime.sessions import open_graph

# The probability that a quantised model's soft embedding may leave out. The reference's own
# rounding of a probability near 1 to bf16 is twice this.
DROPPED_MASS = 2.0**-10


class Head:
    def __init__(self, bundle: Bundle, threads: int, run_options: Any) -> None:
        text = bundle.model.text
        self._soft_cap = text.soft_cap
        self._dropped_mass = 0.0 if bundle.manifest.precision == "full" else DROPPED_MASS
        self._session = open_graph(bundle.folder / HEAD_FILE, contract.head(text), threads)
        self._run_options = run_options
        self.table = np.memmap(
            bundle.folder / EMBEDDING_FILE,
            np.float32
            if bundle.embedding_element == contract.Element.FLOAT
            else ml_dtypes.bfloat16,
            "r",
            shape=(text.vocabulary, text.width),
        )

    def sample(
        self, hidden: NDArray[np.float32], canvases: Sequence[tuple[NDArray[Any], Sampling]]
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
            "hidden": hidden,
            "chosen_rows": np.concatenate(rows).astype(np.int32),
            "temperature": per_row([s.temperature for s in settings]),
            "draw_temperature": per_row([s.draw_temperature for s in settings]),
            "top_k": per_row([s.top_k for s in settings], np.int32),
            "top_p": per_row([s.top_p for s in settings]),
            "counters": np.concatenate([s.counters for s in settings]),
            "dropped_mass": per_row(dropped),
        }
        edges = np.cumsum(counts)[:-1]
        outputs = self._session.run(None, feeds, self._run_options)
        return [
            Samples(*fields) for fields in zip(*(np.split(o, edges) for o in outputs), strict=True)
        ]

    def label_logits(self, states: NDArray[np.float32], labels: Labels) -> NDArray[np.float64]:
        """[state, label], from those rows of the table alone."""
        rows = self.table[labels.ids].astype(np.float64)
        logits: NDArray[np.float64] = np.einsum("sw,lw->sl", states.astype(np.float64), rows)
        return np.tanh(logits / self._soft_cap) * self._soft_cap if self._soft_cap else logits

    def close(self) -> None:
        del self._session, self.table
