"""What a stream yields."""

from dataclasses import dataclass
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Work before the first step: `done` of `total` requests ahead, pictures or prompt tokens."""

    stage: Literal["queue", "images", "prefill"]
    done: int
    total: int


@dataclass(frozen=True, kw_only=True)
class Step:
    """One denoising pass. Canvases count from 0, and each one's steps from 1."""

    canvas_index: int
    step: int
    temperature: float
    canvas: list[int]
    draft: list[int]
    entropy: list[float]
    accepted: list[bool]


@dataclass(frozen=True, kw_only=True)
class Delta:
    """New text or thinking that will not change."""

    text: str = ""
    thinking: str = ""


@dataclass(frozen=True, kw_only=True)
class CanvasStats:
    """`settled` is false for a canvas that reached the step cap first."""

    steps: int
    entropy: float
    settled: bool


@dataclass(frozen=True, kw_only=True)
class Stats:
    seed: int
    prompt_tokens: int
    returned_tokens: int
    seconds: float
    prefill_seconds: float
    canvases: list[CanvasStats]

    @property
    def steps(self) -> int:
        return sum(canvas.steps for canvas in self.canvases)

    @property
    def tokens_per_second(self) -> float:
        return self.returned_tokens / self.seconds


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    thinking: str
    tool_calls: list[dict[str, Any]]
    finish_reason: FinishReason
    prompt_ids: list[int]
    token_ids: list[int]
    stats: Stats


Event = Progress | Step | Delta | Reply
