"""What one request may hold. Each limit is checked before the work that it bounds."""

import json
from collections.abc import Sequence
from typing import Any, NoReturn

from gemkiln.chat.request.messages import file_data
from gemkiln.media.image_files import count_pixels
from gemkiln.media.office_files import is_office
from gemkiln.media.sources import HEAD_BYTES, is_media
from gemkiln.server.errors import Refusal

MOST_BODY_BYTES = 32 << 20
MOST_UPLOAD_BYTES = 1 << 30
MOST_VALUES = 1_000_000
MOST_NESTING = 64
MOST_CHARACTERS = 4_000_000
MOST_PICTURES = 64
MOST_PIXELS = 500_000_000
MOST_MESSAGES = 10_000
MOST_TOOLS = 512
MOST_STOPS, LONGEST_STOP = 64, 256


def too_large(what: str, limit: int, unit: str) -> Refusal:
    message = f"{what} has more than {limit:,} {unit}. Send less at once."
    return Refusal(413, message, "request_too_large")


def parse_body(content: bytes) -> Any:
    if sum(map(content.count, (b",", b"[", b"{"))) > MOST_VALUES:
        raise too_large("The body", MOST_VALUES, "commas and opening brackets")
    try:
        body = json.loads(content, parse_constant=_refuse_constant)
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}. Mend it.") from None
    except RecursionError:
        raise _too_deep() from None
    level = [body]
    for _ in range(MOST_NESTING):
        containers = (
            c.values() if isinstance(c, dict) else c for c in level if isinstance(c, dict | list)
        )
        level = [member for container in containers for member in container]
    if level:
        raise _too_deep()
    return body


def check_contents(body: Any, pictures: Sequence[str]) -> None:
    """`pictures` are the encoded files in `body`. Tokenising and decoding are what take time."""
    if len(pictures) > MOST_PICTURES:
        raise too_large("The request", MOST_PICTURES, "pictures")
    files = [file_data(url, f"Picture {number}") for number, url in enumerate(pictures, 1)]
    texts = sum(len(f) for f in files if not (is_media(f[:HEAD_BYTES]) or is_office(f)))
    characters = len(json.dumps(body, ensure_ascii=False)) - sum(map(len, pictures)) + texts
    if characters > MOST_CHARACTERS:
        raise too_large("The request", MOST_CHARACTERS, "characters beside its pictures")
    if sum(map(count_pixels, files)) > MOST_PIXELS:
        raise too_large("The request", MOST_PIXELS, "pixels in its pictures")


def _too_deep() -> Refusal:
    return Refusal(400, f"The body is nested more than {MOST_NESTING} deep. Flatten it.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON number")
