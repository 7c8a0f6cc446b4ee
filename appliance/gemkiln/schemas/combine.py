"""What follows from a schema's lists of values and from its unions, for a grammar of calls."""

import math
from collections.abc import Hashable
from typing import Any

from gemkiln.schemas.lark import UnsupportedError
from gemkiln.schemas.subschemas import resolve
from gemkiln.schemas.values import Json

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
PYTHON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def types_of(value: Any) -> list[str]:
    """The narrowest comes first."""
    if type(value) in PYTHON_TYPES:
        return [PYTHON_TYPES[type(value)]]
    return ["integer", "number"] if value % 1 == 0 else ["number"]


def merged(part: Json | bool, beside: Json, word: str) -> Json:
    """One schema for what fits both a part of `word` and the keywords beside `word`."""
    own = part if isinstance(part, dict) else {}
    for one, other in (("additionalProperties", "properties"), ("items", "prefixItems")):
        # Each holds for what the other leaves over in its own schema alone.
        sides = (own, beside), (beside, own)
        if any(this.get(one, True) is not True and other in that for this, that in sides):
            raise UnsupportedError(f"it has {one} and {other} on two sides of {word}")
    both = own | beside
    for name in (name for name in beside if own.get(name, beside[name]) != beside[name]):
        if name == "required":
            both[name] = list(dict.fromkeys([*own[name], *beside[name]]))
        elif name == "allOf":
            both[name] = [*own[name], *beside[name]]
        elif name == "properties":
            both[name] = own[name] | beside[name]
            for key in own[name].keys() & beside[name].keys():
                both[name][key] = {"allOf": [own[name][key], beside[name][key]]}
        else:
            raise UnsupportedError(f"it has {name} both beside and inside {word}")
    return both


def listed_values(schema: Json) -> list[Any] | None:
    if "const" not in schema:
        return schema.get("enum")
    return [value for value in [schema["const"]] if value in schema.get("enum", [value])]


def height(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return max((1 + height(member) for member in inner), default=0)


def fits_bounds(value: Any, schema: Json) -> bool:
    if isinstance(value, str):
        return bool(schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", math.inf))
    numeric = type(value) in (int, float)
    return not numeric or schema.get("minimum", value) <= value <= schema.get("maximum", value)


def are_disjoint(parts: list[Json], root: Json) -> bool:
    """By their types, by their values, or by those of a property that all require."""

    def named(part: Any) -> Json:
        if not isinstance(part, dict):
            return {}
        return merged(resolve(part["$ref"], root), part, "$ref") if "$ref" in part else part

    def apart(schemas: list[Json]) -> bool:
        listed = [None if schema.get("nullable") else listed_values(schema) for schema in schemas]
        values = [v if isinstance(v, Hashable) else type(v) for each in listed for v in each or ()]
        return None not in listed and len(set(values)) == len(values)

    parts = list(map(named, parts))
    types = ["number" if part.get("type") == "integer" else part.get("type") for part in parts]
    if all(name in TYPES and types.count(name) == 1 for name in types) or apart(parts):
        return True
    return all(name == "object" for name in types) and any(
        all(tag in part.get("required", ()) for part in parts)
        and apart([named(part.get("properties", {}).get(tag)) for part in parts])
        for tag in parts[0].get("required", ())
    )
