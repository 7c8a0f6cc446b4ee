"""A conversation's items as messages."""

from typing import Any

from gemkiln.server.protocols.parts import (
    USERS_CONTENT,
    file_part,
    function_call,
    image_part,
    result_content,
    text_part,
)
from gemkiln.server.protocols.protocol import Json, unreadable
from gemkiln.server.protocols.responses.tools import custom_arguments, full_name

ROLES = ("system", "developer", "user", "assistant")
RESULT_PARTS = (*USERS_CONTENT, "output_text")
KNOWN = (
    *("message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output"),
)


def kind_of(item: Json) -> Any:
    """The type may be left out of a message and of a reference."""
    return item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")


def message_of(item: Json, where: str) -> Json:
    """A thought, a text and each call are an item apiece. The Python API joins them to a turn."""
    match kind_of(item), item:
        case "message", {"role": "assistant"} if not item.get("content"):
            return {"role": "assistant", "content": ""}
        case "message", {"role": role, "content": content} if role in ROLES:
            return {"role": role, "content": _content(content, f"{where}.content")}
        case "reasoning", _:
            thought = _content(item.get("content") or item.get("summary") or [], where)
            return {"role": "assistant", "reasoning_content": _joined(thought)}
        case "function_call", {"name": str()}:
            return _call(item, item.get("arguments"))
        case "custom_tool_call", {"name": str(), "input": str(text)}:
            return _call(item, custom_arguments(text))
        case "function_call_output" | "custom_tool_call_output", _:
            content = _content(result_content(item.get("output"), RESULT_PARTS), f"{where}.output")
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
    raise unreadable(where, "a message its role and content, and a call its name and input")


def _call(item: Json, arguments: Any) -> Json:
    name = full_name(item["name"], item.get("namespace"))
    return {
        "role": "assistant",
        "tool_calls": [function_call(item.get("call_id"), name, arguments)],
    }


def _joined(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "\n\n".join(p.get("text", "") for p in content)


def _content(content: Any, where: str) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise unreadable(where, "a text, or a list of parts")
    return [_part(part, f"{where}[{number}]") for number, part in enumerate(content)]


def _part(part: Any, where: str) -> Json:
    match part:
        case {
            "type": "input_text" | "output_text" | "text" | "summary_text" | "reasoning_text",
            "text": str(text),
        } | {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "input_image", "image_url": str(url) | {"url": str(url)}}:
            return image_part(url, part.get("detail"))
        case {"type": "input_file", "file_data": str(data)}:
            return file_part(data, part.get("filename"))
    raise unreadable(
        where,
        "input_text, input_image with a data: URL, or input_file with file_data. "
        "gemkiln stores no files and fetches nothing",
    )
