"""Checks a request's options together, with its tools and its schema."""

from collections.abc import Collection, Mapping
from typing import Any

from gemkiln.chat.request.schemas import read_schema
from gemkiln.chat.request.tools import read_choice, read_tools
from gemkiln.errors import RequestError
from gemkiln.options import CHAT_OPTIONS, Options, typed_options

NEED_A_TEMPLATE = ("tools", "thinking", "truncate", "continue_final_message")


def read_options(given: Mapping[str, Any], allowed: Collection[str] = CHAT_OPTIONS) -> Options:
    options = typed_options(given, allowed)
    tools = read_tools(options.tools)
    checked = {"tools": tools, "tool_choice": read_choice(options.tool_choice, tools)}
    schema = None if options.json_schema is None else read_schema(options.json_schema)
    options = options.model_copy(update={**checked, "json_schema": schema})
    if schema is not None and options.stop:
        raise RequestError(
            "A stop string could cut the schema's value short. Leave stop out.", param="stop"
        )
    if options.top_logprobs and not options.logprobs:
        raise RequestError(
            "top_logprobs needs logprobs to be true. Set that too.", param="top_logprobs"
        )
    if options.strip_tokens and options.strip_tokens < 2 * options.image_tokens:
        raise RequestError(
            f"strip_tokens={options.strip_tokens} has no room for two strips. Give "
            f"{2 * options.image_tokens} or more, or a lower image_tokens.",
            param="strip_tokens",
        )
    if options.continue_final_message and options.has_reply_grammar:
        raise RequestError(
            "A schema or a tool_choice holds for a whole reply. Leave it out, "
            "or continue_final_message.",
            param="continue_final_message",
        )
    if options.ignore_eos and (options.tools or schema is not None):
        raise RequestError(
            "A schema's value and a tool call have an end. Leave ignore_eos out.",
            param="ignore_eos",
        )
    return options


def read_raw_options(given: Mapping[str, Any]) -> Options:
    """For a raw prompt, which may be scored with no reply at all."""
    no_reply = given.get("max_tokens") == 0
    options = read_options({**given, "max_tokens": None} if no_reply else given)
    for name in filter(options.is_set, NEED_A_TEMPLATE):
        raise RequestError(
            f"{name} needs the chat template, and a raw prompt has none. Leave it out.", param=name
        )
    if options.mode == "diffusion":
        raise RequestError("A raw prompt goes on left to right. Leave mode out.", param="mode")
    most = 0 if no_reply else options.max_tokens
    return options.model_copy(update={"mode": "autoregressive", "max_tokens": most})


def require_known_tokens(options: Options, vocabulary: int) -> None:
    if (highest := max(options.logit_bias, default=0)) >= vocabulary:
        raise RequestError(
            f"logit_bias names the token {highest}. Use ids from 0 to {vocabulary - 1:,}.",
            param="logit_bias",
        )
