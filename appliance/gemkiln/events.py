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

    def describe(self) -> str:
        if self.stage == "queue":
            return f"Waiting, with {self.total - self.done} ahead in the queue"
        if self.stage == "images":
            return f"Reading picture {self.done + 1} of {self.total}"
        return f"Reading the prompt: {self.done:,} of {self.total:,} tokens"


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

    def describe(self) -> str:
        """One line for a person: the speed, and anything that cut the reply short."""
        stats = self.stats
        line = (
            f"{stats.returned_tokens:,} tokens, {stats.steps:,} steps, "
            f"{stats.tokens_per_second:,.1f} tokens/s."
        )
        if self.finish_reason == "length":
            line += " Cut off at the token or context limit."
        if not all(canvas.settled for canvas in stats.canvases):
            line += " A canvas did not settle and may be garbled: allow more steps or ask again."
        return line


Event = Progress | Step | Delta | Reply
