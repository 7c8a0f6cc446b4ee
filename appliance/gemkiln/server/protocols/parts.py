"""What the chat protocols share: the options of their bodies, and tools and calls in our form."""

import json
from collections.abc import Collection, Iterable
from typing import Annotated, Any

from pydantic import Field

from gemkiln.options import CHAT_OPTIONS
from gemkiln.server import limits
from gemkiln.server.errors import Refusal
from gemkiln.server.protocols.protocol import Json, with_options

Stop = Annotated[str, Field(max_length=limits.LONGEST_STOP)]
Stops = Annotated[list[Stop], Field(max_length=limits.MOST_STOPS)]
# The types, in any protocol, of what a user says or shows. In the wrong place one is refused, and
# not ignored as a hosted tool's work is.
USERS_CONTENT = (
    *("text", "image", "image_url", "document", "file", "audio", "video"),
    *("input_text", "input_image", "input_file", "input_audio"),
)


class ReplyBody(with_options(CHAT_OPTIONS)):  # type: ignore[misc]
    stream: bool | None = None
    stop: Stop | Stops | None = None
    stop_sequences: Stops | None = None
    thinking: bool | Json | None = None
    tools: list[Json] | None = Field(None, max_length=limits.MOST_TOOLS)
    logit_bias: dict[str, float] | None = None
    tool_choice: str | Json | None = None
    json_schema: Json | None = Field(None, alias="schema")


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: Any = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def file_part(data: str, name: Any = None) -> Json:
    return {"type": "file", "file": {"file_data": data, "filename": name}}


def result_content(given: Any, part_types: Collection[str]) -> Any:
    """A tool's result. One that is neither text nor a list of parts is shown as JSON."""
    if given is None or isinstance(given, str):
        return given or ""
    if isinstance(given, list) and any(
        isinstance(part, dict) and str(part.get("type")) in part_types for part in given
    ):
        return given
    return json.dumps(given, ensure_ascii=False)


def function_tool(name: str, description: Any, parameters: Any, strict: Any = None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": strict}}


def function_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def function_call(call_id: Any, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def arguments_text(call: Json) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def only_allowed(tools: list[Json], allowed: Iterable[Json]) -> list[Json]:
    """Those that OpenAI's `allowed_tools` lists. `allowed` are in the form of `function_choice`."""
    choices = list(allowed)
    if len(choices) > limits.MOST_TOOLS:
        raise limits.too_large("tool_choice", limits.MOST_TOOLS, "tools")

    def is_allowed(tool: Json) -> bool:
        match tool:
            case {"function": {"name": str(name)}}:
                return function_choice(name) in choices
        return True  # so that the Python API says what is wrong with it

    return list(filter(is_allowed, tools))


def unusable_choice() -> Refusal:
    message = "tool_choice cannot be honoured. It can name only a tool that the client runs."
    return Refusal(400, message, "unsupported_parameter", "tool_choice")
