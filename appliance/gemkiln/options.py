"""A request's options, checked."""

import difflib
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gemkiln.chat.request.schemas import read_schema
from gemkiln.chat.request.tools import read_choice, read_tools
from gemkiln.errors import RequestError

ImageTokens = Literal[70, 140, 280, 560, 1120]
IMAGE_BUDGETS: tuple[int, ...] = get_args(ImageTokens)
LONGEST_CANVAS = 1024
MOST_DRAFTS = 16
Mode = Literal["diffusion", "autoregressive"]
DENOISING_OPTIONS = ("max_steps", "entropy_bound", "confidence_threshold", "canvas_length")

MOST_ALTERNATIVES = 20


class Options(BaseModel):
    """None stands for the checkpoint's or the mode's own setting, or for no limit."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    seed: int = Field(default_factory=lambda: secrets.randbits(32))
    thinking: bool = False
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    json_schema: Any = Field(None, alias="schema")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_ALTERNATIVES)
    truncate: bool = False
    continue_final_message: bool = False
    image_tokens: ImageTokens = 280
    strip_tokens: int | None = Field(None, ge=1)
    max_steps: int | None = Field(None, ge=1)
    entropy_bound: float | None = Field(None, ge=0)
    confidence_threshold: float | None = Field(None, ge=0)
    canvas_length: int | None = Field(None, ge=1, le=LONGEST_CANVAS)
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    top_p: float | None = Field(None, gt=0, le=1)
    mode: Mode | None = None
    draft_tokens: int | None = Field(None, ge=0, le=MOST_DRAFTS)

    @property
    def forces_a_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def is_guided(self) -> bool:
        """Whether the reply is held to a grammar."""
        strict = any(tool["function"].get("strict") for tool in self.tools)
        limited = strict or self.tool_choice != "auto" or not self.parallel_tool_calls
        return self.json_schema is not None or (bool(self.tools) and limited)

    def for_model(self, modes: Sequence[Mode], *, has_drafter: bool) -> Self:
        """With the mode settled. An option that would have no effect is refused."""
        mode = self.mode or modes[0]
        if mode not in modes:
            raise RequestError(
                "This model is a Gemma 4, which cannot denoise. Use mode='autoregressive', "
                "or a DiffusionGemma."
            )
        idle = [name for name in DENOISING_OPTIONS if getattr(self, name) is not None]
        if mode == "autoregressive" and idle:
            raise RequestError(f"{idle[0]} is for denoising, not for {mode} mode. Leave it out.")
        if self.draft_tokens and mode == "diffusion" and not self.is_guided:
            raise RequestError(
                "draft_tokens needs mode='autoregressive'. Set that, or leave it out."
            )
        if self.draft_tokens and not has_drafter:
            raise RequestError(
                "draft_tokens needs a drafter, and this model has none. Leave it out, or add one "
                "with `gemkiln export MODEL --drafter SOURCE`."
            )
        return self.model_copy(update={"mode": mode})


CHAT_OPTIONS = tuple(field.alias or name for name, field in Options.model_fields.items())
FILE_OPTIONS = ("image_tokens", "strip_tokens")
READ_OPTIONS = ("seed", *FILE_OPTIONS)
FILL_OPTIONS = (
    *READ_OPTIONS,
    "max_steps",
    "entropy_bound",
    "confidence_threshold",
    "temperature",
    "top_k",
    "top_p",
    "truncate",
)


def read_options(given: Mapping[str, Any], allowed: Collection[str] = CHAT_OPTIONS) -> Options:
    for name, value in given.items():
        if name not in allowed and not _asks_for_nothing(name, value):
            close = difflib.get_close_matches(name, allowed, 1)
            raise RequestError(
                f"This call has no option '{name}'. Use {', '.join(close or allowed)}."
            )
    fields = {name: value for name, value in given.items() if value is not None}
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    try:
        options = Options.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        advice = fault["msg"].replace("Input should", "It should")
        raise RequestError(
            f"{fault['loc'][0]}={fault['input']!r:.60} cannot be used. {advice}."
        ) from None
    tools = read_tools(options.tools)
    checked: dict[str, Any] = {
        "tools": tools,
        "tool_choice": read_choice(options.tool_choice, tools),
    }
    if options.json_schema is not None:
        checked["json_schema"] = read_schema(options.json_schema)
        if options.stop:
            raise RequestError("A stop string could cut the schema's value short. Leave stop out.")
    if options.top_logprobs and not options.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true. Set that too.")
    if options.strip_tokens and options.strip_tokens < 2 * options.image_tokens:
        raise RequestError(
            f"strip_tokens={options.strip_tokens} has no room for two strips. Give "
            f"{2 * options.image_tokens} or more, or a lower image_tokens."
        )
    options = options.model_copy(update=checked)
    if options.continue_final_message and options.is_guided:
        raise RequestError(
            "A schema or a rule for tool calls holds for a whole reply. Leave it out, "
            "or continue_final_message."
        )
    return options


def _asks_for_nothing(name: str, value: object) -> bool:
    """`read` and `fill` take these too, so that one set of options serves every call."""
    neutral = {"schema": None, "draft_tokens": 0, "mode": "diffusion"}
    return name in neutral and value in (None, neutral[name])
