"""Checks OpenAI-style messages and separates their pictures from their text."""

import base64
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from gemkiln.errors import RequestError
from gemkiln.prompt.image_files import ImageSource

Messages = str | Sequence[Mapping[str, Any]]

ROLES = ("system", "developer", "user", "assistant")
IMAGE_TYPES = (str, os.PathLike, bytes, Image.Image)


@dataclass(frozen=True)
class Attachment:
    source: ImageSource


@dataclass
class Turn:
    role: str
    # A template may render a plain string and a list of parts differently.
    content: str | list[str | Attachment]

    @property
    def parts(self) -> list[str | Attachment]:
        return [self.content] if isinstance(self.content, str) else self.content


def read_turns(prompt: Messages, images: Sequence[ImageSource] | ImageSource | None) -> list[Turn]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, Sequence) or not messages:
        raise RequestError(
            "The prompt must be a string, or a list of at least one message such as "
            "{'role': 'user', 'content': 'Hello'}."
        )
    turns = [_read_turn(message, f"Message {n}") for n, message in enumerate(messages, 1)]
    if images is not None:
        sources = images if isinstance(images, list | tuple) else [images]
        _attach(turns, [_attachment(source, "`images`") for source in sources])
    return turns


def _attach(turns: list[Turn], attachments: list[Attachment]) -> None:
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
    if role == "tool" or message.get("tool_calls"):
        raise RequestError(f"{where} belongs to a tool call, which this version lacks. Remove it.")
    if role not in ROLES:
        raise RequestError(f"{where} has the role {role!r}. Use one of {', '.join(ROLES)}.")
    if content is None and role == "assistant":
        content = ""
    if isinstance(content, str):
        return Turn(role, _text(content, where))
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} needs a 'content' that is a string or a list of parts.")
    parts = [_read_part(part, where) for part in content]
    if role != "user" and not all(isinstance(part, str) for part in parts):
        raise RequestError(f"{where} has a picture. Move it to a user message.")
    return Turn(role, parts)


def _read_part(part: object, where: str) -> str | Attachment:
    match part:
        case {"type": "text", "text": str(text)}:
            return _text(text, where)
        case {"type": "image", "image": source}:
            return _attachment(source, where)
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return Attachment(_data_url(url, where))
    raise RequestError(
        f"{where} has a part that cannot be read. Use {{'type': 'text', 'text': ...}}, "
        "{'type': 'image', 'image': ...} or {'type': 'image_url', 'image_url': {'url': ...}}."
    )


def _text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{where} is not valid Unicode at character {error.start + 1}. Send it as UTF-8."
        ) from None
    return text


def _attachment(source: Any, where: str) -> Attachment:
    if not isinstance(source, IMAGE_TYPES):
        raise RequestError(
            f"{where} has a {type(source).__name__} for a picture. "
            "Give a path, bytes or a PIL image."
        )
    return Attachment(source)


def _data_url(url: str, where: str) -> bytes:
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
