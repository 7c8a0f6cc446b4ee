"""Checks the text and the JSON values that a request brings."""

import re
from collections.abc import Mapping
from typing import Any

from gemkiln.errors import RequestError

Json = dict[str, Any]

# Templates and parsers recurse, and no real schema or argument comes near this.
MAX_DEPTH = 32
TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


def as_json(value: object, where: str, depth: int = 0) -> Any:
    """A copy of plain lists, dicts and scalars."""
    if depth > MAX_DEPTH:
        raise RequestError(f"{where} is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping):
        return {valid_text(str(k), where): as_json(v, where, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, where, depth + 1) for item in value]
    if isinstance(value, str):
        return valid_text(value, where)
    if value is None or isinstance(value, int | float):
        return value
    raise RequestError(f"{where} holds a {type(value).__name__}. Use only what JSON can hold.")


def valid_text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{where} is not valid Unicode at character {error.start + 1}. Send it as UTF-8."
        ) from None
    return text
