"""Turns a tool's JSON Schema into rules for the syntax in which Gemma writes arguments.

That syntax is not JSON: keys are bare, and strings lie between quote tokens with nothing escaped.
So llguidance's own schema compiler serves for numbers only. The rules allow a subset of the valid
values: an object has only the properties that it lists, in the order of the chat template.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from gemkiln.prompt.values import MAX_DEPTH, Json, resolve

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
UNSUPPORTED = (
    *("not", "if", "contains", "uniqueItems", "additionalItems", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
)
CONSTRAINTS = (
    *("type", "enum", "const", "properties", "required", "additionalProperties", "$ref"),
    *("items", "prefixItems", "minItems", "maxItems", "pattern", "minLength", "maxLength"),
    *("anyOf", "oneOf", "allOf", *BOUNDS),
)
PYTHON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
BARE_KEY = re.compile(r"[\w$@.-]+", re.ASCII)
# Short enough to stay finite as a float.
INTEGER = r"-?(?:0|[1-9][0-9]{0,30})"
NUMBER = INTEGER + r"(?:\.[0-9]{1,30})?(?:[eE][-+]?[0-9]{1,2})?"
ANY_TEXT = "(?s:.*)"
# JSON Schema's classes are ASCII, and a slash or a line break would end the expression.
RESPELLED = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n", "\r": r"\r"}
MOST_RULES = 50_000

# A Lark expression, or None where no value can fit.
Rule = str | None


class UnsupportedError(ValueError):
    pass


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


class ArgumentRules:
    def __init__(self, quote: str) -> None:
        self.lines: list[str] = []
        self._quote = quote
        self._root: Json = {}
        self._names: dict[str, str] = {}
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
            if len(self.lines) == MOST_RULES:
                raise UnsupportedError("it is too large")
            self._names[expression] = f"{prefix}_{len(self.lines)}"
            self.lines.append(f"{self._names[expression]}: {expression}")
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
            return self._listed(schema, types)
        return self._either(self._typed(name, schema, depth) for name in types)

    def _combined(self, schema: Json, word: str, depth: int) -> Rule:
        parts = [resolve(schema[word], self._root)] if word == "$ref" else schema[word]
        if word == "allOf" and len(parts) > 1:
            raise UnsupportedError("it has allOf with several parts")
        if word == "oneOf" and not ("discriminator" in schema or _are_disjoint(parts)):
            raise UnsupportedError("it has oneOf with parts that may overlap; anyOf can be used")
        beside = {name: schema[name] for name in CONSTRAINTS if name in schema and name != word}
        merged = []
        possible: list[Json] = [{} if part is True else part for part in parts if part is not False]
        for part in possible:
            if clashing := [
                name for name in beside if part.get(name, beside[name]) != beside[name]
            ]:
                raise UnsupportedError(f"it has {clashing[0]} both beside and inside {word}")
            merged.append(part | beside)
        return self._either(self._value(part, depth) for part in merged)

    def _listed(self, schema: Json, types: list[str]) -> Rule:
        if others := [name for name in CONSTRAINTS[3:] if name in schema]:
            raise UnsupportedError(f"it has {others[0]} beside a list of values")
        values = [schema["const"]] if "const" in schema else schema["enum"]
        allowed = (value for value in values if value in schema.get("enum", values))
        return self._either(self._constant(v) for v in allowed if _types_of(v) & set(types))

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
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        if most is not None and most < least:
            return None
        text = f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"
        if "pattern" in schema:
            text += f" & /{_searching(schema['pattern'])}/"
        return f"{self._quote} {self._named(text, 'TEXT')} {self._quote}"

    def _array(self, schema: Json, depth: int) -> Rule:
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


def _are_disjoint(parts: list[Any]) -> bool:
    """By their types, or by their constants."""
    if all("const" in part for part in parts):
        return all(
            one["const"] != other["const"] for n, one in enumerate(parts) for other in parts[:n]
        )
    types = ["number" if part.get("type") == "integer" else part.get("type") for part in parts]
    return all(name in TYPES and types.count(name) == 1 for name in types)


def _searching(pattern: str) -> str:
    """An expression for whole strings in which `pattern` is found."""
    try:
        re.compile(pattern)  # so that its brackets cannot reach outside it
    except re.error as error:
        raise UnsupportedError(f"its pattern cannot be read ({error})") from None
    symbols = re.findall(r"\\.|.", pattern, re.DOTALL)
    starts, ends = symbols[:1] == ["^"], symbols[-1:] == ["$"]
    spelled = "".join(RESPELLED.get(s, s) for s in symbols[starts : len(symbols) - ends])
    if "|" in symbols and {"^", "$"} & set(symbols):  # an anchor may belong to one branch alone
        starts = ends = True
    return f"{ANY_TEXT * (not starts)}(?:{spelled}){ANY_TEXT * (not ends)}"
