"""Reads Qwen's calls. A string has no quotes there, so only its schema tells 5 from "5"."""

import json
import re
from collections.abc import Sequence
from typing import Any

from gemkiln.errors import RequestError
from gemkiln.families.chat_format import Call
from gemkiln.schemas.subschemas import resolve, with_each
from gemkiln.schemas.values import Json, as_json

FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "\n</parameter>"
KEY = r"[^>\n]+"
FUNCTION = re.compile(rf"\s*{FUNCTION_OPEN}({KEY})>(.*){FUNCTION_CLOSE}\s*", re.DOTALL)
PARAMETER = re.compile(rf"\s*{PARAMETER_OPEN}({KEY})>\n(.*?){PARAMETER_CLOSE}", re.DOTALL)
# Qwen3.5's template writes these as Python does, and 3.6's as JSON does.
PYTHON_WORDS = {"True": True, "False": False, "None": None}


def parse_call(text: str, tools: Sequence[Json]) -> Call | None:
    if not (function := FUNCTION.fullmatch(text)):
        return None
    (name, body), at, arguments = function.groups(), 0, {}
    declared = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    root = declared.get(name) or {}
    while parameter := PARAMETER.match(body, at):
        key, written = parameter.groups()
        arguments[key], at = _typed(written, key, root), parameter.end()
    return None if body[at:].strip() else Call(name, arguments)


def arguments_schema(root: Json) -> Json:
    """Pydantic gives a recursive model as a reference."""
    return resolve(root["$ref"], root) | root if "$ref" in root else root


def standing_alone(part: Json, root: Json) -> Json:
    """A part of `root`, with what its references lead to."""

    def moved(schema: Json) -> Json:
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            schema = schema | {"$ref": f"#/$defs/root{reference[1:]}"}
        return with_each(schema, moved)

    return part if (own := moved(part)) == part else own | {"$defs": {"root": moved(root)}}


def _typed(written: str, key: str, root: Json) -> Any:
    """The JSON value that the text spells, unless only the text itself fits the schema."""
    try:
        value = PYTHON_WORDS[written] if written in PYTHON_WORDS else json.loads(written)
        json.dumps(as_json(value, key), allow_nan=False)  # raises for what a reply cannot hold
    except (ValueError, RecursionError, RequestError):
        return written
    if isinstance(value, str):
        return written
    try:
        whole = arguments_schema(root)
        part = whole.get("properties", {}).get(key, whole.get("additionalProperties"))
    except (RequestError, TypeError, AttributeError):  # a malformed schema says nothing
        return value
    if not isinstance(part, dict) or (value is None and part.get("nullable") is True):
        return value
    from gemkiln.schemas.check import misfit  # slow, and most requests have no tools

    schema = standing_alone(part, root)
    is_text = part.get("type") == "string" or (
        misfit(value, schema) and not misfit(written, schema)
    )
    return written if is_text else value
