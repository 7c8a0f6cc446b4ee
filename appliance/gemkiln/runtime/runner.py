"""Executes segments on the bundle's graphs, and owns the cache's memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle import contract
from gemkiln.bundle.contract import Element
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import BACKBONE_FILE, VISION_FILE
from gemkiln.bundle.model import LayerKind
from gemkiln.prompt.image_grid import Picture
from gemkiln.runtime.cache import Cache, in_place
from gemkiln.runtime.drafting import open_drafter
from gemkiln.runtime.drafting.speculation import Speculation
from gemkiln.runtime.head import Head
from gemkiln.runtime.memory import MemoryPlan
from gemkiln.runtime.next_token import NextTokenHead
from gemkiln.runtime.pictures import PictureCache
from gemkiln.runtime.rows import first_rows, pack_rows
from gemkiln.runtime.segments import (
    CanvasPass,
    Chunk,
    Labels,
    Outcome,
    Round,
    Rows,
    Sampling,
    Segment,
    States,
)
from gemkiln.runtime.sessions import open_graph, run_options


class Runner:
    def __init__(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> None:
        self._model = model = bundle.model
        self._run_options = run_options()
        signature = contract.backbone(model.text, plan.cache_element)
        retyped = plan.cache_element != contract.cache_element(bundle.manifest.precision)
        self._backbone = open_graph(
            bundle.folder / BACKBONE_FILE, signature, threads, retyped=retyped
        )
        self._head = Head(bundle, threads, self._run_options)
        self._vision = open_graph(bundle.folder / VISION_FILE, contract.vision(model), threads)
        self._pictures = PictureCache()
        self._binding = self._backbone.io_binding()
        self._cache = Cache(plan)
        for port in self._cache.ports:
            self._binding.bind_input(port.name, *self._cache.binding(port))
            self._binding.bind_output(contract.updated(port.name), *self._cache.binding(port))
        self.next_token = NextTokenHead(bundle, self._head.table, threads, self._run_options)
        self.speculation = Speculation(
            self.next_token, open_drafter(bundle, self._cache, threads, self._run_options)
        )

    def run(self, segments: Sequence[Segment]) -> list[Outcome]:
        """Runs all segments as one batch, and returns the outcome of each."""
        batch = self.speculation.draft(segments)
        hidden = self.run_backbone(batch).hidden
        firsts = first_rows(batch)
        states = np.split(hidden, firsts[1:])
        outcomes: dict[int, Outcome] = {}
        sampled: dict[int, tuple[NDArray[Any], Sampling]] = {}
        for index, (segment, own) in enumerate(zip(segments, states, strict=True)):
            if isinstance(segment, Chunk):
                outcomes[index] = bool(np.isfinite(own).all())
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
        outcomes.update(self.speculation.check(segments, batch, states))
        return [outcomes[index] for index in range(len(segments))]

    def run_backbone(self, segments: Sequence[Rows]) -> States:
        text = self._model.text
        vectors = self._vectors(segments)
        feeds = {**pack_rows(segments, text), "vectors": vectors}
        for name, array in feeds.items():
            self._binding.bind_cpu_input(name, array)
        hidden = np.empty_like(vectors)
        self._binding.bind_output("hidden", *in_place(hidden, Element.FLOAT))
        routes = np.empty((len(text.layers), len(vectors), text.experts_per_token), np.int32)
        self._binding.bind_output("routes", *in_place(routes, Element.INT32))
        self._backbone.run_with_iobinding(self._binding, self._run_options)
        return States(hidden, routes)

    def run_vision(self, picture: Picture) -> NDArray[np.float32]:
        pixels, positions = picture.patches(self._model.vision)
        feeds = {"pixels": pixels, "patch_positions": positions}
        # A copy, since the session's own buffer would pin the memory around it.
        return np.array(self._vision.run(None, feeds, self._run_options)[0])

    def copy_page(self, kind: LayerKind, source: int, target: int) -> None:
        self._cache.copy_page(kind, source, target)

    def interrupt(self) -> None:
        """From any thread: runs fail at their next operator, until `resume`."""
        self._run_options.terminate = True

    def resume(self) -> None:
        self._run_options.terminate = False

    def close(self) -> None:
        """Frees the model now, even if an error's traceback still refers to this runner."""
        self._head.close()
        self.next_token.close()
        self.speculation.close()
        del self._binding, self._backbone, self._vision, self._pictures, self._cache

    def _vectors(self, segments: Sequence[Rows]) -> NDArray[np.float32]:
        vectors = np.zeros((sum(len(s.ids) for s in segments), self._model.text.width), np.float32)
        for segment, first in zip(segments, first_rows(segments), strict=True):
            own = vectors[first : first + len(segment.ids)]
            if not isinstance(segment, CanvasPass):
                for span in segment.images:
                    rows = slice(span.start - segment.start, span.end - segment.start)
                    own[rows] = self._pictures.soft_tokens(span.picture, self.run_vision)
            elif segment.soft_embedding is not None:
                own[:] = segment.soft_embedding
        return vectors
