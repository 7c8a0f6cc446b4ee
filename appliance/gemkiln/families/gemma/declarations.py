"""Spells a tool's parameters out for Gemma's template, which shows no reference and no union.

A definition that has neither is not changed.
"""

import json
from contextlib import suppress

from gemkiln.errors import RequestError
from gemkiln.schemas.subschemas import resolve, with_each
from gemkiln.schemas.values import MAX_DEPTH, Json

NULL = {"type": "null"}
DEFINITIONS = ("$defs", "definitions")
# References that name others twice would double the prompt at each step.
MOST_INLINED_CHARACTERS = 50_000


def declaration(tool: Json) -> Json:
    function = tool["function"]
    if not (root := function.get("parameters")):
        return tool
    room = MOST_INLINED_CHARACTERS

    def inlined(schema: Json, within: tuple[str, ...], depth: int) -> Json:
        nonlocal room
        schema = {word: value for word, value in schema.items() if word not in DEFINITIONS}
        reference = schema.get("$ref")
        if (
            isinstance(reference, str)
            and reference not in within
            and room > 0
            and depth < MAX_DEPTH
        ):
            with suppress(RequestError):
                if isinstance(named := resolve(reference, root), dict):
                    room -= len(json.dumps(named))
                    del schema["$ref"]
                    return inlined(named | schema, (*within, reference), depth + 1)
        return with_each(schema, lambda inner: inlined(inner, within, depth + 1))

    return tool | {"function": function | {"parameters": _shown(inlined(root, ("#",), 0))}}


def _shown(schema: Json) -> Json:
    """A choice of null becomes `nullable`, and any other goes into the description."""
    rest = dict(schema)
    if isinstance(types := rest.get("type"), list) and len(types) == 2 and "null" in types:
        rest |= {"type": types[types[0] == "null"], "nullable": True}
    for word in ("allOf", "anyOf", "oneOf"):
        parts = rest.get(word)
        if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
            continue
        del rest[word]
        others = [part for part in parts if part != NULL]
        if len(others) == 1:
            return _shown(others[0] | rest | ({"nullable": True} if NULL in parts else {}))
        choice = json.dumps({word: parts}, ensure_ascii=False, separators=(",", ":"))
        rest["description"] = f"{rest.get('description') or ''} Schema: {choice}".lstrip()
    return with_each(rest, _shown)
