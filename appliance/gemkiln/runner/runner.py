"""Executes segments on the bundle's graphs, and owns the cache's memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.engine import Engine
from gemkiln.backends.tensors import Tensor
from gemkiln.bundle import blocks, contract
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import BACKBONE_FILE, VISION_FILE
from gemkiln.cache.buffers import CacheBuffers
from gemkiln.media.image_grid import Picture
from gemkiln.runner.canvas_head import CanvasHead, mapped_table
from gemkiln.runner.drafters import open_drafter
from gemkiln.runner.next_token_head import NextTokenHead
from gemkiln.runner.picture_cache import PictureCache
from gemkiln.runner.rows import first_rows, pack_rows
from gemkiln.runner.segments import (
    CanvasPass,
    Chunk,
    ChunkLogits,
    Labels,
    Outcome,
    Round,
    Rows,
    Sampling,
    Segment,
    States,
    holds_only_rounds,
)
from gemkiln.runner.speculation import Speculation


class RunnerPlan(Protocol):
    """What the runner takes from the scheduler's memory plan."""

    @property
    def cache_element(self) -> contract.Element: ...

    @property
    def pages(self) -> dict[str, int]: ...

    @property
    def sampled_rows(self) -> int: ...

    def open_engine(self, threads: int) -> Engine: ...


class Runner:
    skips_unread_rows = True

    def __init__(self, bundle: Bundle, plan: RunnerPlan, threads: int) -> None:
        self._model = bundle.model
        self._engine = engine = plan.open_engine(threads)
        self._pictures = PictureCache(engine)
        try:
            self._load(bundle, plan)
        except BaseException:
            engine.close()
            raise

    def _load(self, bundle: Bundle, plan: RunnerPlan) -> None:
        engine, model, element = self._engine, bundle.model, plan.cache_element
        self._cache = CacheBuffers(model.text, plan.pages, element, engine)
        shared = {**self._cache.buffers, "table": engine.kept(mapped_table(bundle))}
        self._taps = len(bundle.blocks.taps) if bundle.blocks else 0
        as_exported = element == contract.cache_element(bundle.manifest.precision, engine.target)
        ports = contract.backbone(model.text, element, engine.target)
        self._backbone = engine.open(
            bundle.folder / bundle.manifest.graph_file(BACKBONE_FILE),
            blocks.tapped(ports, bundle.blocks, engine.target),
            shared,
            retyped=bool(self._taps) or not as_exported,
        )
        self._head = CanvasHead(bundle, engine, shared, plan.sampled_rows)
        if model.vision:
            signature = contract.vision(model.text, model.vision, engine.target)
            self._vision = engine.open(
                bundle.folder / bundle.manifest.graph_file(VISION_FILE), signature
            )
        self.next_token = NextTokenHead(bundle, engine, shared)
        drafter = open_drafter(bundle, engine, shared, element, plan.pages, self.next_token)
        self.speculation = Speculation(self.next_token, drafter)
        engine.warm_up()

    def run(self, segments: Sequence[Segment]) -> list[Outcome]:
        """Runs all segments as one batch, and returns the outcome of each."""
        batch = self.speculation.draft(segments)
        encoded = self.run_backbone(list(map(self._narrowed, segments, batch)))
        if block_drafter := self.speculation.block_drafter:
            block_drafter.encode(batch, encoded.taps)
        hidden = encoded.hidden
        firsts = first_rows(batch)
        spans = list(map(slice, firsts, [*firsts[1:], None]))
        states = [hidden[span] for span in spans]
        # A canvas's faults show in its samples.
        encodes = any(isinstance(rows, Chunk) for rows in batch)
        finite = np.split(self._engine.finite(hidden), firsts[1:]) if encodes else []
        outcomes: dict[int, Outcome] = {}
        sampled: dict[int, tuple[NDArray[Any], Sampling]] = {}
        for index, (segment, own) in enumerate(zip(segments, states, strict=True)):
            if isinstance(segment, Chunk):
                outcomes[index] = sound = bool(finite[index].all())
                if segment.wants_logits:
                    outcomes[index] = ChunkLogits(sound, self.next_token.logits(own))
            elif isinstance(segment, Round):
                continue
            elif isinstance(segment.wanted, Labels):
                outcomes[index] = self._head.label_logits(own[segment.chosen], segment.wanted)
            else:
                sampled[index] = firsts[index] + segment.chosen, segment.wanted
        for index, samples in zip(
            sampled, self._head.sample(hidden, [*sampled.values()]), strict=True
        ):
            outcomes[index] = replace(samples, logits=self.next_token.logits(states[index]))
        outcomes.update(self.speculation.check(segments, batch, states, finite))
        return [outcomes[index] for index in range(len(segments))]

    def run_backbone(self, segments: Sequence[Rows]) -> States:
        feeds = {**pack_rows(segments, self._model.text), "vectors": self._vectors(segments)}
        recurring = all(isinstance(s, CanvasPass) for s in segments) or holds_only_rounds(segments)
        outputs = self._backbone.run(feeds, recurring=recurring)
        hidden, *routes = outputs[: len(outputs) - self._taps]
        return States(hidden, routes[0] if routes else None, outputs[1 + len(routes) :])

    def run_vision(self, picture: Picture) -> Tensor:
        assert self._model.vision  # or the prompt builder would have refused the picture
        pixels, positions = picture.patches(self._model.vision)
        feeds = {"pixels": pixels, "patch_positions": positions}
        return self._vision.run(feeds, tokens=picture.grid.tokens)[0]

    def copy_page(self, kind: str, source: int, target: int) -> None:
        self._cache.copy_page(kind, source, target)
        if block_drafter := self.speculation.block_drafter:
            block_drafter.copy_page(kind, source, target)

    def interrupt(self) -> None:
        """From any thread: runs fail at their next operator, until `resume`."""
        self._engine.run_options.terminate = True

    def resume(self) -> None:
        self._engine.run_options.terminate = False

    def close(self) -> None:
        """Frees the model now, even if an error's traceback still refers to this runner."""
        self._head.close()
        self.next_token.close()
        self.speculation.close()
        self._engine.close()
        del self._pictures, self._cache

    def _narrowed(self, segment: Segment, rows: Rows) -> Rows:
        """Of a prompt's chunk, only a drafter reads a final state, and only the last."""
        skips = self.skips_unread_rows and self._engine.target == "cpu"
        if skips and isinstance(segment, Chunk) and not segment.wants_logits:
            return replace(segment, last_only=True)
        return rows

    def _vectors(self, segments: Sequence[Rows]) -> Tensor:
        shape = (sum(len(s.ids) for s in segments), self._model.text.width)
        vectors = self._engine.zeros(shape, contract.activations(self._engine.target))
        for segment, first in zip(segments, first_rows(segments), strict=True):
            own = vectors[first : first + len(segment.ids)]
            if not isinstance(segment, CanvasPass):
                for span in segment.images:
                    rows = slice(span.start - segment.start, span.end - segment.start)
                    own[rows] = self._pictures.soft_tokens(span.picture, self.run_vision)
            elif segment.soft_embedding is not None:
                own[segment.chosen] = segment.soft_embedding
        return vectors
