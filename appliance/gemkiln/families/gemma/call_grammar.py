"""Turns a tool's JSON Schema into rules for the syntax in which Gemma writes arguments.

That syntax is not JSON: keys are bare, and strings lie between quote tokens with nothing escaped.
So llguidance's own schema compiler serves for numbers only. The rules allow a subset of the valid
values: an object has only the properties that it lists, in the order of the chat template.
"""

import json
import math
import re
from collections.abc import Hashable, Iterable
from typing import Any

from gemkiln.schemas.lark import UnsupportedError, literal, searching
from gemkiln.schemas.subschemas import resolve
from gemkiln.schemas.values import MAX_DEPTH, Json

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
UNSUPPORTED = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
)
CONSTRAINTS = (
    *("type", "enum", "const", "properties", "required", "additionalProperties", "$ref"),
    *("items", "prefixItems", "minItems", "maxItems", "pattern", "minLength", "maxLength"),
    *("anyOf", "oneOf", "allOf", *BOUNDS),
)
FILTERS = ("minLength", "maxLength", "minimum", "maximum")
PYTHON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
BARE_KEY = re.compile(r"[\w$@.-]+", re.ASCII)
# Short enough to stay finite as a float.
INTEGER = r"-?(?:0|[1-9][0-9]{0,30})"
NUMBER = INTEGER + r"(?:\.[0-9]{1,30})?(?:[eE][-+]?[0-9]{1,2})?"
MOST_RULES = 50_000
# Of rules that name each other, which llguidance follows by recursion.
LONGEST_CHAIN = 5000

# A Lark expression, or None where no value can fit.
Rule = str | None


class ArgumentRules:
    def __init__(self, quote: str) -> None:
        self.lines: list[str] = []
        self._quote = quote
        self._root: Json = {}
        self._names: dict[str, str] = {}
        self._chains: dict[str, int] = {}
        self._made: dict[tuple[str, int], Rule] = {}

    def arguments(self, schema: Json) -> Rule:
        self._root, self._made = schema, {}
        try:
            return self._value(schema, 0)
        except RecursionError:
            # From the bottom up, each depth finds the rules for the next one ready.
            self._made = {}
            return [self._value(schema, depth) for depth in range(MAX_DEPTH, -1, -1)][-1]

    def _named(self, expression: str, prefix: str = "rule") -> str:
        if expression not in self._names:
            name = self._names[expression] = f"{prefix}_{len(self.lines)}"
            used = (self._chains.get(other, 0) for other in re.findall(r"rule_\d+", expression))
            self._chains[name] = 1 + max(used, default=0)
            if len(self.lines) == MOST_RULES or self._chains[name] > LONGEST_CHAIN:
                raise UnsupportedError("it is too large")
            self.lines.append(f"{name}: {expression}")
        return self._names[expression]

    def _either(self, options: Iterable[Rule]) -> Rule:
        possible = " | ".join(dict.fromkeys(filter(None, options)))
        return self._named(possible) if possible else None

    def _value(self, schema: Any, depth: int) -> Rule:
        """Recursion is unrolled, so that no value is deeper than the parser takes."""
        if schema is False or depth > MAX_DEPTH:
            return None
        key = json.dumps(schema := {} if schema is True else schema), depth
        if key not in self._made:
            self._made[key] = None  # for a reference that leads straight back here
            null = '"null"' if schema.get("nullable") is True and depth else None
            self._made[key] = self._either([self._alternatives(schema, depth), null])
        return self._made[key]

    def _alternatives(self, schema: Json, depth: int) -> Rule:
        if found := [word for word in UNSUPPORTED if schema.get(word, False) is not False]:
            raise UnsupportedError(f"it has {found[0]}")
        for word in ("$ref", "allOf", "anyOf", "oneOf"):
            if word in schema:
                return self._combined(schema, word, depth)
        types = schema.get("type", TYPES)
        types = [types] if isinstance(types, str) else types
        if unknown := [name for name in types if name not in TYPES]:
            raise UnsupportedError(f"it has the type {unknown[0]!r:.40}")
        if depth == 0:
            types = [name for name in types if name == "object"]
        if "enum" in schema or "const" in schema:
            return self._listed(schema, types, depth)
        return self._either(self._typed(name, schema, depth) for name in types)

    def _combined(self, schema: Json, word: str, depth: int) -> Rule:
        parts = [resolve(schema[word], self._root)] if word == "$ref" else schema[word]
        if word == "allOf" and len(parts) > 1:
            raise UnsupportedError("it has allOf with several parts")
        beside = {name: schema[name] for name in CONSTRAINTS if name in schema and name != word}
        merged = [_merged(part, beside, word) for part in parts if part is not False]
        if word == "oneOf" and not _are_disjoint(merged, self._root):
            raise UnsupportedError("it has oneOf with parts that may overlap; anyOf can be used")
        return self._either(self._value(part, depth) for part in merged)

    def _listed(self, schema: Json, types: list[str], depth: int) -> Rule:
        if others := [name for name in CONSTRAINTS[3:] if name in schema and name not in FILTERS]:
            raise UnsupportedError(f"it has {others[0]} beside a list of values")
        allowed = [
            v for v in _values(schema) or () if _types_of(v) & set(types) and _fits(v, schema)
        ]
        allowed = [value for value in allowed if depth + _height(value) <= MAX_DEPTH]
        # As one terminal, since the parser follows only so many alternatives at once.
        texts = " | ".join(literal(value) for value in allowed if isinstance(value, str) and value)
        quoted = texts and f"{self._quote} {self._named(texts, 'TEXT')} {self._quote}"
        rest = (value for value in allowed if not (isinstance(value, str) and value))
        return self._either([quoted, *map(self._constant, rest)])

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote} {literal(value)} {self._quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f"{self._key(key)} {self._constant(value[key])}" for key in _ordered(value))
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return literal(json.dumps(value, allow_nan=False))

    def _typed(self, name: str, schema: Json, depth: int) -> Rule:
        if name == "object":
            return self._object(schema, depth)
        if name == "array":
            return self._array(schema, depth)
        if name == "string":
            return self._string(schema)
        if name in ("boolean", "null"):
            return '"true" | "false"' if name == "boolean" else '"null"'
        if bounds := {word: schema[word] for word in BOUNDS if word in schema}:
            compact = {"type": name, "x-guidance": {"whitespace_flexible": False}}
            return self._named(f"%json {json.dumps(bounds | compact)}")
        return f"/{INTEGER if name == 'integer' else NUMBER}/"

    def _string(self, schema: Json) -> Rule:
        if isinstance(grammar := schema.get("x-lark"), str):  # OpenAI's custom tools have one
            nested = self._named(f"%lark {{\n{grammar}\n}}")
            return f"{self._quote} {nested} {self._quote}"
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        if most is not None and most < least:
            return None
        text = f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"
        if "pattern" in schema:
            text += f" & /{searching(schema['pattern'])}/"
        return f"{self._quote} {self._named(text, 'TEXT')} {self._quote}"

    def _array(self, schema: Json, depth: int) -> Rule:
        if isinstance(schema.get("items"), list):  # a tuple, as drafts before 2020 wrote it
            schema = schema | {
                "prefixItems": schema["items"],
                "items": schema.get("additionalItems", True),
            }
        first = [self._value(item, depth + 1) for item in schema.get("prefixItems", ())]
        item = self._value(schema.get("items", True), depth + 1)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        first = first[:most]
        if None in first or (most is not None and most < least):
            return None
        listed = ' "," '.join(map(str, first))
        if item is None or most == len(first):
            return f'"[" {listed} "]"' if least <= len(first) else None
        written = len(first) or 1
        more = (
            f'("," {item})'
            + f"{{{max(0, least - written)},{'' if most is None else most - written}}}"
        )
        body = f"{listed or item} {'' if most == written else more}"
        return f'"[" ({body}){"" if least or first else "?"} "]"'

    def _object(self, schema: Json, depth: int) -> Rule:
        required, other = schema.get("required", []), schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, other) | schema.get("properties", {})
        if not properties and "properties" not in schema:
            value = self._value(other, depth + 1)
            key = self._either([f"/{BARE_KEY.pattern}/", self._string({})])
            return f'"{{" ({key} ":" {value} ("," {key} ":" {value})*)? "}}"' if value else '"{}"'
        # From the last property back: what may follow a member, and what may come first.
        following, leading = "", ""
        for name in reversed(_ordered(properties)):
            value = self._value(properties[name], depth + 1)
            if value is None and name in required:
                return None
            if value:
                member, optional = f"{self._key(name)} {value}", name not in required
                skipped = leading if optional else None
                leading = self._either([f"{member} {following}", skipped]) or ""
                following = self._named(f'("," {member}){"?" * optional} {following}')
        return f'"{{" {leading}{"?" * bool(leading and not required)} "}}"'

    def _key(self, name: str) -> str:
        return literal(f"{name}:") if BARE_KEY.fullmatch(name) else f'{self._constant(name)} ":"'


def _ordered(names: Iterable[str]) -> list[str]:
    return sorted(names, key=str.lower)


def _types_of(value: Any) -> set[str]:
    if type(value) in PYTHON_TYPES:
        return {PYTHON_TYPES[type(value)]}
    return {"number", "integer"} if value % 1 == 0 else {"number"}


def _merged(part: Json | bool, beside: Json, word: str) -> Json:
    own = part if isinstance(part, dict) else {}
    for one, other in (("additionalProperties", "properties"), ("items", "prefixItems")):
        # Each holds for what the other leaves over in its own schema alone.
        if (one in own and other in beside) or (one in beside and other in own):
            raise UnsupportedError(f"it has {one} and {other} on two sides of {word}")
    for name in beside:
        if name != "required" and own.get(name, beside[name]) != beside[name]:
            raise UnsupportedError(f"it has {name} both beside and inside {word}")
    required = list(dict.fromkeys([*own.get("required", ()), *beside.get("required", ())]))
    return own | beside | ({"required": required} if required else {})


def _values(schema: Json) -> list[Any] | None:
    if "const" not in schema:
        return schema.get("enum")
    return [value for value in [schema["const"]] if value in schema.get("enum", [value])]


def _height(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return max((1 + _height(member) for member in inner), default=0)


def _fits(value: Any, schema: Json) -> bool:
    if isinstance(value, str):
        return bool(schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", math.inf))
    numeric = type(value) in (int, float)
    return not numeric or schema.get("minimum", value) <= value <= schema.get("maximum", value)


def _are_disjoint(parts: list[Json], root: Json) -> bool:
    """By their types, by their values, or by those of a property that all require."""

    def named(part: Any) -> Json:
        if not isinstance(part, dict):
            return {}
        return _merged(resolve(part["$ref"], root), part, "$ref") if "$ref" in part else part

    def apart(schemas: list[Json]) -> bool:
        listed = [None if schema.get("nullable") else _values(schema) for schema in schemas]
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
