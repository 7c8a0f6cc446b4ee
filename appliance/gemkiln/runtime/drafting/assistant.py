"""Gemma 4's drafter, which guesses a token at a time from the target's own cache."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle import contract
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import DRAFTER_GRAPH_FILE, DRAFTER_MODEL_FILE
from gemkiln.bundle.model import Assistant
from gemkiln.runtime.cache import Cache
from gemkiln.runtime.next_token import draw_feeds
from gemkiln.runtime.pages import PageTable
from gemkiln.runtime.rows import stack_tables
from gemkiln.runtime.segments import Round
from gemkiln.runtime.sessions import open_graph

Floats = NDArray[np.float32]


class AssistantDrafter:
    def __init__(self, bundle: Bundle, cache: Cache, threads: int, run_options: Any) -> None:
        text = bundle.model.text
        own = Assistant.model_validate_json((bundle.folder / DRAFTER_MODEL_FILE).read_bytes())
        self._vocabulary, self._kinds, self._run_options = text.vocabulary, own.kinds, run_options
        # The keys that the newest state was made from, unless the drafter's own window is shorter.
        self._reach = {"sliding": min(text.window, own.window + 1), "global": text.max_context}
        self._session = open_graph(
            bundle.folder / DRAFTER_GRAPH_FILE,
            contract.assistant(text, own, cache.element),
            threads,
            retyped=cache.element != contract.cache_element(bundle.manifest.precision),
        )
        self._binding = self._session.io_binding()
        for kind in own.kinds:
            for port in contract.shared_cache(text, kind, cache.element):
                self._binding.bind_input(port.name, *cache.binding(port))
        # By sequence, the position that comes next and the state before it.
        self._newest: WeakKeyDictionary[PageTable, tuple[int, Floats]] = WeakKeyDictionary()

    def observe(self, sequence: PageTable, start: int, states: Floats) -> None:
        self._newest[sequence] = start + len(states), states[-1].copy()

    def propose(self, rounds: Sequence[tuple[Round, int]]) -> list[list[int]]:
        drafts: dict[Round, list[int]] = {round_: [] for round_, _ in rounds}
        states = {}
        for round_, _ in rounds:
            position, state = self._newest.get(round_.table, (None, None))
            if position == round_.start:
                states[round_] = state
        for ahead in range(max((count for _, count in rounds), default=0)):
            active = [round_ for round_, count in rounds if count > ahead and round_ in states]
            if not active:
                break
            tokens = [(drafts[round_] or [round_.token])[-1] for round_ in active]
            drawn, _, following = self.step(active, tokens, [states[r] for r in active], ahead)
            for round_, token, state in zip(active, drawn.tolist(), following, strict=True):
                drafts[round_].append(token)
                states[round_] = state
        return list(drafts.values())

    def step(
        self, rounds: Sequence[Round], tokens: Sequence[int], states: Sequence[Any], ahead: int
    ) -> list[NDArray[Any]]:
        """The drafts, their logits and the next states. The position stays that of the round."""
        positions = np.array([round_.start for round_ in rounds], np.int32)
        draws = [(r.drawing, range(r.start + ahead + 1, r.start + ahead + 2)) for r in rounds]
        feeds = {
            "token_ids": np.array(tokens, np.int32),
            "positions": positions,
            "states": np.stack(states),
            **draw_feeds(draws, self._vocabulary),
        }
        for kind in self._kinds:
            first = np.maximum(positions - self._reach[kind], 0)
            feeds[contract.visible(kind)] = np.stack([first, positions], axis=1)
            feeds[contract.page_table(kind)] = stack_tables([r.table for r in rounds], kind)
        for name, array in feeds.items():
            self._binding.bind_cpu_input(name, array)
        for port in self._session.get_outputs():
            self._binding.bind_output(port.name)
        self._session.run_with_iobinding(self._binding, self._run_options)
        return list(self._binding.copy_outputs_to_cpu())

    def close(self) -> None:
        del self._binding, self._session
