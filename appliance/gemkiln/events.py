"""What a stream yields, and what requests return."""

from dataclasses import asdict, dataclass, field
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
    """One denoising pass. Canvases count from 0, and each one's steps from 1.

    The steps of a `retry` replace those of a first canvas that came out blank.
    """

    canvas_index: int
    step: int
    retry: bool = False
    temperature: float
    canvas: list[int]
    draft: list[int]
    entropy: list[float]
    accepted: list[bool]


@dataclass(frozen=True, kw_only=True)
class Logprob:
    """A token of the text, as OpenAI describes it. `bytes` may be part of a character."""

    token: str
    bytes: list[int]
    logprob: float
    top_logprobs: list["Logprob"] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Delta:
    """New text or thinking that will not change."""

    text: str = ""
    thinking: str = ""
    logprobs: tuple[Logprob, ...] = ()
    # Of the reply so far.
    returned_tokens: int = field(default=0, compare=False)


@dataclass(frozen=True, kw_only=True)
class CanvasStats:
    """`settled` is false for a canvas that reached the step cap first."""

    steps: int
    entropy: float
    settled: bool


@dataclass(frozen=True, kw_only=True)
class DraftStats:
    """A round is one left-to-right run of the model, with any drafts that it checks."""

    rounds: int = 0
    rounds_with_drafts: int = 0
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True, kw_only=True)
class Stats:
    seed: int
    prompt_tokens: int
    cached_tokens: int = 0
    returned_tokens: int
    thinking_tokens: int = 0
    dropped_messages: int = 0
    retries: int = 0
    seconds: float
    queue_seconds: float = 0.0
    prefill_seconds: float
    first_text_seconds: float | None = None
    canvases: list[CanvasStats]
    drafts: DraftStats = field(default_factory=DraftStats)
    # A sentence for each call that does not fit the parameters of its tool.
    misfits: list[str] = field(default_factory=list)

    @property
    def acceptance_length(self) -> float | None:
        """The tokens that a round with drafts gave on average, the model's own included."""
        rounds = self.drafts.rounds_with_drafts
        return 1 + self.drafts.accepted / rounds if rounds else None

    @property
    def steps(self) -> int:
        return sum(canvas.steps for canvas in self.canvases)

    @property
    def tokens_per_second(self) -> float:
        return self.returned_tokens / self.seconds

    def as_json(self) -> dict[str, Any]:
        derived = ("steps", "acceptance_length", "tokens_per_second")
        return asdict(self) | {name: getattr(self, name) for name in derived}


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    thinking: str
    tool_calls: list[dict[str, Any]]
    finish_reason: FinishReason
    prompt_ids: list[int]
    token_ids: list[int]
    stats: Stats
    logprobs: list[Logprob] | None = None
    # Of a scored RawPrompt's tokens, from the second on.
    prompt_logprobs: list[Logprob] | None = None
    # The one of the `stop` option that ended the reply.
    stop_string: str | None = None

    def describe(self) -> str:
        """One line for a person: the speed, and anything that cut the reply short."""
        stats = self.stats
        counts = {
            "tokens": stats.returned_tokens,
            "steps": stats.steps,
            "rounds": stats.drafts.rounds,
        }
        line = "".join(f"{count:,} {unit}, " for unit, count in counts.items() if count)
        line += f"{stats.tokens_per_second:,.1f} tokens/s."
        if stats.acceptance_length:
            line += f" Acceptance length {stats.acceptance_length:.2f}."
        if stats.dropped_messages:
            line += (
                f" The oldest {stats.dropped_messages} messages were left out to fit the context."
            )
        answered = self.text.strip() or self.thinking.strip() or self.tool_calls
        if stats.retries:
            line += (
                " The first try was blank."
                if answered
                else " The model said nothing, twice: reword the request."
            )
        elif stats.drafts.rounds and not answered and self.finish_reason == "stop":
            line += " The reply is empty."
        if self.finish_reason == "length":
            line += " Cut off at the token or context limit."
        if not all(canvas.settled for canvas in stats.canvases):
            line += " A canvas did not settle and may be garbled: allow more steps or ask again."
        return " ".join([line, *stats.misfits])


@dataclass(frozen=True, kw_only=True)
class Answer:
    """`label` is the likeliest of a question's labels, whose probabilities add up to 1."""

    question: str
    label: str
    probabilities: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Reading:
    answers: list[Answer]
    stats: Stats


@dataclass(frozen=True, kw_only=True)
class Filling:
    text: str
    gaps: list[str]
    prompt_ids: list[int]
    steps: list[Step]
    stats: Stats


@dataclass(frozen=True, kw_only=True)
class Load:
    """Requests that run, and those that wait for a slot or for room in the KV cache.

    `cache_in_use` is the share of that cache that running requests hold, and `cache_filled` counts
    remembered prefixes too. `set_backs` is how often a request has had to give up its pages.
    `preparing` counts the requests that have not reached the queue yet.
    """

    running: int
    waiting: int
    cache_in_use: float = field(default=0.0, compare=False)
    cache_filled: float = field(default=0.0, compare=False)
    set_backs: int = field(default=0, compare=False)
    preparing: int = field(default=0, compare=False)


Event = Progress | Step | Delta | Reply
