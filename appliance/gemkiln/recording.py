"""Runs a request on the ordinary runtime, keeping what a replay through transformers needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gemkiln.appliance import Appliance
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.model import LayerKind
from gemkiln.events import Reply, Step
from gemkiln.options import read_options
from gemkiln.prompt.messages import Messages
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
    """Records one request at a time."""

    def record(
        self, prompt: Messages, images: Sequence[Image.Image] = (), **options: Any
    ) -> Recording:
        self._runner.encoded, self._runner.passes = [], []
        *events, reply = self.stream(prompt, images, **options)
        assert isinstance(reply, Reply)
        return Recording(
            images=images,
            image_tokens=read_options(options).image_tokens,
            prompt_ids=reply.prompt_ids,
            encoded_routes=np.concatenate(self._runner.encoded, axis=1),
            steps=[event for event in events if isinstance(event, Step)],
            passes=self._runner.passes,
        )

    def _open_runner(self, bundle: Bundle, pages: Mapping[LayerKind, int], threads: int) -> Runner:
        self._runner = _RecordingRunner(bundle, pages, threads)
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
