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
        """Each step's tokens and states feed the next on the device. The rounds with most drafts
        come first, so that those still drafting are always the first rows.
        """
        drafts: dict[Round, list[int]] = {round_: [] for round_, _ in rounds}
        newest = {round_: self._newest.get(round_.sequence) for round_ in drafts}
        known = {r: seen[1] for r, seen in newest.items() if seen and seen[0] == r.start}
        ready = sorted(((r, n) for r, n in rounds if n and r in known), key=lambda each: -each[1])
        tokens: Tensor = np.array([round_.token for round_, _ in ready], np.int32)
        states, steps = [known[round_] for round_, _ in ready], []
        for ahead in range(ready[0][1] if ready else 0):
            active = [round_ for round_, count in ready if count > ahead]
            given = self._engine.joined(states)[: len(active)]
            tokens, _, following = self.step(active, tokens[: len(active)], given, ahead)
            states = [following]
            steps.append(tokens)
        for drawn in self._engine.fetched(steps):
            for (round_, _), token in zip(ready, drawn.tolist(), strict=False):
                drafts[round_].append(token)
        return list(drafts.values())

    def step(
        self, rounds: Sequence[Round], tokens: Tensor, states: Tensor, ahead: int
    ) -> list[Tensor]:
        """The drafts, their logits and the next states. The position stays that of the round."""
        positions = np.array([round_.start for round_ in rounds], np.int32)
        draws = [(r.draw_settings, range(r.start + ahead + 1, r.start + ahead + 2)) for r in rounds]
        feeds = {
            "token_ids": tokens,
            "positions": positions,
            "states": states,
            **draw_feeds(draws, self._vocabulary),
        }
        for kind in self._kinds:
            first = np.maximum(positions - self._reach[kind], 0)
            feeds[contract.visible(kind)] = np.stack([first, positions], axis=1)
            feeds[contract.page_table(kind)] = stack_tables([r.sequence for r in rounds], kind)
        return self._graph.run(feeds, recurring=True)

    def close(self) -> None:
        self._newest.clear()
