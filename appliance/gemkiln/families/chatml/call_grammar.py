"""Turns tools' schemas into rules for Qwen's calls: a string is bare text, and all else is JSON.

As for Gemma, a tool that lists its parameters takes no others.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from gemkiln.errors import RequestError
from gemkiln.families.chat_format import CallRules
from gemkiln.families.chatml.calls import (
    FUNCTION_CLOSE,
    FUNCTION_OPEN,
    KEY,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
    PYTHON_WORDS,
    arguments_schema,
    standing_alone,
)
from gemkiln.schemas.combine import TYPES, are_disjoint, fits_bounds, listed_values, merged
from gemkiln.schemas.lark import UnsupportedError, literal, searching
from gemkiln.schemas.relax import UNENFORCED, relaxed, without_unknown_formats
from gemkiln.schemas.simplify import simplified
from gemkiln.schemas.subschemas import resolve
from gemkiln.schemas.values import Json

# What Python raises on a keyword whose value has the wrong type, and on endless references.
MALFORMED = (TypeError, ValueError, AttributeError, KeyError, OverflowError, RecursionError)
COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
NOTES = ("title", "description", "default", "examples")
# A rule's parameter has a bit for each property that has been written.
PARAMETER_BITS = 64
JSON_SETTINGS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
COMMON_RULES = [
    f'END: {literal(PARAMETER_CLOSE)} "\\n"',
    f"BARE: /(?s:.*)/ & ~/{searching(PARAMETER_CLOSE)}/",
    "ANY_VALUE: BARE END",
    f'ANY_KEY: {literal(PARAMETER_OPEN)} /{KEY}/ ">\\n"',
    f"any_arguments: (ANY_KEY ANY_VALUE)* {literal(FUNCTION_CLOSE)}",
]


def call_rules(parameters: Mapping[str, Json], strict: Collection[str]) -> CallRules:
    lines, calls, loose = list(COMMON_RULES), [], set()
    for number, (name, schema) in enumerate(parameters.items()):
        try:
            plain = simplified(schema, f"The tool {name}")
            enforced = plain if name in strict else relaxed(plain)
            rules = _ToolRules(without_unknown_formats(enforced), f"tool_{number}")
            rule, is_whole = rules.arguments(), enforced == plain
            lines += rules.lines
        except (*MALFORMED, RequestError) as error:
            if name in strict:
                told = isinstance(error, UnsupportedError | RequestError)
                fault = str(error).rstrip(".") if told else "it is not a valid JSON Schema"
                raise RequestError(
                    f"A call of {name} cannot be held to its parameters: {fault}. "
                    "Simplify the schema, or leave strict out.",
                    param="tools",
                ) from None
            rule, is_whole = "any_arguments", False
        calls.append(f"{_tag(FUNCTION_OPEN, name)} {rule}")
        if not is_whole:
            loose.add(name)
    return CallRules([f"call: {' | '.join(calls)}", *lines], loose)


def _tag(opening: str, name: str) -> str:
    return literal(f"{opening}{name}>\n")


class _ToolRules:
    def __init__(self, root: Json, name: str) -> None:
        self._root, self._name = root, name
        self.lines: list[str] = []

    def arguments(self) -> str:
        """In any order, and each at most once."""
        schema = arguments_schema(self._root)
        for word in (*UNENFORCED, *COMBINING[1:], "enum", "const"):
            if word in schema:
                raise UnsupportedError(f"it has {word}")
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        listed = dict.fromkeys(required, others) | schema.get("properties", {})
        if len(listed) > PARAMETER_BITS:
            raise UnsupportedError(f"it has more than {PARAMETER_BITS} parameters")
        choices, due = [], len(set(required))
        for bit, (key, part) in enumerate(listed.items()):
            if (value := self._value(part)) and re.fullmatch(KEY, key):
                member = f"{_tag(PARAMETER_OPEN, key)} {value}"
                choices.append(f"{member} {self._name}::set_bit({bit}) %if bit_clear({bit})")
            elif bit < due:
                raise UnsupportedError(f"its parameter {key!r:.40} cannot be written")
        is_open = "properties" not in schema or "additionalProperties" in schema
        if is_open and (value := self._value(others)):
            taken = "".join(f" & ~{_tag(PARAMETER_OPEN, key)}" for key in listed)
            choices.append(
                f"{self._named(f'ANY_KEY{taken}', terminal=True)} {value} {self._name}::_"
            )
        choices.append(literal(FUNCTION_CLOSE) + f" %if is_ones([0:{due}])" * bool(due))
        if not listed:  # a rule's parameter must be used
            return self._named(" | ".join(choices).replace("::_", ""), name=self._name)
        self.lines.append(f"{self._name}::_: {' | '.join(choices)}")
        return f"{self._name}::0x0"

    def _named(self, expression: str, *, terminal: bool = False, name: str = "") -> str:
        name = name or f"{self._name}_{len(self.lines)}"
        self.lines.append(f"{name.upper() if terminal else name}: {expression}")
        return name.upper() if terminal else name

    def _value(self, schema: Any) -> str | None:
        """With its closing tag. None if no value can fit."""
        rules = [rule for branch in self._branches(schema) for rule in self._spellings(branch)]
        return self._named(" | ".join(dict.fromkeys(rules))) if rules else None

    def _branches(self, schema: Any) -> Iterator[Json]:
        """Schemas without unions at their top, of which a value must fit one."""
        if schema is False:
            return
        schema = {} if schema is True else {w: v for w, v in schema.items() if w not in NOTES}
        if found := [word for word in UNENFORCED if word in schema]:
            raise UnsupportedError(f"it has {found[0]}")
        if schema.pop("nullable", None) is True:
            yield {"type": "null"}
        if not (word := next((word for word in COMBINING if word in schema), None)):
            yield schema
            return
        given = schema.pop(word)
        parts = [resolve(given, self._root)] if word == "$ref" else given
        if word == "allOf" and len(parts) > 1:  # one part at a time
            parts, schema = parts[:1], schema | {"allOf": parts[1:]}
        choices = [merged(part, schema, word) for part in parts if part is not False]
        if word == "oneOf" and not are_disjoint(choices, self._root):
            raise UnsupportedError("it has oneOf with parts that may overlap; anyOf can be used")
        for choice in choices:
            yield from self._branches(choice)

    def _spellings(self, schema: Json) -> Iterator[str]:
        if not schema:
            yield "ANY_VALUE"
            return
        types, values = schema.get("type", TYPES), listed_values(schema)
        types = [types] if isinstance(types, str) else list(types)
        if unknown := [name for name in types if name not in TYPES]:
            raise UnsupportedError(f"it has the type {unknown[0]!r:.40}")
        if "string" in types:
            yield from self._texts(schema, values)
        for word, value in PYTHON_WORDS.items():
            is_listed = values is None or any(value is listed for listed in values)
            if is_listed and ("null" if value is None else "boolean") in types:
                yield f"{literal(word)} END"
        others = [name for name in types if name != "string"]
        if others and (values is None or not all(isinstance(value, str) for value in values)):
            alone = standing_alone(schema | {"type": others}, self._root)
            yield self._named(f"%json {json.dumps(alone | {'x-guidance': JSON_SETTINGS})}") + " END"

    def _texts(self, schema: Json, values: list[Any] | None) -> Iterator[str]:
        """A text and its closing tag are one terminal, since the text could go on into the tag."""
        if isinstance(grammar := schema.get("x-lark"), str):  # OpenAI's custom tools have one
            yield self._named(f"%lark {{\n{grammar}\n}}") + " END"
            return
        conditions = ["BARE"]
        if values is not None:
            texts = [v for v in values if isinstance(v, str) and fits_bounds(v, schema)]
            if not texts:
                return
            conditions.append("(" + " | ".join(literal(text) or '""' for text in texts) + ")")
        elif schema.keys() & {"minLength", "maxLength"}:
            least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
            if most is not None and most < least:
                return
            conditions.append(f"/(?s:.{{{least},{'' if most is None else int(most)}}})/")
        if "pattern" in schema:
            conditions.append(f"/{searching(schema['pattern'])}/")
        text = f"({' & '.join(conditions)}) END"
        yield self._named(text, terminal=True) if len(conditions) > 1 else "ANY_VALUE"
