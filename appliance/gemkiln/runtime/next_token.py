"""From final states to the tokens that follow them, in left-to-right decoding."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle import contract
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.model import TextModel
from gemkiln.runtime import noise
from gemkiln.runtime.segments import Drawing
from gemkiln.runtime.sessions import Session, create_session, mapped_input

# Denoising counts its steps from 1, which leaves this noise to left-to-right draws.
NOISE_STEP = 0
GREEDY = Drawing(seed=0, temperature=0, top_k=0, top_p=1)
ROWS_AT_ONCE = 16

# A way of drawing, and the positions of the tokens to be drawn that way.
Draws = Sequence[tuple[Drawing, range]]


def draw_feeds(draws: Draws, vocabulary: int) -> dict[str, NDArray[Any]]:
    """A drafter that draws with these shares the target's noise."""
    counts = [len(positions) for _, positions in draws]
    counters = [noise.counters(how.seed, "draw", NOISE_STEP, at) for how, at in draws]
    return {
        "temperature": np.repeat([how.temperature for how, _ in draws], counts).astype(np.float32),
        "top_k": np.repeat([how.top_k for how, _ in draws], counts).astype(np.int32),
        "top_p": np.repeat([how.top_p for how, _ in draws], counts).astype(np.float32),
        "counters": np.concatenate(counters),
        "allowed": np.empty((0, contract.mask_words(vocabulary)), np.int32),
    }


class NextTokenHead:
    """It is given the table as mapped at load, since the bundle's files may have changed by now."""

    def __init__(self, bundle: Bundle, table: NDArray[Any], threads: int, run_options: Any) -> None:
        self._text, self._element = bundle.model.text, bundle.embedding_element
        self._table = mapped_input(table, self._element)
        self._threads = threads
        self._run_options = run_options

    def draw(
        self, hidden: NDArray[np.float32], draws: Draws, allowed: NDArray[np.int32] | None = None
    ) -> tuple[list[int], NDArray[Any]]:
        """The token after each state, and the soft-capped logits that it was drawn from."""
        feeds = {"hidden": hidden, "table": self._table, **draw_feeds(draws, self._text.vocabulary)}
        if allowed is not None:
            feeds["allowed"] = allowed
        drawn, logits = self._session.run(None, feeds, self._run_options)
        return drawn.tolist(), logits

    def logits(self, hidden: NDArray[np.float32]) -> Iterator[NDArray[np.float32]]:
        """Of each state in turn. They are computed a few rows at a time, as they are asked for."""
        for first in range(0, len(hidden), ROWS_AT_ONCE):
            rows = hidden[first : first + ROWS_AT_ONCE]
            yield from self.draw(rows, [(GREEDY, range(len(rows)))])[1]

    def close(self) -> None:
        vars(self).pop("_session", None)
        del self._table

    @cached_property
    def _session(self) -> Session:
        return create_session(_graph(self._text, self._element), threads=self._threads)


def _graph(text: TextModel, table: contract.Element) -> bytes:
    """Made here and not at export, so that a bundle of any format version has this mode."""
    from onnx import helper  # slow, and a server may only ever denoise

    domain, signature = contract.DOMAIN, contract.next_token(text, table)
    settings = [port.name for port in contract.draw_ports(text.vocabulary)]
    nodes = [
        helper.make_node(
            "Logits", ["hidden", "table"], ["logits"], domain=domain, soft_cap=float(text.soft_cap)
        ),
        helper.make_node("Draw", ["logits", *settings], ["drawn"], domain=domain),
    ]
    inputs, outputs = (
        [helper.make_tensor_value_info(port.name, port.element, port.shape) for port in ports]
        for ports in (signature.inputs, signature.outputs)
    )
    model = helper.make_model(
        helper.make_graph(nodes, "next_token", inputs, outputs),
        ir_version=contract.IR_VERSION,
        opset_imports=[helper.make_opsetid(*opset) for opset in contract.OPSETS.items()],
    )
    return bytes(model.SerializeToString())
