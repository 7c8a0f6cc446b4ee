"""Runs a request on the ordinary runtime, keeping what a replay through transformers needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gemkiln.appliance import Appliance
from gemkiln.bundle.folder import Bundle
from gemkiln.events import Reply, Step
from gemkiln.options import read_options
from gemkiln.prompt.messages import Messages
from gemkiln.runtime.memory import MemoryPlan
from gemkiln.runtime.runner import Runner
from gemkiln.runtime.segments import Chunk, Segment, States


@dataclass(frozen=True)
class Recording:
    """`encoded_routes` is [layer, position, choice]; `passes` has one entry for each step."""

    images: Sequence[Image.Image]
    image_tokens: int
    prompt_ids: Sequence[int]
    encoded_routes: NDArray[np.int32]
    steps: Sequence[Step]
    passes: Sequence[States]


class Recorder(Appliance):
    """Records one request, which must be its first: a cached prefix would have no routes."""

    def record(
        self, prompt: Messages, images: Sequence[Image.Image] = (), **options: Any
    ) -> Recording:
        self._runner.encoded, self._runner.passes = [], []
        *events, reply = self.stream(prompt, images, **options)
        assert isinstance(reply, Reply)
        assert not reply.stats.cached_tokens
        steps = [event for event in events if isinstance(event, Step)]
        # What came before a retry left nothing behind.
        first = next((index for index, step in enumerate(steps) if step.retry), 0)
        return Recording(
            images=images,
            image_tokens=read_options(options).image_tokens,
            prompt_ids=reply.prompt_ids,
            encoded_routes=np.concatenate(self._runner.encoded, axis=1),
            steps=steps[first:],
            passes=self._runner.passes[first:],
        )

    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        self._runner = _RecordingRunner(bundle, plan, threads)
        return self._runner


class _RecordingRunner(Runner):
    encoded: list[NDArray[np.int32]]
    passes: list[States]

    def run_backbone(self, segments: Sequence[Segment]) -> States:
        [segment] = segments
        states = super().run_backbone(segments)
        if isinstance(segment, Chunk):
            self.encoded.append(states.routes)
        else:
            self.passes.append(states)
        return states
