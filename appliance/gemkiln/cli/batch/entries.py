"""Splits a batch's input into entries: lines of text, lines of JSON, or the items of an array."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from gemkiln.errors import RequestError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class Entry:
    """`number` is its line, or its place in an array. `value` is an error if it is broken JSON."""

    number: int
    value: Any
    # The same for the same request, however it is spaced and wherever it stands.
    digest: str


def read_entries(text: str, suffix: str | None, *, jsonl: bool) -> list[Entry]:
    """`suffix` is the file's, and None for a pipe."""
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise RequestError("There are no prompts. Pipe them in, or name a file with --input.")
    is_json = jsonl or suffix in JSON_SUFFIXES
    whole, first = _parsed(text), _parsed(next(iter(lines.values())))
    if _is_array_of_requests(whole) and (is_json or suffix is None or len(lines) > 1):
        return [_entry(number, item) for number, item in enumerate(whole, 1)]
    if is_json and len(lines) > 1 and isinstance(first, RequestError):
        if not isinstance(whole, RequestError):
            return [_entry(1, whole)]
        if suffix == ".json":
            raise RequestError(f"The file is not valid JSON: {whole.__cause__}. Mend it.")
    is_json = is_json or is_openai_line(first)
    return [_entry(n, _parsed(line) if is_json else line, line) for n, line in lines.items()]


def with_schema(entry: Entry, schema: Any) -> Entry:
    """A reply that was held to another schema, or to none, does not answer this entry."""
    return replace(entry, digest=_entry(entry.number, [entry.digest, schema]).digest)


def is_openai_line(value: Any) -> bool:
    return isinstance(value, dict) and "body" in value and "url" in value


def _is_array_of_requests(value: Any) -> bool:
    """A list of messages is one request, and a list of numbers is somebody's prompt."""
    return (
        isinstance(value, list)
        and all(isinstance(item, str | list | dict) for item in value)
        and any(not isinstance(item, dict) or "role" not in item for item in value)
    )


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        refusal = RequestError(f"The line is not valid JSON: {error}. Mend it.")
        refusal.__cause__ = error
        return refusal


def _entry(number: int, value: Any, source: str = "") -> Entry:
    with suppress(TypeError):  # a line of broken JSON is digested as it was written
        source = json.dumps(value, sort_keys=True)
    return Entry(number, value, hashlib.sha256(ascii(source).encode()).hexdigest()[:16])
