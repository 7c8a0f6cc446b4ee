"""Gemma 4's drafter, which guesses a token at a time from the target's own cache."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from gemkiln.backends.engine import Engine
from gemkiln.backends.tensors import Tensor, Tensors
from gemkiln.bundle import contract
from gemkiln.bundle.contract import Element
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import DRAFTER_GRAPH_FILE, DRAFTER_MODEL_FILE
from gemkiln.bundle.model import Assistant
from gemkiln.cache.sequence import SequenceState
from gemkiln.runner.next_token_head import draw_feeds
from gemkiln.runner.rows import stack_tables
from gemkiln.runner.segments import Round


class AssistantDrafter:
    def __init__(self, bundle: Bundle, engine: Engine, shared: Tensors, cache: Element) -> None:
        text = bundle.model.text
        own = Assistant.model_validate_json((bundle.folder / DRAFTER_MODEL_FILE).read_bytes())
        self._vocabulary, self._kinds, self._engine = text.vocabulary, own.kinds, engine
        # The keys that the newest state was made from, unless the drafter's own window is shorter.
        self._reach = {"sliding": min(text.window, own.window + 1), "global": text.max_context}
        self._graph = engine.open(
            bundle.folder / DRAFTER_GRAPH_FILE,
            contract.assistant(text, own, cache, engine.target),
            shared,
            retyped=cache != contract.cache_element(bundle.manifest.precision, engine.target),
        )
        # By sequence, the position that comes next and the state before it.
        self._newest: WeakKeyDictionary[SequenceState, tuple[int, Tensor]] = WeakKeyDictionary()

    def observe(self, sequence: SequenceState, start: int, states: Tensor) -> None:
        self._newest[sequence] = start + len(states), states[-1:].copy()

    def propose(self, rounds: Sequence[tuple[Round, int]]) -> list[list[int]]:
        drafts: dict[Round, list[int]] = {round_: [] for round_, _ in rounds}
        states = {}
        for round_, _ in rounds:
            newest = self._newest.get(round_.sequence)
            if newest and newest[0] == round_.start:
                states[round_] = newest[1]
        for ahead in range(max((count for _, count in rounds), default=0)):
            active = [round_ for round_, count in rounds if count > ahead and round_ in states]
            if not active:
                break
            tokens = [(drafts[round_] or [round_.token])[-1] for round_ in active]
            drawn, _, following = self.step(active, tokens, [states[r] for r in active], ahead)
            for row, token in enumerate(np.asarray(drawn).tolist()):
                drafts[active[row]].append(token)
                states[active[row]] = following[row : row + 1]
        return list(drafts.values())

    def step(
        self, rounds: Sequence[Round], tokens: Sequence[int], states: Sequence[Tensor], ahead: int
    ) -> list[Tensor]:
        """The drafts, their logits and the next states. The position stays that of the round."""
        positions = np.array([round_.start for round_ in rounds], np.int32)
        draws = [(r.draw_settings, range(r.start + ahead + 1, r.start + ahead + 2)) for r in rounds]
        feeds = {
            "token_ids": np.array(tokens, np.int32),
            "positions": positions,
            "states": self._engine.joined(states),
            **draw_feeds(draws, self._vocabulary),
        }
        for kind in self._kinds:
            first = np.maximum(positions - self._reach[kind], 0)
            feeds[contract.visible(kind)] = np.stack([first, positions], axis=1)
            feeds[contract.page_table(kind)] = stack_tables([r.sequence for r in rounds], kind)
        return self._graph.run(feeds, recurring=True)

    def close(self) -> None:
        self._newest.clear()
