"""Runs a request on the ordinary runtime, keeping what a replay through transformers needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gemkiln.api.appliance import Appliance
from gemkiln.bundle.folder import Bundle
from gemkiln.chat.reply.logprobs import log_probabilities
from gemkiln.chat.request.messages import Messages
from gemkiln.chat.request.options import read_options
from gemkiln.events import Reply, Step
from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import Chunk, Rows, States
from gemkiln.scheduler.memory.plan import MemoryPlan


@dataclass(frozen=True)
class Recording:
    """`encoded_routes` is [layer, position, choice]; `passes` has one entry for each step.

    A `left_to_right` run is one step at temperature 1, whose canvas is the token of each round.
    """

    images: Sequence[Image.Image]
    image_tokens: int
    prompt_ids: Sequence[int]
    encoded_routes: NDArray[np.int32]
    steps: Sequence[Step]
    passes: Sequence[States]
    left_to_right: bool = False


class Recorder(Appliance):
    """Records one request, which must be its first: a cached prefix would have no routes."""

    def record(
        self, prompt: Messages, images: Sequence[Image.Image] = (), **options: Any
    ) -> Recording:
        runner = self._runner
        runner.encoded, runner.passes = [], []
        *events, reply = self.stream(prompt, images, **options, draft_tokens=0)
        assert isinstance(reply, Reply)
        assert not reply.stats.cached_tokens
        steps = [event for event in events if isinstance(event, Step)]
        # What came before a retry left nothing behind.
        first = next((index for index, step in enumerate(steps) if step.retry), 0)
        steps, passes = steps[first:], runner.passes[first:]
        if rounds := reply.stats.drafts.rounds:
            passes, runner.encoded = [_joined(runner.encoded[-rounds:])], runner.encoded[:-rounds]
            steps = [self._as_step([reply.prompt_ids[-1], *reply.token_ids[:-1]], passes[0])]
        return Recording(
            images=images,
            image_tokens=read_options(options).image_tokens,
            prompt_ids=reply.prompt_ids,
            encoded_routes=np.asarray(_joined(runner.encoded).routes),
            steps=steps,
            passes=passes,
            left_to_right=bool(rounds),
        )

    def _as_step(self, tokens: list[int], states: States) -> Step:
        logits = list(self._runner.next_token.logits(states.hidden))
        return Step(
            canvas_index=0,
            step=1,
            temperature=1,
            canvas=tokens,
            draft=[int(row.argmax()) for row in logits],
            entropy=[float(-np.exp(logs) @ logs) for logs in map(log_probabilities, logits)],
            accepted=[True] * len(tokens),
        )

    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        self._runner = _RecordingRunner(bundle, plan, threads)
        return self._runner


class _RecordingRunner(Runner):
    skips_unread_rows = False  # the reference follows every row's routes
    encoded: list[States]
    passes: list[States]

    def run_backbone(self, segments: Sequence[Rows]) -> States:
        [segment] = segments
        states = super().run_backbone(segments)
        hidden = np.asarray(states.hidden, np.float32)
        no_routes = np.empty((1, len(hidden), 0), np.int32)
        kept = States(hidden, no_routes if states.routes is None else np.asarray(states.routes))
        (self.encoded if isinstance(segment, Chunk) else self.passes).append(kept)
        return states


def _joined(parts: Sequence[States]) -> States:
    return States(
        np.concatenate([part.hidden for part in parts]),
        np.concatenate([np.asarray(part.routes) for part in parts], axis=1),
    )
