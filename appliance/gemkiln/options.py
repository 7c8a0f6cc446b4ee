"""A request's options. Each is declared once, here: the command line's flags, the server's fields
and the page's limits are derived from these declarations.
"""

import difflib
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError

from gemkiln.errors import RequestError

ImageTokens = Literal[70, 140, 280, 560, 1120]
IMAGE_BUDGETS: tuple[int, ...] = get_args(ImageTokens)
LONGEST_CANVAS = 1024
MOST_DRAFTS = 16
MOST_ALTERNATIVES = 20

Mode = Literal["diffusion", "autoregressive"]
Call = Literal["chat", "read", "fill", "attach"]


@dataclass(frozen=True)
class Use:
    """Where an option applies: in `chat` and `also` these calls, and in one `mode` or in both.

    With `flag`, the commands that make those calls have a flag for it.
    """

    also: tuple[Call, ...] = ()
    mode: Mode | None = None
    flag: bool = False


def option(default: Any, description: str, use: Use | None = None, **limits: Any) -> Any:
    field = Field(default, description=description, **limits)
    field.metadata.append(use or Use())
    return field


FLAG = Use(flag=True)
FOR_FILES = Use(("read", "fill", "attach"), flag=True)
FOR_SAMPLING = Use(("fill",), flag=True)
FOR_DENOISING = Use(("fill",), "diffusion")
LEFT_TO_RIGHT = Use(mode="autoregressive")
Bias = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]


class Options(BaseModel):
    """None stands for the checkpoint's or the mode's own setting, or for no limit."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    max_tokens: int | None = option(None, "Most tokens of a reply.", FLAG, ge=1)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = option((), "Texts that end a reply.")
    seed: int = option(
        ...,
        "Makes replies repeatable.",
        Use(("read", "fill"), flag=True),
        default_factory=lambda: secrets.randbits(32),
    )
    thinking: bool = option(False, "Think before answering.", FLAG)
    tools: list[Any] = option([], "Functions that the model may call.")
    tool_choice: Any = option("auto", "auto, none, required, or one tool.")
    parallel_tool_calls: bool = option(True, "Allow several calls in one reply.")
    json_schema: Any = option(None, "A JSON Schema that the reply must fit.", alias="schema")
    logprobs: bool = option(False, "Give each token's log probability.")
    top_logprobs: int = option(0, "Alternatives for each token.", ge=0, le=MOST_ALTERNATIVES)
    truncate: bool = option(False, "Drop the oldest turns when the context is full.", FOR_SAMPLING)
    continue_final_message: bool = option(False, "Go on with the assistant's last message.")
    image_tokens: ImageTokens = option(280, "70, 140, 280, 560 or 1120 a picture.", FOR_FILES)
    strip_tokens: int | None = option(
        None, "Cut a long picture into strips, of this many tokens in all.", FOR_FILES, ge=1
    )
    max_steps: int | None = option(
        None, "Most denoising steps a canvas.", Use(("fill",), "diffusion", flag=True), ge=1
    )
    entropy_bound: float | None = option(
        None, "The entropy that one step may accept, in nats.", FOR_DENOISING, ge=0
    )
    confidence_threshold: float | None = option(
        None, "The mean entropy below which a canvas has settled.", FOR_DENOISING, ge=0
    )
    canvas_length: int | Literal["auto"] | None = option(
        None,
        "Tokens denoised together; auto starts narrow, which answers sooner on a CPU.",
        Use(mode="diffusion", flag=True),
        json_schema_extra={"minimum": 1, "maximum": LONGEST_CANVAS},
    )
    temperature: float | None = option(
        None, "0 takes the likeliest token.", FOR_SAMPLING, ge=0, le=100
    )
    top_k: int | None = option(
        None, "Draw from this many tokens; 0 for all.", FOR_SAMPLING, ge=0, lt=2**31
    )
    top_p: float | None = option(None, "Draw from this much probability.", FOR_SAMPLING, gt=0, le=1)
    min_p: float = option(
        0.0, "Least probability, as a share of the likeliest token's.", LEFT_TO_RIGHT, ge=0, le=1
    )
    repetition_penalty: float = option(
        1.0,
        "Above 1, tokens of the prompt and the reply come less.",
        LEFT_TO_RIGHT,
        ge=0.01,
        le=100,
    )
    frequency_penalty: float = option(
        0.0, "Taken from a logit for each use in the reply.", LEFT_TO_RIGHT, ge=-2, le=2
    )
    presence_penalty: float = option(
        0.0, "Taken from the logit of a token that the reply has.", LEFT_TO_RIGHT, ge=-2, le=2
    )
    logit_bias: Bias = option({}, "Added to the logits of these token ids.", LEFT_TO_RIGHT)
    ignore_eos: bool = option(False, "Go on past end tokens, up to max_tokens.")
    mode: Mode | None = option(None, "Default: diffusion, where the model has it.", FLAG)
    draft_tokens: int | None = option(
        None, "Drafts a round; 0 for none. Default: as many as pay.", FLAG, ge=0, le=MOST_DRAFTS
    )

    @field_validator("canvas_length", mode="wrap")
    @classmethod
    def _auto_or_a_length(cls, given: object, parse: Callable[[object], Any]) -> Any:
        with suppress(ValidationError):
            if (length := parse(given)) in (None, "auto") or 1 <= length <= LONGEST_CANVAS:
                return length
        raise PydanticCustomError("length", f"It should be auto, or from 1 to {LONGEST_CANVAS}")

    @property
    def forces_a_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def has_reply_grammar(self) -> bool:
        """Whether a grammar holds the whole reply, and not only any calls in it."""
        return self.json_schema is not None or (bool(self.tools) and self.tool_choice != "auto")

    def for_model(self, modes: Sequence[Mode]) -> Self:
        """With the mode settled. An option that would have no effect is refused."""
        mode = self.mode or modes[0]
        if mode not in modes:
            raise RequestError(
                "This model cannot denoise. Use mode='autoregressive', or a DiffusionGemma.",
                param="mode",
            )
        for name, field in type(self).model_fields.items():
            if (only := use_of(field).mode) not in (None, mode) and self.is_set(name):
                purpose = "denoising" if only == "diffusion" else "left-to-right decoding"
                raise RequestError(
                    f"{name} is for {purpose}, not for {mode} mode. "
                    f"Leave it out, or use mode='{only}'.",
                    param=name,
                )
        if self.draft_tokens and mode == "diffusion" and not (self.tools or self.has_reply_grammar):
            raise RequestError(
                "draft_tokens needs mode='autoregressive'. Set that, or leave it out.",
                param="draft_tokens",
            )
        return self.model_copy(update={"mode": mode})

    def is_set(self, name: str) -> bool:
        return bool(getattr(self, name) != type(self).model_fields[name].default)


# Each option's declaration, by the name that callers use.
OPTIONS = {field.alias or name: field for name, field in Options.model_fields.items()}


def use_of(field: FieldInfo) -> Use:
    return next(item for item in field.metadata if isinstance(item, Use))


def options_of(call: Call) -> tuple[str, ...]:
    return tuple(name for name, field in OPTIONS.items() if call in ("chat", *use_of(field).also))


CHAT_OPTIONS, READ_OPTIONS = options_of("chat"), options_of("read")
FILL_OPTIONS, FILE_OPTIONS = options_of("fill"), options_of("attach")


def typed_options(given: Mapping[str, Any], allowed: Collection[str]) -> Options:
    """Checks each option by itself. `chat.request.options.read_options` checks the rest."""
    for name, value in given.items():
        if name not in allowed and not _asks_for_nothing(name, value):
            close = difflib.get_close_matches(name, allowed, 1)
            raise RequestError(
                f"This call has no option '{name}'. Use {', '.join(close or allowed)}.", param=name
            )
    fields = {name: value for name, value in given.items() if value is not None}
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    try:
        return Options.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        name, advice = str(fault["loc"][0]), fault["msg"].replace("Input should", "It should")
        raise RequestError(
            f"{name}={fault['input']!r:.60} cannot be used. {advice}.", param=name
        ) from None


def _asks_for_nothing(name: str, value: object) -> bool:
    """`read` and `fill` take these too, so that one set of options serves every call."""
    neutral = {"schema": None, "draft_tokens": 0, "mode": "diffusion"}
    return name in neutral and value in (None, neutral[name])
