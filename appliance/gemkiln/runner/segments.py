"""Work for the runner: consecutive rows of one sequence."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.tensors import Tensor
from gemkiln.cache.sequence import SequenceState
from gemkiln.media.image_grid import ImageSpan
from gemkiln.options import MOST_DRAFTS


@dataclass(frozen=True)
class Chunk:
    """Tokens that are encoded into the cache: part of a prompt, a finished canvas, or a round."""

    sequence: SequenceState
    start: int
    ids: NDArray[np.int32]
    images: tuple[ImageSpan, ...] = ()
    wants_logits: bool = False
    # Only the last row's final state is read, so the last layer may skip the others.
    last_only: bool = False
    # Its rows are a round's token and drafts.
    is_round: bool = False

    @property
    def written_end(self) -> int:
        return self.start + len(self.ids)


@dataclass(frozen=True)
class Sampling:
    temperature: float
    draw_temperature: float
    top_k: int
    top_p: float
    counters: NDArray[np.uint64]
    wants_soft_embedding: bool


@dataclass(frozen=True)
class Labels:
    """Asks for these tokens' logits, and nothing else of the head."""

    ids: list[int]


@dataclass(frozen=True)
class CanvasPass:
    """One denoising pass, which reads the cache and writes nothing.

    The head runs on the `chosen` rows, and the soft embedding is theirs.
    """

    sequence: SequenceState
    start: int
    ids: NDArray[np.int32]
    soft_embedding: Tensor | None
    chosen: NDArray[np.intp]
    wanted: Sampling | Labels

    @property
    def written_end(self) -> int:
        return self.start


@dataclass(frozen=True)
class DrawSettings:
    """How a left-to-right reply draws its tokens. The noise depends on seed and position alone."""

    seed: int
    temperature: float
    top_k: int
    top_p: float


# Given a round's drafts, its rows of logits and any masks, the tokens that the round yields.
Redraw = Callable[
    [Sequence[int], Iterable[NDArray[np.float32]], NDArray[np.int32] | None], list[int]
]


@dataclass(frozen=True, eq=False)
class Round:
    """Encodes the newest token at `start` with drafts after it, and draws what follows each.

    An `adaptive` round has as many drafts as pay, up to `most_drafts`.
    """

    sequence: SequenceState
    start: int
    token: int
    draw_settings: DrawSettings
    most_drafts: int
    adaptive: bool
    # Given the drafts, the tokens allowed next and after each draft that is allowed, as bits.
    masks: Callable[[Sequence[int]], NDArray[np.int32]] | None = None
    # Draws in the head's place, for a request with penalties.
    redraw: Redraw | None = None
    # The sequence's tokens, up to `token`, and any that its grammar forces after them.
    history: Sequence[int] = ()
    forced: Sequence[int] = ()

    @property
    def written_end(self) -> int:
        return self.start + 1 + self.most_drafts


@dataclass(frozen=True)
class States:
    """The backbone's final states, and the experts chosen as [layer, row, choice], if any.

    `taps` are the layers' outputs that a block drafter reads.
    """

    hidden: Tensor
    routes: Tensor | None = None
    taps: Sequence[Tensor] = ()


@dataclass(frozen=True)
class Samples:
    argmax: NDArray[np.int32]
    drawn: NDArray[np.int32]
    entropy: NDArray[np.float32]
    soft_embedding: Tensor
    # Row by row, and not computed unless they are read.
    logits: Iterable[NDArray[np.float32]] = ()


@dataclass(frozen=True)
class RoundResult:
    """`tokens` are the accepted drafts, and last the target's own."""

    tokens: list[int]
    drafted: int
    finite: bool = True
    logits: Iterable[NDArray[np.float32]] = ()


@dataclass(frozen=True)
class ChunkLogits:
    """The outcome of a Chunk that wants logits. They are computed a few rows at a time."""

    finite: bool
    logits: Iterable[NDArray[np.float32]]


# What the backbone takes: a Round goes in as a Chunk, once it has its drafts.
Rows = Chunk | CanvasPass
Segment = Rows | Round
# For Sampling, for Labels, for a Round, and whether a Chunk's states were all finite.
Outcome = Samples | NDArray[np.float64] | RoundResult | bool | ChunkLogits


def holds_only_rounds(batch: Sequence[Rows]) -> bool:
    """Or chunks as short as rounds. The shapes of such a batch come again."""
    return all(isinstance(rows, Chunk) and len(rows.ids) <= 1 + MOST_DRAFTS for rows in batch)
