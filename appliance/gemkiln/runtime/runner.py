"""Executes segments on the bundle's graphs, and owns the cache's memory."""

import math
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle import contract
from gemkiln.bundle.contract import Element
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import BACKBONE_FILE, HEAD_FILE, VISION_FILE
from gemkiln.bundle.model import LayerKind
from gemkiln.errors import GemkilnError
from gemkiln.prompt.image_grid import Picture
from gemkiln.runtime.rows import first_rows, pack_rows
from gemkiln.runtime.segments import CanvasPass, Samples, Segment, States
from gemkiln.runtime.sessions import open_graph, run_options

# The probability that a quantised model's soft embedding may leave out. The reference's own
# rounding of a probability near 1 to bf16 is twice this.
DROPPED_MASS = 2.0**-10


class Runner:
    def __init__(self, bundle: Bundle, pages: Mapping[LayerKind, int], threads: int) -> None:
        self._model = model = bundle.model
        precision = bundle.manifest.precision
        self._dropped_mass = 0.0 if precision == "full" else DROPPED_MASS
        signature = contract.backbone(model.text, precision)
        self._backbone = open_graph(bundle.folder / BACKBONE_FILE, signature, threads)
        self._head = open_graph(bundle.folder / HEAD_FILE, contract.head(model.text), threads)
        self._vision = open_graph(bundle.folder / VISION_FILE, contract.vision(model), threads)
        self._binding = self._backbone.io_binding()
        self._run_options = run_options()
        self._cache = [
            self._bind_cache(port, pages[layer.kind])
            for index, layer in enumerate(model.text.layers)
            for port in contract.cache_ports(index, layer, precision)
        ]

    def run(self, segments: Sequence[Segment]) -> list[Samples]:
        """Runs all segments as one batch, and returns the samples of each canvas among them."""
        hidden = self.run_backbone(segments).hidden
        placed = zip(segments, first_rows(segments), strict=True)
        canvases = [(segment, row) for segment, row in placed if isinstance(segment, CanvasPass)]
        return self._run_head(hidden, canvases) if canvases else []

    def run_backbone(self, segments: Sequence[Segment]) -> States:
        text = self._model.text
        vectors = np.concatenate([self._vectors(segment) for segment in segments])
        feeds = {**pack_rows(segments, text), "vectors": vectors}
        for name, array in feeds.items():
            self._binding.bind_cpu_input(name, array)
        hidden = np.empty_like(vectors)
        self._binding.bind_output("hidden", *_in_place(hidden, Element.FLOAT))
        routes = np.empty((len(text.layers), len(vectors), text.experts_per_token), np.int32)
        self._binding.bind_output("routes", *_in_place(routes, Element.INT32))
        self._backbone.run_with_iobinding(self._binding, self._run_options)
        return States(hidden, routes)

    def run_vision(self, picture: Picture) -> NDArray[np.float32]:
        pixels, positions = picture.patches(self._model.vision)
        feeds = {"pixels": pixels, "patch_positions": positions}
        return np.asarray(self._vision.run(None, feeds, self._run_options)[0])

    def interrupt(self) -> None:
        """From any thread: runs fail at their next operator, until `resume`."""
        self._run_options.terminate = True

    def resume(self) -> None:
        self._run_options.terminate = False

    def close(self) -> None:
        """Frees the model now, even if an error's traceback still refers to this runner."""
        self._binding = self._backbone = self._head = self._vision = None
        self._cache.clear()

    def _vectors(self, segment: Segment) -> NDArray[np.float32]:
        vectors = np.zeros((len(segment.ids), self._model.text.width), np.float32)
        if isinstance(segment, CanvasPass):
            return vectors if segment.soft_embedding is None else segment.soft_embedding
        for span in segment.images:
            rows = slice(span.start - segment.start, span.end - segment.start)
            vectors[rows] = self.run_vision(span.picture)
        return vectors

    def _run_head(
        self, hidden: NDArray[np.float32], canvases: Sequence[tuple[CanvasPass, int]]
    ) -> list[Samples]:
        counts = [len(canvas.ids) for canvas, _ in canvases]
        settings = [canvas.sampling for canvas, _ in canvases]

        def per_row(values: list[Any], dtype: type[np.generic] = np.float32) -> NDArray[Any]:
            return np.repeat(np.array(values, dtype), counts)

        chosen = [row + np.arange(len(canvas.ids), dtype=np.int32) for canvas, row in canvases]
        dropped = [self._dropped_mass if s.wants_soft_embedding else 1.0 for s in settings]
        feeds = {
            "hidden": hidden,
            "chosen_rows": np.concatenate(chosen),
            "temperature": per_row([s.temperature for s in settings]),
            "draw_temperature": per_row([s.draw_temperature for s in settings]),
            "top_k": per_row([s.top_k for s in settings], np.int32),
            "top_p": per_row([s.top_p for s in settings]),
            "counters": np.concatenate([s.counters for s in settings]),
            "dropped_mass": per_row(dropped),
        }
        edges = np.cumsum(counts)[:-1]
        outputs = [
            np.split(whole, edges) for whole in self._head.run(None, feeds, self._run_options)
        ]
        return [Samples(*fields) for fields in zip(*outputs, strict=True)]

    def _bind_cache(self, port: contract.Port, pages: int) -> NDArray[Any]:
        """One buffer is both input and output. It takes memory only as its pages are used."""
        shape = (pages, *map(int, port.shape[1:]))
        dtype = np.dtype(np.float32 if port.element == Element.FLOAT else np.uint16)
        try:
            memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise GemkilnError(
                f"There is no memory for the cache: {error.strerror}. Choose a smaller context."
            ) from error
        buffer = np.frombuffer(memory, dtype).reshape(shape)
        self._binding.bind_input(port.name, *_in_place(buffer, port.element))
        self._binding.bind_output(contract.updated(port.name), *_in_place(buffer, port.element))
        return buffer


def _in_place(array: NDArray[Any], element: Element) -> tuple[str, int, int, tuple[int, ...], int]:
    return "cpu", 0, int(element), array.shape, array.ctypes.data
