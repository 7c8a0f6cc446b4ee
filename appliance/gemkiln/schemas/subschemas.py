"""Finds the schemas inside a JSON Schema. Whatever is malformed is left as it is."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from gemkiln.errors import RequestError
from gemkiln.schemas.values import Json

BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
DIRECT = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "oneOf",
)


def with_each(schema: Json, change: Callable[[Json], Json]) -> Json:
    """A copy in which each schema directly inside has been changed."""

    def changed(inner: Any) -> Any:
        if isinstance(inner, list):
            return list(map(changed, inner))
        return change(inner) if isinstance(inner, dict) else inner

    copy = dict(schema)
    for word, value in schema.items():
        if word in DIRECT:
            copy[word] = changed(value)
        elif word in BY_NAME and isinstance(value, dict):
            copy[word] = {name: changed(inner) for name, inner in value.items()}
    return copy


def resolve(reference: str, root: Json) -> Any:
    """The part of a schema that a `$ref` names. Nothing outside the schema is ever read."""
    start, *steps = unquote(reference).split("/")
    found: Any = root
    try:
        for step in (step.replace("~1", "/").replace("~0", "~") for step in steps):
            found = found[int(step) if isinstance(found, list) else step]
    except (LookupError, TypeError, ValueError):
        start = ""
    if start != "#":
        raise RequestError(
            f"The reference {reference!r:.80} leads to nothing in its schema. "
            "Put what it names under $defs."
        )
    return found
