"""From final states to the tokens that follow them, in left-to-right decoding."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.engine import Engine, Graph
from gemkiln.backends.runtime_graphs import small_graph
from gemkiln.backends.tensors import Tensor, Tensors, host_rows
from gemkiln.bundle import contract
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import HEAD_TABLE_FILE, NEXT_TOKEN_FILE, SCREEN_FILE
from gemkiln.runner import noise
from gemkiln.runner.canvas_head import mapped_table
from gemkiln.runner.segments import DrawSettings

# Denoising counts its steps from 1, which leaves this noise to left-to-right draws.
NOISE_STEP = 0
GREEDY = DrawSettings(seed=0, temperature=0, top_k=0, top_p=1)
ROWS_AT_ONCE = 16

# A way of drawing, and the positions of the tokens to be drawn that way.
DrawPositions = Sequence[tuple[DrawSettings, range]]
# Gives some rows' exact, soft-capped logits, which may be computed only as they are read.
LogitsOf = Callable[[slice], Iterator[NDArray[np.float32]]]


def draw_feeds(draws: DrawPositions, vocabulary: int) -> dict[str, NDArray[Any]]:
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
    """The embedding table and its screen are mapped at load, since their files may change later."""

    def __init__(self, bundle: Bundle, engine: Engine, shared: Tensors) -> None:
        self._text, self._engine, self._shared = bundle.model.text, engine, dict(shared)
        self._signature = contract.next_token(self._text, bundle.embedding_element, engine.target)
        self._graph: Graph | None = None
        self._screened_graph: Graph | None = None
        if NEXT_TOKEN_FILE in bundle.manifest.files:
            self._graph = engine.open(bundle.folder / NEXT_TOKEN_FILE, self._signature, shared)
        if HEAD_TABLE_FILE in bundle.manifest.files:
            self._shared["table"] = engine.kept(mapped_table(bundle, HEAD_TABLE_FILE))
        if SCREEN_FILE in bundle.manifest.files:
            shape = tuple(map(int, contract.screen_port(self._text).shape))
            screen = np.memmap(bundle.folder / SCREEN_FILE, np.uint8, "r", shape=shape)
            self._shared["screen"] = engine.kept(screen)

    def draw(
        self,
        states: Sequence[Tensor],
        draws: DrawPositions,
        allowed: NDArray[np.int32] | None = None,
    ) -> tuple[list[int], LogitsOf]:
        """The token after each row of the states. A screen spares it most of the table."""
        hidden = self._engine.joined(states)
        feeds = {"hidden": hidden, **draw_feeds(draws, self._text.vocabulary)}
        if allowed is not None:
            feeds["allowed"] = allowed
        if "screen" not in self._shared:
            drawn, logits = self._run_exactly(feeds)
            return np.asarray(drawn).tolist(), lambda rows: host_rows(logits[rows])
        self._screened_graph = self._screened_graph or self._made_screened_graph()
        [drawn] = self._screened_graph.run(feeds)
        return np.asarray(drawn).tolist(), lambda rows: self.logits(hidden[rows])

    def logits(self, hidden: Tensor) -> Iterator[NDArray[np.float32]]:
        """Of each state in turn. They are computed a few rows at a time, as they are asked for."""
        for first in range(0, len(hidden), ROWS_AT_ONCE):
            yield from host_rows(self.all_logits(hidden[first : first + ROWS_AT_ONCE]))

    def all_logits(self, hidden: Tensor) -> Tensor:
        """Exact and soft-capped, and left on the device."""
        feeds = draw_feeds([(GREEDY, range(len(hidden)))], self._text.vocabulary)
        return self._run_exactly({"hidden": hidden, **feeds})[1]

    def close(self) -> None:
        del self._shared

    def _run_exactly(self, feeds: Tensors) -> list[Tensor]:
        self._graph = self._graph or self._made_graph()
        return self._graph.run(feeds)

    def _made_screened_graph(self) -> Graph:
        from onnx.helper import make_node

        signature, cap = contract.screened_draw(self._text), float(self._text.soft_cap)
        inputs = [port.name for port in signature.inputs]
        node = make_node("ScreenedDraw", inputs, ["drawn"], domain=contract.DOMAIN, soft_cap=cap)
        return self._engine.open(small_graph([node], signature), signature, self._shared)

    def _made_graph(self) -> Graph:
        """The CPU's is not exported, so that a bundle of any format version has this mode."""
        from onnx.helper import make_node  # slow, and a server may only ever denoise

        domain, cap = contract.DOMAIN, float(self._text.soft_cap)
        settings = [port.name for port in contract.draw_ports(self._text.vocabulary)]
        nodes = [
            make_node("Logits", ["hidden", "table"], ["logits"], domain=domain, soft_cap=cap),
            make_node("Draw", ["logits", *settings], ["drawn"], domain=domain),
        ]
        return self._engine.open(small_graph(nodes, self._signature), self._signature, self._shared)
