"""Checks a request's options together, with its tools and its schema."""

from collections.abc import Collection, Mapping
from typing import Any

from gemkiln.chat.request.schemas import read_schema
from gemkiln.chat.request.tools import read_choice, read_tools
from gemkiln.errors import RequestError
from gemkiln.options import CHAT_OPTIONS, Options, typed_options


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
    if options.continue_final_message and options.is_guided:
        raise RequestError(
            "A schema or a rule for tool calls holds for a whole reply. Leave it out, "
            "or continue_final_message.",
            param="continue_final_message",
        )
    return options
