"""Puts what a schema's references name in their place."""

import json
from contextlib import suppress

from gemkiln.errors import RequestError
from gemkiln.schemas.subschemas import resolve, with_each
from gemkiln.schemas.values import MAX_DEPTH, Json

DEFINITIONS = ("$defs", "definitions")
# References that name others twice would double the prompt at each step.
MOST_INLINED_CHARACTERS = 50_000


def inlined(root: Json) -> tuple[Json, Json]:
    """The schema, and the definitions of the references that it still has: recursive ones, and
    those for which there was no more room.
    """
    room = MOST_INLINED_CHARACTERS
    left: list[str] = []

    def named(reference: str) -> Json | None:
        with suppress(RequestError):
            if isinstance(found := resolve(reference, root), dict):
                return found
        return None

    def expanded(given: Json, within: tuple[str, ...], depth: int) -> Json:
        nonlocal room
        schema = {word: value for word, value in given.items() if word not in DEFINITIONS}
        reference = schema.get("$ref")
        if isinstance(reference, str) and (target := named(reference)) is not None:
            if reference in within or room <= 0 or depth >= MAX_DEPTH:
                left.append(reference)
            else:
                room -= len(json.dumps(target))
                del schema["$ref"]
                clash = any(
                    word in target and word in schema for word in ("properties", "required")
                )
                joined = {"allOf": [target, schema]} if clash else target | schema
                return expanded(joined, (*within, reference), depth + 1)
        return with_each(schema, lambda inner: expanded(inner, within, depth + 1))

    schema, room = expanded(root, ("#",), 0), 0
    definitions: Json = {}
    defined = {id(root)}  # by identity, since a reference has many spellings
    for reference in left:  # which grows
        if id(target := named(reference)) not in defined:
            defined.add(id(target))
            definitions[reference] = expanded(target or {}, (), 0)
    return schema, definitions
