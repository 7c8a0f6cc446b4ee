"""What one request may hold. Each limit is checked before the work that it bounds."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from gemkiln.errors import RequestError
from gemkiln.media.data_urls import file_data
from gemkiln.media.image_files import open_pages
from gemkiln.media.office_files import is_office
from gemkiln.media.sources import HEAD_BYTES, is_media, is_pdf
from gemkiln.media.work import Work
from gemkiln.server.errors import Refusal

MOST_BODY_BYTES = 32 << 20
MOST_UPLOAD_BYTES = 1 << 30
MOST_VALUES = 1_000_000
MOST_OBJECTS = 60_000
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


def count_values(content: bytes | bytearray) -> int:
    """No fewer than the JSON holds, since those in strings count too."""
    return sum(map(content.count, (b",", b"[", b"{")))


def check_values(count: int) -> None:
    if count > MOST_VALUES:
        raise too_large("The body", MOST_VALUES, "commas and opening brackets")


def parse_body(content: bytes | bytearray) -> tuple[Any, int]:
    """The JSON value, and how many values it holds."""
    objects = 0

    # The parser holds the GIL except while it calls Python, as it does for these.
    def counted(fields: dict[str, Any]) -> dict[str, Any]:
        nonlocal objects
        if (objects := objects + 1) > MOST_OBJECTS:
            raise too_large("The body", MOST_OBJECTS, "JSON objects")
        return fields

    try:
        body = json.loads(
            content,
            object_hook=counted,
            parse_int=lambda digits: int(digits),
            parse_float=lambda digits: float(digits),
            parse_constant=_refuse_constant,
        )
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}. Mend it.") from None
    except RecursionError:
        raise _too_deep() from None
    values = 0
    for depth, level in enumerate(_levels(body)):
        if depth == MOST_NESTING:
            raise _too_deep()
        values += len(level)
    return body, values


def check_contents(content: Any, pictures: Sequence[str], work: Work) -> None:
    """`pictures` are the encoded files in `content`. They bound the time that a request takes."""
    if len(pictures) > MOST_PICTURES:
        raise too_large("The request", MOST_PICTURES, "pictures")
    characters = sum(_length(value) for level in _levels(content) for value in level)
    characters, pixels = characters - sum(map(len, pictures)), 0
    for encoded in pictures:
        work.pause()
        try:
            file = file_data(encoded, "")
        except RequestError:  # reading the message will say why
            continue
        if not (is_media(head := file[:HEAD_BYTES]) or is_office(head)):
            characters += len(file)
        elif not is_pdf(head):  # its pages are bounded by the context, before any is drawn
            with suppress(Exception), open_pages(file, work) as pages:  # reading it will say why
                pixels += sum(page.size[0] * page.size[1] for page in pages)
    if characters > MOST_CHARACTERS:
        raise too_large("The request", MOST_CHARACTERS, "characters beside its pictures")
    if pixels > MOST_PIXELS:
        raise too_large("The request", MOST_PIXELS, "pixels in its pictures")


def _levels(value: Any) -> Iterator[list[Any]]:
    """The value, then its members, then theirs."""
    level = [value]
    while level:
        yield level
        containers = (c for c in level if isinstance(c, dict | list | tuple))
        level = [m for c in containers for m in (c.values() if isinstance(c, dict) else c)]


def _length(value: Any) -> int:
    """The characters that it has beside those of its members."""
    if isinstance(value, dict):
        return sum(len(str(key)) for key in value)
    if isinstance(value, int):
        return 1 + value.bit_length() // 4
    return len(value) if isinstance(value, str) else 1


def _too_deep() -> Refusal:
    return Refusal(400, f"The body is nested more than {MOST_NESTING} deep. Flatten it.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON number")
