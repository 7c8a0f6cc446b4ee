"""Checks OpenAI-style messages and separates their pictures from their text."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from gemkiln.chat.request.history import Turn, mended_history
from gemkiln.chat.request.tools import read_calls
from gemkiln.errors import RequestError
from gemkiln.media.attachments import Attachment, GivenFile
from gemkiln.media.data_urls import charset_of, data_url, file_data
from gemkiln.media.image_files import ImageSource
from gemkiln.schemas.values import Json, as_json, valid_text

Images = Sequence[ImageSource | Attachment] | None
Messages = str | Sequence[Mapping[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool")
INSTRUCTIONS = ("system", "developer")
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
PART_TYPES = ("text", "image", "image_url", "file")
FAILED = "Error: "
# OpenAI's `detail`, as a budget of soft tokens. Any other leaves it to `image_tokens`.
DETAIL_BUDGETS = {"low": 70, "high": 1120, "original": 1120}
IMAGE_TYPES = (str, os.PathLike, bytes, Image.Image, Attachment)


def read_turns(prompt: Messages, images: Images | ImageSource) -> list[Turn]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, Sequence) or not messages:
        raise RequestError(
            "The prompt must be a string, or a list of at least one message such as "
            "{'role': 'user', 'content': 'Hello'}."
        )
    turns = mended_history(_read_turn(m, f"Message {n}") for n, m in enumerate(messages, 1))
    if images is not None:
        sources = images if isinstance(images, list | tuple) else [images]
        _attach(turns, [given_file(source, "`images`") for source in sources])
    return turns


def _attach(turns: list[Turn], attachments: list[GivenFile]) -> None:
    if not attachments:
        return
    turn = next((turn for turn in reversed(turns) if turn.role == "user"), None)
    if turn is None:
        raise RequestError("`images` go with the last user message, and there is none. Add one.")
    parts = turn.parts
    at = max((i for i, part in enumerate(parts) if isinstance(part, str)), default=len(parts))
    turn.content = [*parts[:at], *attachments, *parts[at:]]


def _read_turn(message: object, where: str) -> Turn:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be a dict with a 'role' and a 'content'.")
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise RequestError(f"{where} has the role {role!r}. Use one of {', '.join(ROLES)}.")
    if role == "assistant":
        return _read_reply(message, where)
    if message.get("tool_calls"):
        raise RequestError(f"{where} has tool calls. Move them to an assistant message.")
    if role == "tool":
        return _read_result(message, where)
    if role == "user":
        return Turn(role, _read_content(content, where))
    return Turn("system", _read_text(content, where))  # Gemma has no developer turn


def _read_reply(message: Mapping[str, Any], where: str) -> Turn:
    content, thoughts = message.get("content") or "", []
    if isinstance(content, list | tuple):
        thoughts = [thought for part in content if (thought := _thought(part))]
        content = [part for part in content if _thought(part) is None]
    # Clients that serve several providers give one thought under several names.
    named = (text for name in THOUGHT_FIELDS if isinstance(text := message.get(name), str))
    details: Json = {}
    if calls := message.get("tool_calls"):
        details["tool_calls"] = read_calls(calls, where)
    if thinking := next(filter(None, named), "\n\n".join(thoughts)):
        details["reasoning_content"] = valid_text(thinking, where)
    return Turn("assistant", _read_text(content, where), details)


def _thought(part: object) -> str | None:
    """None for a part of another kind."""
    match part:
        case {"type": "thinking", "thinking": str(text)}:
            return text
        case {"type": "thinking", "thinking": list(pieces)}:  # Mistral's form
            return "".join(
                str(piece.get("text", "")) for piece in pieces if isinstance(piece, dict)
            )
        case {"type": "thinking" | "reasoning", "text": str(text)}:
            return text
        case {"type": "redacted_thinking"}:
            return ""
    return None


def _read_result(message: Mapping[str, Any], where: str) -> Turn:
    """A result that is neither text nor parts, such as a function's own value, is shown as JSON."""
    given = message.get("content")
    has_parts = isinstance(given, list | tuple) and any(
        isinstance(part, Mapping) and part.get("type") in PART_TYPES for part in given
    )
    if given is None:
        given = ""
    elif not (isinstance(given, str) or has_parts):
        given = json.dumps(as_json(given, where), ensure_ascii=False)
    content = _read_content(given, where)
    if message.get("is_error"):
        content = FAILED + content if isinstance(content, str) else [FAILED, *content]
    names = ("tool_call_id", "name")
    return Turn("tool", content, {n: valid_text(str(message.get(n) or ""), where) for n in names})


def _read_content(content: object, where: str) -> str | list[str | GivenFile]:
    if isinstance(content, str):
        return valid_text(content, where)
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} needs a 'content' that is a string or a list of parts.")
    return [_read_part(part, where) for part in content]


def _read_text(content: object, where: str) -> str | list[str | GivenFile]:
    read = _read_content(content, where)
    if isinstance(read, list) and not all(isinstance(part, str) for part in read):
        raise RequestError(
            f"{where} has a picture or a file. Move it to a user message or a tool's result."
        )
    return read


def _read_part(part: object, where: str) -> str | GivenFile:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return valid_text(text, where)
        case {"type": "image", "image": source}:
            return given_file(source, where)
        case {"type": "file", "file": {"file_data": str(data)} as file}:
            name = valid_text(str(file.get("filename") or ""), where)
            return GivenFile(
                file_data(data, where), may_be_text=True, given_name=name, encoding=charset_of(data)
            )
        case {"type": "file", "file": source} if not isinstance(source, Mapping):
            return replace(given_file(source, where), may_be_text=True)
        case {"type": "image_url", "image_url": {"url": str(url), "detail": str(detail)}}:
            return GivenFile(data_url(url, where), DETAIL_BUDGETS.get(detail))
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return GivenFile(data_url(url, where))
    raise RequestError(
        f"{where} has a part that cannot be read. Use {{'type': 'text', 'text': ...}}, "
        "{'type': 'image', 'image': ...}, {'type': 'file', 'file': ...} or "
        "{'type': 'image_url', 'image_url': {'url': ...}}."
    )


def given_file(source: Any, where: str) -> GivenFile:
    if not isinstance(source, IMAGE_TYPES):
        raise RequestError(
            f"{where} has a {type(source).__name__} for a picture. "
            "Give a path, bytes or a PIL image."
        )
    return GivenFile(source)
