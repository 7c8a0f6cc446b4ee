"""Projects a model's speed on this CPU from a few timed products, without its weights."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemkiln.api.waiting import ASSUMED_STEPS
from gemkiln.backends.cpu.engine import CpuEngine
from gemkiln.backends.runtime_graphs import small_graph
from gemkiln.bundle.contract import DOMAIN, Element, Port, Signature
from gemkiln.bundle.manifest import Precision
from gemkiln.bundle.model import Model, TextModel
from gemkiln.decoding.canvas import FIRST_AUTO_LENGTH

# The prompt before a reply, and the reply whose wait is compared.
PROMPT_TOKENS, ANSWER_TOKENS = 512, 50
# A measurement grows until it lasts this long, or its weights are too large for any cache.
ENOUGH_SECONDS, MOST_BYTES = 0.05, 768 << 20
WIDTH, BATCH_ROWS = 2816, 128
# Packed weights come in squares of this side, and with their scales each weight takes these bytes.
SIDE = 32
INT4, INT8, BF16, FLOAT = 18 / 32, 34 / 32, 2.0, 4.0
# The bytes of an expert's weight and of a dense one.
WEIGHT_BYTES: dict[Precision, tuple[float, float]] = {"q4": (INT4, INT8), "q4-small": (INT4, INT4)}
# What norms, rotations and sampling add to the products, from docs/performance.md's profile.
OVERHEAD = 1.15


@dataclass(frozen=True)
class Rates:
    """Each second: multiply-adds in int8 and in fp32, and bytes of weights read."""

    int8: float
    fp32: float
    memory: float


def measure_rates(threads: int, available_memory: int) -> Rates:
    # Bytes of 0x3C are an ordinary number in every type of weight and scale.
    content = np.full(max(min(MOST_BYTES, available_memory // 4), 8 << 20), 0x3C, np.uint8)

    def rate(rows: int, weight_bytes: float) -> float:
        """Weights a second."""
        panel = int(SIDE * WIDTH * weight_bytes)
        panels, most = 2 * threads, len(content) // panel
        while True:
            panels = min(panels, most)
            packed = content[: panels * panel].reshape(panels, WIDTH // SIDE, -1)
            packed = packed.view(np.float32) if weight_bytes == FLOAT else packed
            seconds = _time_product(rows, packed, threads)
            if seconds >= ENOUGH_SECONDS or panels == most:
                return panels * SIDE * WIDTH / seconds
            panels *= 4

    int8, fp32 = (BATCH_ROWS * rate(BATCH_ROWS, size) for size in (INT8, FLOAT))
    return Rates(int8, fp32, memory=INT8 * rate(1, INT8))


def project(model: Model, rates: Rates) -> dict[str, Any]:
    """Each setting's tokens per second, and its wait for a short answer after the prefill."""
    assert model.denoising
    q4, small = (_Costs(model.text, rates, *WEIGHT_BYTES[name]) for name in WEIGHT_BYTES)
    length, prefill = model.denoising.canvas_length, q4.layers(256, PROMPT_TOKENS // 2) / 256
    per_token = ASSUMED_STEPS * q4.step(length) / length + prefill
    settings = {
        "--mode diffusion": (per_token, ASSUMED_STEPS * q4.step(length)),
        "--canvas-length auto": (per_token, ASSUMED_STEPS * q4.step(FIRST_AUTO_LENGTH)),
        "--mode autoregressive": (q4.token(), ANSWER_TOKENS * q4.token()),
        "--mode autoregressive, at q4-small": (small.token(), ANSWER_TOKENS * small.token()),
    }
    return {
        "prefill_tokens_per_second": round(1 / prefill, 1),
        "step_seconds": round(q4.step(length), 2),
        "assumed_steps_per_canvas": ASSUMED_STEPS,
        "answer_tokens": ANSWER_TOKENS,
        "settings": {
            name: {"tokens_per_second": round(1 / token, 1), "answer_seconds": round(answer, 1)}
            for name, (token, answer) in settings.items()
        },
        # The last setting needs another export.
        "soonest": min([*settings][:-1], key=lambda name: settings[name][1]),
    }


@dataclass(frozen=True)
class _Costs:
    """In seconds."""

    text: TextModel
    rates: Rates
    expert_bytes: float
    dense_bytes: float

    def token(self) -> float:
        table = self.text.vocabulary * self.text.width
        return self.layers(1, PROMPT_TOKENS) + OVERHEAD * self._product(table, table * INT4)

    def step(self, rows: int) -> float:
        """Rescoring and the soft embedding each read the table once."""
        table = self.text.vocabulary * self.text.width
        head = self._product(rows * table, table * INT4) + 2 * table * BF16 / self.rates.memory
        return self.layers(rows, PROMPT_TOKENS + rows) + OVERHEAD * head

    def layers(self, rows: int, keys: int) -> float:
        text, seconds = self.text, 0.0
        expert = 3 * text.width * text.expert_width
        reached = text.experts * (1 - (1 - text.experts_per_token / text.experts) ** rows)
        for layer in text.layers:
            heads = 2 * layer.heads + (1 + layer.has_values) * layer.kv_heads
            dense = text.width * (heads * layer.head_size + 3 * text.mlp_width)
            seconds += self._product(rows * dense, dense * self.dense_bytes)
            seconds += self._product(
                rows * text.experts_per_token * expert, reached * expert * self.expert_bytes
            )
            seconds += 2 * rows * keys * layer.heads * layer.head_size / self.rates.fp32
        return OVERHEAD * seconds

    def _product(self, multiplies: float, size: float) -> float:
        """Reading and multiplying overlap, but not wholly where they take equally long."""
        return math.hypot(multiplies / self.rates.int8, size / self.rates.memory)


def _time_product(rows: int, packed: Any, threads: int) -> float:
    from onnx.helper import make_node  # slow

    columns = len(packed) * SIDE
    element = Element.FLOAT if packed.dtype == np.float32 else Element.UINT8
    signature = Signature(
        (Port("x", Element.FLOAT, (rows, WIDTH)), Port("weights", element, packed.shape)),
        (Port("y", Element.FLOAT, (rows, columns)),),
    )
    node = make_node("Linear", ["x", "weights"], ["y"], domain=DOMAIN, columns=columns)
    engine, times = CpuEngine(threads), []
    graph = engine.open(small_graph([node], signature), signature, {"weights": packed})
    for _ in range(3):
        started = time.perf_counter()
        graph.run({"x": np.ones((rows, WIDTH), np.float32)})
        times.append(time.perf_counter() - started)
    engine.close()
    return min(times)
