"""Turns a tool's JSON Schema into rules for the syntax in which Gemma writes arguments.

That syntax is not JSON, so llguidance's own schema compiler serves for numbers only. The rules
allow a subset of the valid values: an object that lists properties has no others, unless its
schema asks for them.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from gemkiln.errors import RequestError
from gemkiln.families.gemma.call_syntax import BARE_KEY, INTEGER, JSON_KEY, NUMBER, TERMINALS
from gemkiln.schemas.combine import (
    TYPES,
    are_disjoint,
    fits_bounds,
    height,
    listed_values,
    merged,
    types_of,
)
from gemkiln.schemas.lark import UnsupportedError, literal, searching
from gemkiln.schemas.relax import UNENFORCED
from gemkiln.schemas.subschemas import resolve
from gemkiln.schemas.values import MAX_DEPTH, Json

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
CONSTRAINTS = (
    *("type", "enum", "const", "properties", "required", "additionalProperties", "$ref"),
    *("items", "prefixItems", "minItems", "maxItems", "pattern", "minLength", "maxLength"),
    *("anyOf", "oneOf", "allOf", *BOUNDS),
)
FILTERS = ("minLength", "maxLength", "minimum", "maximum")
# What Python raises on a keyword whose value has the wrong type.
MALFORMED = (TypeError, ValueError, AttributeError, KeyError, OverflowError)
# A rule's parameter has a bit for each property that has been written.
PARAMETER_BITS = 64
MOST_RULES = 50_000
# Of rules that name each other, which llguidance follows by recursion.
LONGEST_CHAIN = 5000

# A Lark expression, or None where no value can fit.
Rule = str | None


class ArgumentRules:
    def __init__(self, quote: str) -> None:
        self.lines = list(TERMINALS)
        # Whether the last schema had a part for which any value is allowed instead.
        self.gave_way = self._lenient = False
        self._quote = quote
        self._root: Json = {}
        self._names: dict[str, str] = {}
        self._chains: dict[str, int] = {}
        self._made: dict[tuple[str, int], Rule] = {}
        # The rules for any value at each depth, which all tools share.
        self.any_arguments = self._value({}, 0)
        self._shared = self._made

    def arguments(self, schema: Json, *, lenient: bool = False) -> Rule:
        """If `lenient`, a part of the schema that cannot be followed takes any value."""
        self._root, self._lenient, self.gave_way = schema, lenient, False
        self._made = dict(self._shared)
        try:
            return self._value(schema, 0)
        except RecursionError:
            # From the bottom up, each depth finds the rules for the next one ready.
            self._made = dict(self._shared)
            return [self._value(schema, depth) for depth in range(MAX_DEPTH, -1, -1)][-1]

    def _named(self, expression: str, prefix: str = "rule") -> str:
        if expression not in self._names:
            name = f"{prefix}_{len(self.lines)}"
            used = (self._chains.get(other, 0) for other in re.findall(r"rule_\d+", expression))
            self._chains[name] = 1 + max(used, default=0)
            if len(self.lines) >= MOST_RULES or self._chains[name] > LONGEST_CHAIN:
                raise UnsupportedError("it is too large")
            self._names[expression] = name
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
            try:
                null = '"null"' if schema.get("nullable") is True and depth else None
                self._made[key] = self._either([self._alternatives(schema, depth), null])
            except (*MALFORMED, RequestError):
                if not self._lenient:
                    raise
                self._made[key], self.gave_way = self._value({}, depth), True
        return self._made[key]

    def _alternatives(self, schema: Json, depth: int) -> Rule:
        if found := [word for word in UNENFORCED if word in schema]:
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
        beside = {name: schema[name] for name in CONSTRAINTS if name in schema and name != word}
        if word == "allOf" and len(parts) > 1:  # one part at a time
            parts, beside = parts[:1], beside | {"allOf": parts[1:]}
        choices = [merged(part, beside, word) for part in parts if part is not False]
        if word == "oneOf" and not are_disjoint(choices, self._root):
            raise UnsupportedError("it has oneOf with parts that may overlap; anyOf can be used")
        return self._either(self._value(part, depth) for part in choices)

    def _listed(self, schema: Json, types: list[str], depth: int) -> Rule:
        if others := [name for name in CONSTRAINTS[3:] if name in schema and name not in FILTERS]:
            raise UnsupportedError(f"it has {others[0]} beside a list of values")
        allowed = [
            v
            for v in listed_values(schema) or ()
            if set(types_of(v)) & set(types) and fits_bounds(v, schema)
        ]
        allowed = [value for value in allowed if depth + height(value) <= MAX_DEPTH]
        # As one terminal, since the parser follows only so many alternatives at once.
        strings = [value for value in allowed if isinstance(value, str) and value]
        texts = " | ".join(map(literal, strings))
        quoted = texts and f"{self._quote} {self._named(texts, 'TEXT')} {self._quote}"
        texts = " | ".join(literal(literal(value)) for value in strings)
        rest = (value for value in allowed if not (isinstance(value, str) and value))
        return self._either(
            [quoted, texts and self._named(texts, "TEXT"), *map(self._constant, rest)]
        )

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote} {literal(value)} {self._quote}"
        if isinstance(value, list):
            return f"ARRAY_OPEN {' COMMA '.join(map(self._constant, value))} ARRAY_CLOSE"
        if isinstance(value, dict):
            members = (f"{self._key(key)} {self._constant(value[key])}" for key in _ordered(value))
            return f"OBJECT_OPEN {' COMMA '.join(members)} OBJECT_CLOSE"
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
        quoted = f"{self._quote} {self._named(text, 'TEXT')} {self._quote}"
        # With JSON's escapes, a length or a pattern would not be that of the text.
        is_free = not least and most is None and "pattern" not in schema
        return self._either([quoted, "JSON_STRING" if is_free else None])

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
        listed = " COMMA ".join(map(str, first))
        if item is None or most == len(first):
            return f"ARRAY_OPEN {listed} ARRAY_CLOSE" if least <= len(first) else None
        written = len(first) or 1
        counts = f"{max(0, least - written)},{'' if most is None else most - written}"
        more = "" if most == written else f"(COMMA {item}){{{counts}}}"
        body = f"({listed or item} {more} COMMA?){'' if least or first else '?'}"
        return f"ARRAY_OPEN {body} ARRAY_CLOSE"

    def _object(self, schema: Json, depth: int) -> Rule:
        listed, required = schema.get("properties", {}), dict.fromkeys(schema.get("required", ()))
        properties = dict.fromkeys(required, schema.get("additionalProperties", True)) | listed
        values = {name: self._value(properties[name], depth + 1) for name in _ordered(properties)}
        if not all(values[name] for name in required):
            return None
        members = {name: f"{self._key(name)} {value}" for name, value in values.items() if value}
        # At the root, an empty list of properties is a function without arguments.
        is_closed = listed or (depth == 0 and "properties" in schema)
        other = self._value(schema.get("additionalProperties", not is_closed), depth + 1)
        others = [f"{self._other_key(values)} {other}"] if other else []
        if not members:
            body = "".join(f"({member} (COMMA {member})* COMMA?)?" for member in others)
            return f"OBJECT_OPEN {body} OBJECT_CLOSE"
        due = [member for name, member in members.items() if name in required]
        optional = [member for name, member in members.items() if name not in required]
        return f"OBJECT_OPEN {self._any_order(due, optional, others)}"

    def _any_order(self, due: list[str], optional: list[str], others: list[str]) -> str:
        """Up to the object's end. In a fixed order, a property that came early would shut out
        those before it, and the call would lose arguments without a word.
        """
        # Required members for which there are no bits come first, in order.
        fixed, due = due[:-PARAMETER_BITS], due[-PARAMETER_BITS:]
        end = f"OBJECT_CLOSE %if is_ones([0:{len(due)}])" if due else "OBJECT_CLOSE"
        members, identity = [*due, *optional], repr((due, optional, others))
        if identity not in self._names:
            name = self._names[identity] = f"members_{len(self.lines)}"
            once = [
                f"{member} after_{name}::set_bit({bit}) %if bit_clear({bit})"
                for bit, member in enumerate(members[:PARAMETER_BITS])
            ]
            freely = [f"{member} after_{name}::_" for member in members[PARAMETER_BITS:] + others]
            self.lines.append(f"{name}::_: {' | '.join([*once, *freely, end])}")
            self.lines.append(f"after_{name}::_: COMMA {name}::_ | {end}")
        return " COMMA ".join([*fixed, f"{self._names[identity]}::0x0"])

    def _key(self, name: str) -> str:
        """With its colon."""
        spellings = [literal(name)] if BARE_KEY.fullmatch(name) else []
        spellings.append(literal(json.dumps(name, ensure_ascii=False)))
        plain = self._named(f"({' | '.join(spellings)}) COLON", "KEY")
        return plain if len(spellings) > 1 else f"({plain} | {self._constant(name)} COLON)"

    def _other_key(self, names: Iterable[str]) -> Rule:
        """Any but these, whose values have rules of their own."""
        taken = " | ".join(filter(None, map(literal, names)))
        bare, in_json, quoted = (
            f"(/{pattern}/ & ~{self._named(taken, 'TEXT')})" if taken else f"/{pattern}/"
            for pattern in (BARE_KEY.pattern, JSON_KEY, "(?s:.+)")
        )
        plain = self._named(f'({bare} | "\\"" {in_json} "\\"") COLON', "KEY")
        return self._either(
            [plain, f"{self._quote} {self._named(quoted, 'TEXT')} {self._quote} COLON"]
        )


def _ordered(names: Iterable[str]) -> list[str]:
    return sorted(names, key=str.lower)
