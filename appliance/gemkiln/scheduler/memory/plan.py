"""What a model will take at its fullest, worked out before anything is allocated."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rich.filesize import decimal

from gemkiln.backends.cpu.engine import CpuEngine
from gemkiln.backends.engine import Engine
from gemkiln.bundle import contract
from gemkiln.bundle.contract import Element
from gemkiln.bundle.model import LayerKind, Model
from gemkiln.cache.pages import pages_needed
from gemkiln.errors import GemkilnError
from gemkiln.options import IMAGE_BUDGETS, MOST_DRAFTS
from gemkiln.runner.picture_cache import REMEMBERED_IMAGE_TOKENS

DEFAULT_CHUNK_TOKENS = 512
MOST_SLOTS = 4
# Slots are given up to keep this much context, and context below it.
USUAL_CONTEXT, LEAST_CONTEXT = 32_768, 2048
# Unless told otherwise, the cache leaves the rest of the spare memory to other programs.
CACHE_SHARE = 0.6
FLOAT_BYTES = 4
# The sampler's own limits, in ops/cpu/sample.cc and soft_embedding.cc.
SAMPLED_ROWS, SOFT_EMBEDDING_SEGMENTS = 256, 16
# Measured: ONNX Runtime's sessions, and the tokenizer for each of its tokens.
SESSION_BYTES, TOKEN_BYTES = 30_000_000, 1050


@dataclass(frozen=True)
class MemoryPlan:
    """`slots` requests run at once, each with up to `context` tokens."""

    model: Model
    weights: int
    cache_element: Element
    chunk_tokens: int = DEFAULT_CHUNK_TOKENS
    context: int = LEAST_CONTEXT
    slots: int = 1
    # What it is held against, as an error names it.
    pool: str = "memory"

    def open_engine(self, threads: int) -> Engine:
        return CpuEngine(threads)

    @property
    def pages(self) -> dict[LayerKind, int]:
        longest_chunk = max(self.chunk_tokens, self.picture_rows)
        return pages_needed(self.model.text, self.context, longest_chunk, self.slots)

    @property
    def picture_rows(self) -> int:
        return max(IMAGE_BUDGETS) if self.model.vision else 0

    @property
    def patches(self) -> int:
        """Of the largest picture."""
        return self.picture_rows * self.model.vision.pool_size**2 if self.model.vision else 0

    @property
    def canvas_rows(self) -> int:
        return self.slots * self.model.denoising.canvas_length if self.model.denoising else 0

    @property
    def round_rows(self) -> int:
        return self.slots * (MOST_DRAFTS + 1)

    @property
    def batch_rows(self) -> int:
        return max(self.canvas_rows, self.round_rows) + self.chunk_tokens + self.picture_rows

    @property
    def sampled_rows(self) -> int:
        """The most that one run of the head takes. The CPU's sampler bounds its own memory."""
        return sys.maxsize

    @property
    def cache(self) -> int:
        pages = self.pages
        return sum(
            pages[layer.kind] * contract.page_bytes(layer, self.cache_element)
            for layer in self.model.text.layers
        )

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
        per_sampled_row = text.vocabulary + SOFT_EMBEDDING_SEGMENTS * text.width
        head = min(canvases, SAMPLED_ROWS) * per_sampled_row + 3 * canvases * text.width
        head += rounds * text.vocabulary
        tower = 0
        if vision:
            per_patch = 9 * vision.patch_size**2 + 8 * vision.width + vision.mlp_width // 2
            tower = self.patches * per_patch + REMEMBERED_IMAGE_TOKENS * text.width
        return (
            FLOAT_BYTES * (backbone + head + tower) + SESSION_BYTES + TOKEN_BYTES * text.vocabulary
        )

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.workspace

    def describe(self) -> str:
        return (
            f"{decimal(self.total)} for {self.describe_shape()}: {decimal(self.weights)} of "
            f"weights, {decimal(self.cache)} of cache and {decimal(self.workspace)} of workspace"
        )

    def describe_shape(self) -> str:
        return f"a context of {self.context:,} in {self.slots} slot{'s' * (self.slots != 1)}"

    def within(
        self, available: int, context: int | None = None, slots: int | None = None
    ) -> "MemoryPlan | None":
        """The most generous plan that fits, choosing whatever is not given."""
        *roomy, least = self._choices(context, slots)
        for plan in roomy:
            if plan.cache <= CACHE_SHARE * (available - plan.weights - plan.workspace):
                return plan
        return least if least.total <= available else None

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
            f"This model needs {least.describe()}, and {decimal(available)} of {self.pool} is "
            f"available. {remedy}"
        )

    def _choices(self, context: int | None, slots: int | None) -> Iterator["MemoryPlan"]:
        """From the most generous to the least."""
        plan = replace(
            self, context=context or self.model.text.max_context, slots=slots or MOST_SLOTS
        )
        while True:
            yield plan
            may_shorten = not context and plan.context > LEAST_CONTEXT
            if not slots and plan.slots > 1 and not (may_shorten and plan.context > USUAL_CONTEXT):
                plan = replace(plan, slots=plan.slots // 2)
            elif may_shorten:
                plan = replace(plan, context=max(LEAST_CONTEXT, plan.context // 2))
            else:
                return
