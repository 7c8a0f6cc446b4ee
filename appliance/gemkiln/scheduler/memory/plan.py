"""What a model will take at its fullest, worked out before anything is allocated."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from rich.filesize import decimal

from gemkiln.backends.cpu.engine import CpuEngine
from gemkiln.backends.engine import Engine
from gemkiln.bundle import contract
from gemkiln.bundle.blocks import BlockModel
from gemkiln.bundle.contract import Element
from gemkiln.bundle.model import Model
from gemkiln.cache.paged_keys import Windows, windows_of
from gemkiln.errors import GemkilnError
from gemkiln.options import IMAGE_BUDGETS, LONGEST_CANVAS, MOST_DRAFTS
from gemkiln.runner.picture_cache import REMEMBERED_IMAGE_TOKENS
from gemkiln.scheduler.memory.pool_sizes import PoolSizes

DEFAULT_CHUNK_TOKENS = 512
SLOT_COUNTS = (1, 2, 4, 6, 8, 10, 16, 24, 32, 48, 64)
# Memory buys the usual context, then the usual slots, then the whole context, then more slots.
USUAL_CONTEXT, USUAL_SLOTS, LEAST_CONTEXT = 32_768, 4, 2048
# Of the memory that weights and workspace leave. The rest stays free for other programs.
CACHE_SHARE = 0.6
LEAST_PREFIXES, PREFIXES_PER_SLOT = 128, 6
FLOAT_BYTES = 4
# The sampler's own limits, in ops/cpu/sample.cc and soft_embedding.cc.
SAMPLED_ROWS, SOFT_EMBEDDING_SEGMENTS = 256, 16
# Measured: ONNX Runtime's sessions, and the tokenizer for each of its tokens.
SESSION_BYTES, TOKEN_BYTES = 30_000_000, 1050


@dataclass(frozen=True)
class MemoryPlan:
    """Up to `slots` requests run at once, each with up to `context` tokens, from one pool."""

    # On a CPU a batch takes time in proportion to its rows, so a larger one would gain nothing,
    # and make every reply in it wait longer.
    most_slots: ClassVar[int] = 4
    most_canvas_rows: ClassVar[int] = 512
    most_round_rows: ClassVar[int] = 128

    model: Model
    weights: int
    cache_element: Element
    chunk_tokens: int = DEFAULT_CHUNK_TOKENS
    context: int = LEAST_CONTEXT
    slots: int = 1
    # Bytes that the pool may take. It holds one whole context, even if that is more.
    cache_room: int = 0
    # Bytes of the host's memory, for requests that are being prepared or wait in the queue.
    preparation: int = 0
    has_adapter: bool = False
    blocks: BlockModel | None = None
    # What it is held against, as an error names it.
    held_against: str = "memory"

    def open_engine(self, threads: int) -> Engine:
        return CpuEngine(threads)

    @property
    def windows(self) -> Windows:
        return {**windows_of(self.model.text), **(self.blocks.windows if self.blocks else {})}

    @property
    def pages(self) -> dict[str, int]:
        return self._pool.within(self.cache_room)

    @property
    def cache_share(self) -> float:
        return CACHE_SHARE

    @property
    def most_prefixes(self) -> int:
        return max(LEAST_PREFIXES, PREFIXES_PER_SLOT * self.slots)

    @property
    def picture_rows(self) -> int:
        return max(IMAGE_BUDGETS) if self.model.vision else 0

    @property
    def patches(self) -> int:
        """Of the largest picture."""
        return self.picture_rows * self.model.vision.pool_size**2 if self.model.vision else 0

    @property
    def canvas_rows(self) -> int:
        """Of a batch, with canvases of the model's own length."""
        length = self.model.denoising.canvas_length if self.model.denoising else 0
        return min(self.slots * length, self.most_canvas_rows)

    @property
    def canvas_room(self) -> int:
        """The rows that a batch's canvases share, whatever their lengths."""
        return min(max(self.canvas_rows, LONGEST_CANVAS), self.most_canvas_rows)

    @property
    def round_rows(self) -> int:
        return min(self.slots * (MOST_DRAFTS + 1), self.most_round_rows)

    @property
    def batch_rows(self) -> int:
        """A request has one kind of row in a batch, so a few slots cannot bring every kind."""
        canvases = max(self.canvas_rows, LONGEST_CANVAS) if self.model.denoising else 0
        kinds = sorted([canvases, self.round_rows, self.chunk_tokens, self.picture_rows])
        return sum(kinds[-self.slots :])

    @property
    def sampled_rows(self) -> int:
        """The most that one run of the head takes. The CPU's sampler bounds its own memory."""
        return sys.maxsize

    @property
    def cache(self) -> int:
        return self._pool.bytes_of(self.pages)

    @property
    def workspace(self) -> int:
        """Each graph keeps the most that it has needed, which its widest operator decides.

        The factors are fitted to measurements; benchmarks/long_context.py checks them.
        """
        text, vision = self.model.text, self.model.vision
        canvases, rounds = self.canvas_rows, self.round_rows
        heads = max((layer.heads + 2 * layer.kv_heads) * layer.head_size for layer in text.layers)
        inner = text.mlp_width + text.experts_per_token * text.expert_width
        backbone = self.batch_rows * (4 * text.width + 2 * heads + inner)
        backbone += self.delta_net_elements
        # An update stands beside its product until they are added, and reads unrounded inputs.
        backbone += self.has_adapter * self.batch_rows * (2 * heads + inner)
        per_sampled_row = text.vocabulary + SOFT_EMBEDDING_SEGMENTS * text.width
        head = min(canvases, SAMPLED_ROWS) * per_sampled_row + 3 * canvases * text.width
        head += rounds * text.vocabulary
        head += self.block_elements
        if self.blocks and self.blocks.has_head_graph:
            head += 4 * self.block_drafts * text.vocabulary
        tower = 0
        if vision:
            per_patch = 9 * vision.patch_size**2 + 8 * vision.width + vision.mlp_width // 2
            tower = self.patches * per_patch + REMEMBERED_IMAGE_TOKENS * text.width
        return (
            FLOAT_BYTES * (backbone + head + tower) + SESSION_BYTES + TOKEN_BYTES * text.vocabulary
        )

    @property
    def block_elements(self) -> int:
        """A block drafter's activations: three copies of the taps, and its widest operators."""
        if not (own := self.blocks):
            return 0
        heads = max((layer.heads + 2 * layer.kv_heads) * layer.head_size for layer in own.layers)
        context = self.batch_rows * (3 * len(own.taps) * own.width + 2 * own.width + heads)
        block = self.slots * own.block_size * (4 * own.width + 2 * heads + 4 * own.mlp_width)
        return context + block

    @property
    def block_drafts(self) -> int:
        """The most in a batch."""
        return min(self.round_rows, self.slots * self.blocks.most_drafts) if self.blocks else 0

    @property
    def model_total(self) -> int:
        return self.weights + self.cache + self.workspace

    @property
    def delta_net_elements(self) -> int:
        """A DeltaNet layer's projections, their convolution, and its gates and output."""
        net = self.model.text.delta_net
        return 4 * net.channels * (self.batch_rows + contract.LOGGED_ROWS) if net else 0

    @property
    def total(self) -> int:
        return self.model_total + self._counted_preparation

    def describe(self) -> str:
        parts = {
            "of weights": self.weights,
            "of cache": self.cache,
            "of workspace": self.workspace,
            "for preparing requests": self._counted_preparation,
        }
        *some, last = (f"{decimal(size)} {name}" for name, size in parts.items() if size)
        return f"{decimal(self.total)} for {self.describe_shape()}: {', '.join(some)} and {last}"

    def describe_shape(self) -> str:
        return f"a context of {self.context:,} in {self.slots} slot{'s' * (self.slots != 1)}"

    def within(
        self, available: int, context: int | None = None, slots: int | None = None
    ) -> "MemoryPlan | None":
        """The most generous plan that fits, choosing whatever is not given."""
        for plan in self._choices(context, slots):
            room = int(self.cache_share * (available - plan.total + plan.cache))
            if plan._pool.usual_bytes <= room:
                break
        plan = replace(plan, cache_room=room)
        return plan if plan.total <= available else None

    def largest(self, available: int) -> "MemoryPlan | None":
        return next((plan for plan in self._choices(None, 1) if plan.total <= available), None)

    def fitted(self, available: int, context: int | None, slots: int | None) -> "MemoryPlan":
        if plan := self.within(available, context, slots):
            return plan
        *_, least = self._choices(context, slots)
        largest = self.largest(available)
        remedy = (
            f"What fits is {largest.describe_shape()}."
            if largest
            else "No context fits: close other programs, or use a bundle of lower precision."
        )
        raise GemkilnError(
            f"This model needs {least.describe()}, and {decimal(available)} of "
            f"{self.held_against} is available. {remedy}"
        )

    def _choices(self, context: int | None, slots: int | None) -> Iterator["MemoryPlan"]:
        """From the most generous to the least, each with its smallest pool."""
        context_now = context or self.model.text.max_context
        counts = [slots] if slots else [n for n in SLOT_COUNTS if n <= self.most_slots]
        while True:
            yield replace(self, context=context_now, slots=counts[-1], cache_room=0)
            may_shorten = not context and context_now > LEAST_CONTEXT
            shortens_first = may_shorten and context_now > USUAL_CONTEXT
            if len(counts) > 1 and (counts[-1] > USUAL_SLOTS or not shortens_first):
                counts.pop()
            elif may_shorten:
                context_now = max(LEAST_CONTEXT, context_now // 2)
            else:
                return

    @property
    def _counted_preparation(self) -> int:
        return self.preparation

    @property
    def _pool(self) -> PoolSizes:
        page_bytes = dict.fromkeys(self.windows, 0)
        for layer in self.model.text.layers:
            page_bytes[layer.kind] += contract.page_bytes(layer, self.cache_element)
        page_bytes |= self.blocks.page_bytes(self.cache_element) if self.blocks else {}
        if net := self.model.text.delta_net:
            page_bytes[contract.RECURRENT] = contract.recurrent_page_bytes(net)
        step = max(self.chunk_tokens, self.picture_rows, MOST_DRAFTS + 1)
        return PoolSizes(self.windows, page_bytes, self.context, self.slots, step)
