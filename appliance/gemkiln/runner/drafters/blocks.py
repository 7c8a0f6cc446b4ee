"""DFlash and DSpark, which guess a whole block in one pass from a cache of their own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.engine import Engine
from gemkiln.backends.tensors import Tensor, Tensors
from gemkiln.bundle import blocks, contract
from gemkiln.bundle.contract import Element
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import BLOCK_CONTEXT_FILE, BLOCK_GRAPH_FILE, BLOCK_HEAD_FILE
from gemkiln.bundle.model import LayerKind
from gemkiln.cache.sequence import SequenceState
from gemkiln.runner.next_token_head import NextTokenHead, draw_feeds
from gemkiln.runner.rows import RowData, first_rows, stack_tables
from gemkiln.runner.segments import Chunk, DrawSettings, Round, Rows, holds_only_rounds

# A draft to be made: its round, and how many of that round's drafts come before it.
Place = tuple[Round, int]


@dataclass
class Guesses:
    """A confidence is the drafter's own chance for a token, if those before it are accepted."""

    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)


class BlockDrafter:
    """Its pages are parts of each sequence's state, so they are shared and freed with the
    target's. Its block is never written to them.
    """

    def __init__(
        self,
        bundle: Bundle,
        engine: Engine,
        shared: Tensors,
        cache: Element,
        pages: dict[str, int],
        target_head: NextTokenHead,
    ) -> None:
        assert bundle.blocks
        self.model = own = bundle.blocks
        self._engine, self._target_head, target = engine, target_head, engine.target
        self._buffers: dict[str, list[Tensor]] = {kind: [] for kind in own.windows}
        resident = {"table": shared["table"]}
        for index, layer in enumerate(own.layers):
            kind = blocks.page_kind(layer.kind)
            for port in contract.cache_ports(index, layer, cache):
                shape = (pages[kind], *map(int, port.shape[1:]))
                resident[port.name] = engine.reserve(shape, cache)
                self._buffers[kind].append(resident[port.name])
        retyped = cache != contract.cache_element(bundle.manifest.precision, target)
        self._context, self._block = (
            engine.open(bundle.folder / name, signature, resident, retyped=retyped)
            for name, signature in (
                (BLOCK_CONTEXT_FILE, blocks.context(own, cache, target)),
                (BLOCK_GRAPH_FILE, blocks.block(own, bundle.model.text, cache, target)),
            )
        )
        if own.has_head_graph:
            self._head = engine.open(bundle.folder / BLOCK_HEAD_FILE, blocks.head(own, target))

    def encode(self, batch: Sequence[Rows], taps: Sequence[Tensor]) -> None:
        """Caches every row that the target has cached, whether or not its request drafts, since a
        later request may share it. A rejected draft's keys are written over, as the target's are.
        """
        firsts = zip(batch, first_rows(batch), strict=True)
        found = [(rows, first) for rows, first in firsts if isinstance(rows, Chunk)]
        if not found:
            return
        if len(found) < len(batch):
            spans = [slice(first, first + len(chunk.ids)) for chunk, first in found]
            taps = [self._engine.joined([tap[span] for span in spans]) for tap in taps]
        runs = [(chunk.sequence, range(chunk.start, chunk.written_end)) for chunk, _ in found]
        feeds: dict[str, Tensor] = {**self._row_data(runs, writes=True)}
        for kind in self.model.kinds:
            feeds[contract.visible(kind)] = np.zeros((len(taps[0]), 4), np.int32)
        for port, tap in zip(blocks.tap_ports(self.model, self._engine.target), taps, strict=True):
            feeds[port.name] = tap
        self._context.run(feeds, recurring=holds_only_rounds(batch))

    def guess(self, rounds: Sequence[tuple[Round, int]]) -> list[Guesses]:
        counts = {round_: min(count, self.model.most_drafts) for round_, count in rounds}
        # The longest come first, so that each step follows the first rows of the step before.
        ordered = sorted(counts, key=counts.__getitem__, reverse=True)
        steps = [[(r, n) for r in ordered if counts[r] > n] for n in range(counts[ordered[0]])]
        places = [place for step in steps for place in step]
        states, *logits = self.run_blocks(ordered, places)
        confidences: list[float] = []
        if self.model.has_head_graph:
            logits = logits or [self._target_head.all_logits(states)]
            steps = steps if self.model.markov else [places]
            tokens, confidences = self._draw(steps, states, *logits)
        else:
            tokens, _ = self._target_head.draw([states], _draws(places))
        guesses = {round_: Guesses() for round_ in counts}
        for row, (round_, _) in enumerate(places):
            guesses[round_].tokens.append(tokens[row])
            guesses[round_].confidences += confidences[row : row + 1]
        return list(guesses.values())

    def run_blocks(self, rounds: Sequence[Round], places: Sequence[Place]) -> list[Tensor]:
        """The final states of these places, and their logits if the drafter has its own head. A
        block runs whole however little of it is wanted, because its rows see each other.
        """
        size, first_row = self.model.block_size, self.model.first_row
        tokens = np.full((len(rounds), size), self.model.mask_token, np.int32)
        tokens[:, 0] = [round_.token for round_ in rounds]
        firsts = {round_: size * index for index, round_ in enumerate(rounds)}
        runs = [(r.sequence, range(r.start, r.start + size)) for r in rounds]
        feeds = {
            "token_ids": tokens.ravel(),
            "chosen_rows": np.array([firsts[r] + first_row + n for r, n in places], np.int32),
            **self._row_data(runs, writes=False),
        }
        for kind in self.model.kinds:
            seen = [self._seen(kind, round_.start, firsts[round_]) for round_ in rounds]
            feeds[contract.visible(kind)] = np.concatenate(seen)
        # A captured run keeps its outputs' buffers for each shape, which logits are too large for.
        return self._block.run(feeds, recurring=not self.model.head_tokens)

    def run_head(
        self, places: Sequence[Place], tokens: Tensor, states: Tensor, logits: Tensor
    ) -> list[Tensor]:
        """The drafts after `tokens`, the logits that they are drawn from, and any confidences."""
        feeds = {"token_ids": tokens, "states": states, "head_logits": logits}
        feeds |= draw_feeds(_draws(places), self.model.vocabulary)
        return self._head.run(feeds, recurring=True)

    def propose(self, rounds: Sequence[tuple[Round, int]]) -> list[list[int]]:
        return [guesses.tokens for guesses in self.guess(rounds)]

    def observe(self, sequence: SequenceState, start: int, states: Tensor) -> None:
        """It reads the tapped layers, and not the final states."""

    def copy_page(self, kind: str, source: int, target: int) -> None:
        for buffer in self._buffers.get(kind, ()):
            buffer[target] = buffer[source]

    def close(self) -> None:
        self._buffers.clear()

    def _draw(
        self, steps: Sequence[Sequence[Place]], states: Tensor, logits: Tensor
    ) -> tuple[list[int], list[float]]:
        tokens: Tensor = np.array([round_.token for round_, _ in steps[0]], np.int32)
        drawn, confidences = [], []
        for step, end in zip(steps, accumulate(map(len, steps)), strict=True):
            rows = slice(end - len(step), end)
            tokens, _, *own = self.run_head(step, tokens[: len(step)], states[rows], logits[rows])
            drawn.append(tokens)
            confidences += own
        fetched = [array.tolist() for array in self._engine.fetched([*drawn, *confidences])]
        return (
            [token for step in fetched[: len(drawn)] for token in step],
            np.nan_to_num([chance for step in fetched[len(drawn) :] for chance in step]).tolist(),
        )

    def _row_data(self, runs: Sequence[tuple[SequenceState, range]], *, writes: bool) -> RowData:
        positions = np.concatenate([np.array(run, np.int32) for _, run in runs])
        numbers = np.arange(len(runs), dtype=np.int32)
        data = {
            "positions": positions,
            "sequences": np.repeat(numbers, [len(run) for _, run in runs]),
            "writes": np.full(len(positions), writes, np.int32),
        }
        for kind in self.model.kinds:
            tables = stack_tables([sequence for sequence, _ in runs], blocks.page_kind(kind))
            data[contract.page_table(kind)] = tables
        return data

    def _seen(self, kind: LayerKind, start: int, first_row: int) -> NDArray[np.int32]:
        """For each row of a block, its range of the cache and its range of the batch."""
        own, rows = self.model, np.arange(self.model.block_size)
        seen = np.tile([0, start, 0, len(rows)], (len(rows), 1))
        if kind == "sliding" and own.window:
            oldest = start - own.window + (0 if own.shared_window else rows + 1)
            seen[:, 0] = np.clip(oldest, 0, start)
        if kind in own.causal:
            seen[:, 3] = rows + 1
        seen[:, 2:] += first_row
        return seen.astype(np.int32)


def _draws(places: Sequence[Place]) -> list[tuple[DrawSettings, range]]:
    return [(r.draw_settings, range(r.start + n + 1, r.start + n + 2)) for r, n in places]
