"""Spells a tool's parameters out for Gemma's template.

Of a property, the template shows the description, the type, `nullable`, a string's `enum`, an
array's `items`, and an object's `properties` and `required`. Whatever else a schema says goes into
the nearest description. A definition that has nothing else is not changed.
"""

import json
from typing import Any

from gemkiln.schemas.combine import listed_values, types_of
from gemkiln.schemas.inline import inlined
from gemkiln.schemas.subschemas import with_each
from gemkiln.schemas.values import Json

NULL = {"type": "null"}
UNIONS = ("anyOf", "oneOf")
# These say nothing about a value.
BOOKKEEPING = ("$schema", "$id", "$anchor", "$comment", "discriminator", "title", "x-lark")


def declaration(tool: Json) -> Json:
    function = tool["function"]
    if not function.get("parameters"):
        return tool
    root, definitions = inlined(function["parameters"])
    root.pop("title", None)  # generators make it from the function's name
    parameters = _shown(_with_branches(_plain(root)) | {"type": "object"})
    parameters.pop("nullable", None)
    # The template has no place for the parameters' own description.
    own, added = function.get("description") or "", parameters.pop("description", "")
    texts = [added] if added.startswith(own) else [own, added]
    if definitions:
        texts.append(f"Definitions: {_json({k: _plain(v) for k, v in definitions.items()})}")
    described = {"description": " ".join(filter(None, texts))} if any(texts) else {}
    return tool | {"function": function | described | {"parameters": parameters}}


def _plain(schema: Json, name: str = "") -> Json:
    """Without bookkeeping, with a choice of null as `nullable`, and with `allOf` merged."""
    plain = {word: value for word, value in schema.items() if word not in BOOKKEEPING}
    title = schema.get("title")
    if isinstance(title, str) and _letters(title) != _letters(name):
        plain.setdefault("description", title)
    if isinstance(types := plain.get("type"), list) and len(types) == 2 and "null" in types:
        plain |= {"type": types[types[0] == "null"], "nullable": True}
    for word in ("allOf", *UNIONS):
        parts = plain.get(word)
        if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
            continue
        others = [part for part in parts if part != NULL]
        rest = {key: value for key, value in plain.items() if key != word}
        joined = _joined([*others, rest]) if word == "allOf" or len(others) == 1 else None
        if joined is not None:
            return _plain(joined | ({"nullable": True} if NULL in parts else {}), name)
    properties = plain.pop("properties") if isinstance(plain.get("properties"), dict) else None
    plain = with_each(plain, _plain)
    if properties is not None:
        plain["properties"] = {
            key: _plain(inner, key) if isinstance(inner, dict) else inner
            for key, inner in properties.items()
        }
    return plain


def _letters(text: str) -> str:
    """Pydantic gives each property its own name as a title."""
    return "".join(filter(str.isalnum, text.lower()))


def _joined(parts: list[Json]) -> Json | None:
    """One schema that says what all of these say, or None if they overlap."""
    joined: Json = {}
    for word, value in (item for part in parts for item in part.items()):
        before = joined.get(word, value)
        if before == value or word == "title":
            joined[word] = value
        elif word == "description":
            joined[word] = f"{before} {value}"
        elif word == "required" and isinstance(before, list) and isinstance(value, list):
            joined[word] = [*before, *(name for name in value if name not in before)]
        elif word == "properties" and isinstance(before, dict) and isinstance(value, dict):
            shared = before.keys() & value.keys()
            joined[word] = before | value | {k: {"allOf": [before[k], value[k]]} for k in shared}
        else:
            return None
    return joined


def _with_branches(root: Json) -> Json:
    """The properties of a union at the root, which the template would show as no parameters."""
    found: dict[str, list[Any]] = {}
    for branch in _branches(root):
        if isinstance(properties := branch.get("properties"), dict):
            for name, inner in properties.items():
                found.setdefault(name, []).append(inner)
    own = root.get("properties", {})
    if not found or not isinstance(own, dict):
        return root
    distinct = {
        name: [*{_json(each): each for each in all_}.values()] for name, all_ in found.items()
    }
    either = {
        name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in distinct.items()
    }
    return root | {"properties": either | own}


def _branches(schema: Json) -> list[Json]:
    unions = (schema[word] for word in UNIONS if isinstance(schema.get(word), list))
    return [branch for union in unions for branch in union if isinstance(branch, dict)]


def _shown(schema: Json) -> Json:
    """For the root or a property."""
    kind, rest = _type(schema), dict(schema)
    shown: Json = {"type": kind}
    rest.pop("type", None)
    if rest.pop("nullable", None):
        shown["nullable"] = True
    if kind == "string" and isinstance(values := _values(schema), list) and values:
        shown["enum"] = values
        rest = {word: value for word, value in rest.items() if word not in ("enum", "const")}
    if kind == "array" and isinstance(rest.get("items"), dict) and "prefixItems" not in rest:
        shown["items"] = _shown_items(rest.pop("items"))
    notes = [str(rest.pop("description", None) or "")]
    if kind == "object":
        # Without `properties`, the template would show the schema's keywords as properties.
        listed = rest.pop("properties") if isinstance(rest.get("properties"), dict) else {}
        shown["properties"] = _shown_properties(listed)
        if isinstance(rest.get("required"), list):
            shown["required"] = rest.pop("required")
        if (others := rest.pop("additionalProperties", False)) is not False:
            keys = "Any other key" if listed else "Any key"
            notes.append(
                f"{keys}, with a value that fits {_json(others)}."
                if isinstance(others, dict) and others
                else f"{keys}, with any value."
            )
    if rest:
        notes.append(f"Schema: {_json(rest)}")
    return shown | ({"description": " ".join(filter(None, notes))} if any(notes) else {})


def _shown_properties(properties: Json) -> Json:
    """One whose schema is `false` cannot be given."""
    return {
        name: _shown(inner if isinstance(inner, dict) else {})
        for name, inner in properties.items()
        if inner is not False
    }


def _shown_items(schema: Json) -> Json:
    """The template shows every keyword of an array's items, but for one whose value is null."""
    if _type(schema) == "object" or None in schema.values() or "required" in schema:
        return _shown(schema)
    return schema | ({"type": _type(schema)} if "type" in schema else {})


def _values(schema: Json) -> list[Any] | None:
    return listed_values(schema) if isinstance(schema.get("enum", []), list) else None


def _type(schema: Json) -> str:
    """The template needs one, and would show none as an empty string."""
    given = schema.get("type")
    if given and isinstance(given, str | list):
        kinds = [given] if isinstance(given, str) else list(map(str, given))
    elif values := _values(schema):
        kinds = [types_of(value)[0] for value in values]
    elif branches := _branches(schema):
        kinds = [kind for branch in branches for kind in _type(branch).split(" or ")]
    elif schema.keys() & {"properties", "additionalProperties"}:
        kinds = ["object"]
    else:
        kinds = ["array" if schema.keys() & {"items", "prefixItems"} else "any"]
    return "any" if "any" in kinds else " or ".join(dict.fromkeys(map(str.lower, kinds)))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
