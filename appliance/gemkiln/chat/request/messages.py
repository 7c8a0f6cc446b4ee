"""Checks OpenAI-style messages and separates their pictures from their text."""

import base64
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image

from gemkiln.chat.request.tools import read_calls
from gemkiln.errors import RequestError
from gemkiln.media.attachments import Attachment, GivenFile
from gemkiln.media.image_files import ImageSource
from gemkiln.schemas.values import Json, valid_text

Images = Sequence[ImageSource | Attachment] | None
Messages = str | Sequence[Mapping[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool")
INSTRUCTIONS = ("system", "developer")
# OpenAI's `detail`, as a budget of soft tokens. Any other leaves it to `image_tokens`.
DETAIL_BUDGETS = {"low": 70, "high": 1120, "original": 1120}
IMAGE_TYPES = (str, os.PathLike, bytes, Image.Image, Attachment)


@dataclass
class Turn:
    role: str
    # A template may render a plain string and a list of parts differently.
    content: str | list[str | GivenFile]
    # What else the template reads, by OpenAI's names: calls, the call answered, and thinking.
    details: Json = field(default_factory=dict)

    @property
    def parts(self) -> list[str | GivenFile]:
        return [self.content] if isinstance(self.content, str) else self.content


def read_turns(prompt: Messages, images: Images | ImageSource) -> list[Turn]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, Sequence) or not messages:
        raise RequestError(
            "The prompt must be a string, or a list of at least one message such as "
            "{'role': 'user', 'content': 'Hello'}."
        )
    turns = [_read_turn(m, f"Message {n}", n == len(messages)) for n, m in enumerate(messages, 1)]
    _match_results(turns)
    if images is not None:
        sources = images if isinstance(images, list | tuple) else [images]
        _attach(turns, [given_file(source, "`images`") for source in sources])
    return turns


def _match_results(turns: list[Turn]) -> None:
    """Gives each result its tool's name. A template drops a result that follows no call."""
    unanswered: list[Json] = []
    for number, turn in enumerate([*turns, Turn("user", "")], 1):
        if turn.role != "tool":
            if unanswered:
                raise RequestError(
                    f"The tool call '{unanswered[0]['id']}' has no result. After it, add a message "
                    "with the role 'tool', its 'tool_call_id' and the 'content'."
                )
            unanswered = list(turn.details.get("tool_calls", ()))
            continue
        named = turn.details["tool_call_id"]
        call = next((call for call in unanswered if named in ("", call["id"])), None)
        if call is None:
            raise RequestError(
                f"Message {number} answers no tool call. Put it after the assistant's message "
                "with the call, and give it that call's id as its 'tool_call_id'."
            )
        unanswered.remove(call)
        call["id"] = f"{number}"  # clients may leave ids out or repeat them
        turn.details = {"tool_call_id": call["id"], "name": call["function"]["name"]}


def _attach(turns: list[Turn], attachments: list[GivenFile]) -> None:
    if not attachments:
        return
    turn = next((turn for turn in reversed(turns) if turn.role == "user"), None)
    if turn is None:
        raise RequestError("`images` go with the last user message, and there is none. Add one.")
    parts = turn.parts
    at = max((i for i, part in enumerate(parts) if isinstance(part, str)), default=len(parts))
    turn.content = [*parts[:at], *attachments, *parts[at:]]


def _read_turn(message: object, where: str, is_last: bool) -> Turn:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be a dict with a 'role' and a 'content'.")
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise RequestError(f"{where} has the role {role!r}. Use one of {', '.join(ROLES)}.")
    if content is None and role == "assistant":
        content = ""
    details = _read_details(message, where, is_last)
    if isinstance(content, str):
        return Turn(role, valid_text(content, where), details)
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} needs a 'content' that is a string or a list of parts.")
    parts = [_read_part(part, where) for part in content]
    if role != "user" and not all(isinstance(part, str) for part in parts):
        raise RequestError(f"{where} has a picture or a file. Move it to a user message.")
    return Turn(role, parts, details)


def _read_details(message: Mapping[str, Any], where: str, is_last: bool) -> Json:
    details: Json = {}
    if calls := message.get("tool_calls"):
        if message["role"] != "assistant":
            raise RequestError(f"{where} has tool calls. Move them to an assistant message.")
        details["tool_calls"] = read_calls(calls, where)
    if isinstance(thinking := message.get("reasoning_content"), str) and (calls or is_last):
        details["reasoning_content"] = valid_text(thinking, where)
    if message["role"] == "tool":
        details["tool_call_id"] = str(message.get("tool_call_id") or "")
    return details


def _read_part(part: object, where: str) -> str | GivenFile:
    match part:
        case {"type": "text", "text": str(text)}:
            return valid_text(text, where)
        case {"type": "image", "image": source}:
            return given_file(source, where)
        case {"type": "file", "file": {"file_data": str(data)} as file}:
            name = valid_text(str(file.get("filename") or ""), where)
            return GivenFile(file_data(data, where), may_be_text=True, given_name=name)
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


def data_url(url: str, where: str) -> bytes:
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise RequestError(
            f"{where} names a picture by address, and gemkiln fetches nothing. "
            "Send it as a data URL: data:image/png;base64,..."
        )
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise RequestError(f"{where} has a data URL with broken base64. Encode it again.") from None


def file_data(data: str, where: str) -> bytes:
    """OpenAI's clients send plain base64 as well as data URLs."""
    return data_url(data if ":" in data[:64] else f"data:;base64,{data}", where)
