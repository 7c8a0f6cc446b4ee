"""What a model will take of a GPU's memory. All of it is allocated at the start."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from gemkiln.backends.cuda.engine import CudaEngine, WarmUps
from gemkiln.backends.cuda.kernel_choice import ATTENTION, OPERATORS
from gemkiln.backends.cuda.replay import MOST_CAPTURES, MOST_REPLAYED_ROWS
from gemkiln.backends.cuda.selftest import DELTA_NET
from gemkiln.backends.cuda.switches import tunes_experts
from gemkiln.backends.engine import Engine
from gemkiln.bundle import manifest as files
from gemkiln.bundle.contract import EXPERT_BITS, PAGE_TOKENS
from gemkiln.errors import GemkilnError
from gemkiln.runner.next_token_head import ROWS_AT_ONCE
from gemkiln.runner.picture_cache import REMEMBERED_IMAGE_TOKENS
from gemkiln.scheduler.memory.plan import FLOAT_BYTES, SESSION_BYTES, TOKEN_BYTES, MemoryPlan

# Allowances, which no dry run can measure: for CUDA's context, code and cuBLAS on the device, and
# for the same libraries on the host.
DEVICE_ALLOWANCE, HOST_ALLOWANCE = 1_500_000_000, 1_500_000_000
# Of the spare memory of a GPU that has its own, which other programs seldom need.
OWN_MEMORY_SHARE = 0.85
# Sample's body holds several copies of the logits, so it takes few rows at a time.
SAMPLED_ROWS, BODY_SAMPLED_ROWS = 1024, 32
# The most that our attention kernel takes from a graph's arena.
ATTENTION_SCRATCH = 40_000_000
BF16_BYTES = 2
# Stock kernels count a tensor's elements in 32 bits.
MOST_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class CudaPlan(MemoryPlan):
    """Operators that are not among `kernels` run as their bodies. A `unified` GPU shares the
    system's memory, so that the host's part counts too.
    """

    # A GPU reads the weights once for a whole batch, so rows are cheap up to about a thousand.
    most_slots: ClassVar[int] = 64
    most_canvas_rows: ClassVar[int] = SAMPLED_ROWS
    most_round_rows: ClassVar[int] = 256

    held_against: str = "GPU memory"
    precision: files.Precision = "q4"
    kernels: tuple[str, ...] = OPERATORS
    unified: bool = False
    cuda_graphs: bool = True
    fused_products: bool = True

    def open_engine(self, threads: int) -> Engine:
        kernels = [*self.kernels, *([DELTA_NET] if self.model.text.delta_net else [])]
        return CudaEngine(kernels, self.replayed, self.warm_ups, fused_products=self.fused_products)

    @property
    def cache_share(self) -> float:
        return super().cache_share if self.unified else OWN_MEMORY_SHARE

    @property
    def replayed(self) -> tuple[str, ...]:
        """The graphs with many small kernels."""
        graphs = files.BACKBONE_FILE, files.DRAFTER_GRAPH_FILE, files.BLOCK_GRAPH_FILE
        return graphs if self.cuda_graphs else ()

    @property
    def sampled_rows(self) -> int:
        most = SAMPLED_ROWS if "Sample" in self.kernels else BODY_SAMPLED_ROWS
        return min(max(1, self.canvas_rows), most)

    @property
    def warm_ups(self) -> WarmUps:
        """The largest run comes first, so that the others fit in its workspace. Quantised products
        choose their tactics for each power of two of rows.
        """
        picture, slots = self.picture_rows, -(-self.context // PAGE_TOKENS)
        rows, drawn, drafted = map(_halvings, (self.batch_rows, self._drawn_rows, self.slots))
        return {
            files.BACKBONE_FILE: [{"rows": n, "tables": self.slots, "slots": slots} for n in rows],
            files.HEAD_FILE: [{"rows": self.batch_rows, "chosen": self.sampled_rows}],
            files.NEXT_TOKEN_FILE: [{"rows": n, "masks": n} for n in drawn],
            files.VISION_FILE: [{"patches": self.patches, "tokens": picture}],
            files.DRAFTER_GRAPH_FILE: [{"rows": n, "slots": slots, "masks": 0} for n in drafted],
            **self._block_warm_ups({"tables": self.slots, "slots": slots}),
        }

    def _block_warm_ups(self, tables: dict[str, int]) -> WarmUps:
        if not (own := self.blocks):
            return {}
        drafts = self.block_drafts
        rows = _halvings(self.slots * own.block_size)
        drawn = _halvings(self.slots if own.markov else drafts)
        return {
            files.BLOCK_CONTEXT_FILE: [{"rows": n, **tables} for n in _halvings(self.batch_rows)],
            files.BLOCK_GRAPH_FILE: [{"rows": n, "chosen": min(n, drafts), **tables} for n in rows],
            files.BLOCK_HEAD_FILE: [{"rows": n, "masks": 0} for n in drawn],
        }

    @property
    def host(self) -> int:
        return self._host_workspace + self.preparation

    @property
    def workspace(self) -> int:
        return self.buffers + DEVICE_ALLOWANCE + self.unified * self._host_workspace

    @property
    def buffers(self) -> int:
        """Each graph's arena, and the arrays between graphs.

        The factors are fitted to a dry run's allocations; benchmarks/cuda_memory.py checks them.
        """
        graphs = self._backbone + self._heads + self._tower + self._block_drafter
        # Tactics are timed only at the start, and runs are captured only after it.
        in_turn = max(self._timing_stand_in, self._captured_buffers)
        return graphs + self._between + self._attention_bodies + in_turn

    @property
    def _host_workspace(self) -> int:
        return HOST_ALLOWANCE + SESSION_BYTES + TOKEN_BYTES * self.model.text.vocabulary

    @property
    def _counted_preparation(self) -> int:
        return self.unified * self.preparation

    @property
    def _drawn_rows(self) -> int:
        return max(self.round_rows, ROWS_AT_ONCE)

    @property
    def _widest_keys(self) -> int:
        layers = (*self.model.text.layers, *(self.blocks.layers if self.blocks else ()))
        return max(layer.kv_heads * layer.head_size for layer in layers)

    @property
    def _listed_keys(self) -> int:
        return self.slots * (self.context + PAGE_TOKENS)

    @property
    def _backbone(self) -> int:
        """Tuned experts try their tactics on stand-ins for two gate-and-up stacks."""
        text = self.model.text
        stack = 2 * text.experts * text.expert_width * text.width * EXPERT_BITS[self.precision] // 8
        experts = text.experts_per_token * (5 * text.width + 8 * text.expert_width)
        dense = 0 if text.experts else 6 * text.mlp_width  # its gate passes through fp32
        heads = max((layer.heads + 2 * layer.kv_heads) * layer.head_size for layer in text.layers)
        return (
            2 * stack * tunes_experts()
            + BF16_BYTES * self.batch_rows * (experts + dense + 4 * heads)
            + FLOAT_BYTES * self.delta_net_elements
            + ATTENTION_SCRATCH
        )

    @property
    def _heads(self) -> int:
        """In bytes for each logit."""
        sampled = self.sampled_rows * (4 if "Sample" in self.kernels else 38)
        drawn = (self._drawn_rows + self.slots) * (10 if "Draw" in self.kernels else 27)
        # The plain product widens the head's whole weight, and the drafter's, at each run.
        widened = 0 if self.fused_products else 2 * BF16_BYTES * self._quantised_head_elements
        return (sampled + drawn) * self.model.text.vocabulary + widened

    @property
    def _timing_stand_in(self) -> int:
        """At a first start, the fused product times its tactics on a copy of the 8-bit head."""
        return self.fused_products * self._quantised_head_elements

    @property
    def _quantised_head_elements(self) -> int:
        return (self.precision != "full") * self.model.text.width * self.model.text.vocabulary

    @property
    def _block_drafter(self) -> int:
        """`_heads` counts a draw for each slot, which is all that a Markov head makes at once."""
        if not (own := self.blocks):
            return 0
        drawn = own.vocabulary * (own.has_head_graph and not own.markov)
        logits = self.block_drafts * (6 * (own.head_tokens or 0) + 10 * drawn)
        return BF16_BYTES * self.block_elements + logits + 2 * ATTENTION_SCRATCH

    @property
    def _tower(self) -> int:
        if not (vision := self.model.vision):
            return 0
        per_patch = 4 * BF16_BYTES * (vision.mlp_width + vision.width)
        per_patch += 2 * FLOAT_BYTES * vision.mlp_width  # the gate, before and after GELU
        return self.patches * per_patch + ATTENTION_SCRATCH

    @property
    def _between(self) -> int:
        """An array takes up to twice its size, and the smaller ones before it as much again."""
        text, vision = self.model.text, self.model.vision
        pixels = self.patches * 3 * vision.patch_size**2 if vision else 0
        logits = self._drawn_rows * text.vocabulary
        rows = 3 * self.batch_rows + REMEMBERED_IMAGE_TOKENS // 2
        length = self.model.denoising.canvas_length if self.model.denoising else 1
        # A canvas that waits for its turn keeps its soft embedding, in an array of a full batch.
        rows += max(0, self.slots * length - self.canvas_rows) // 2
        arrays = FLOAT_BYTES * (pixels + logits) + BF16_BYTES * rows * text.width
        return 4 * arrays

    @property
    def _captured_buffers(self) -> int:
        """An input, an output and a block drafter's taps, for each captured number of rows."""
        most = min(MOST_REPLAYED_ROWS, max(self.canvas_rows, self.round_rows))
        rows = sum(range(most + 1)[-MOST_CAPTURES:]) if self.cuda_graphs else 0
        arrays = 2 + (len(self.blocks.taps) if self.blocks else 0)
        return arrays * BF16_BYTES * rows * self.model.text.width

    @property
    def _attention_bodies(self) -> int:
        """Copies of the listed pages, and six of one head's scores: about half are in use at once,
        and the arena can strand the room of the others.
        """
        copies, size = 4 * BF16_BYTES * self._widest_keys, 0
        if "MaskedAttention" not in self.kernels:
            graphs = 3 if self.blocks else 1
            size += graphs * (self._listed_keys + self.batch_rows) * (copies + 24 * self.batch_rows)
            size += 13 * self.patches**2
        if "SharedAttention" not in self.kernels:
            size += self._listed_keys * copies
        return size

    def _choices(self, context: int | None, slots: int | None) -> Iterator[MemoryPlan]:
        plans = [plan for plan in super()._choices(context, slots) if isinstance(plan, CudaPlan)]
        if not (possible := [plan for plan in plans if plan._bodies_can_index]):
            raise GemkilnError(
                f"Attention runs without its kernel here, and cannot then hold "
                f"{plans[-1].describe_shape()}. Choose a smaller context, or fewer slots."
            )
        return iter(possible)

    @property
    def _bodies_can_index(self) -> bool:
        if {*ATTENTION} <= {*self.kernels}:
            return True
        per_key = max(self.batch_rows, self._widest_keys)
        return (self._listed_keys + self.batch_rows) * per_key <= MOST_ELEMENTS


def _halvings(rows: int) -> list[int]:
    return [rows, *(1 << power for power in reversed(range(rows.bit_length())))]
