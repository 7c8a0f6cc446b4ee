"""Checks a finished value against a whole schema, in bounded time.

A schema is a stranger's program. Its unions can branch without end and its patterns can backtrack,
so each keyword runs under one deadline.
"""

import re
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend
from referencing import Registry

from gemkiln.schemas.values import Json

MOST_SECONDS = 1.0
LONGEST_REASON = 300
Keyword = Callable[[Any, Any, Any, Json], Iterator[ValidationError] | None]


def misfit(value: Any, schema: Json) -> str | None:
    """Why the value does not fit, or None if it does."""
    keywords = _Keywords()
    try:
        prepared = keywords.prepared(schema, _keys(value))
        # An empty registry, or jsonschema would fetch a reference that is an address.
        validator = extend(Draft202012Validator, keywords.all())(prepared, registry=Registry())
        error = best_match(validator.iter_errors(value))
    except TimeoutError:
        return "the schema takes too long to check"
    except Exception:  # jsonschema has no one error for a malformed schema
        return "the schema is not valid, so it cannot be checked"
    return error and f"at {error.json_path}, {error.message}"[:LONGEST_REASON]


def _keys(value: Any) -> set[str]:
    """Of every object in the value."""
    own = value if isinstance(value, dict) else {}
    return set(own).union(*map(_keys, value if isinstance(value, list) else own.values()))


class _Keywords:
    """Those of the 2020 draft, with the older drafts' tuples and OpenAPI's `nullable`."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MOST_SECONDS

    def all(self) -> dict[str, Keyword]:
        own = {"pattern": self._pattern, "items": _items, "multipleOf": _multiple_of}
        keywords = {**Draft7Validator.VALIDATORS, **Draft202012Validator.VALIDATORS, **own}
        return {word: self._bounded(keyword) for word, keyword in keywords.items()}

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def _bounded(self, keyword: Keyword) -> Keyword:
        def check(
            validator: Any, given: Any, value: Any, schema: Json
        ) -> Iterator[ValidationError]:
            self._seconds_left()
            if not (value is None and schema.get("nullable") is True):
                yield from keyword(validator, given, value, schema) or ()

        return check

    def _found(self, pattern: str, text: str) -> bool:
        return bool(regex.search(pattern, text, timeout=self._seconds_left(), concurrent=True))

    def _pattern(self, _: Any, pattern: str, value: Any, __: Json) -> Iterator[ValidationError]:
        if isinstance(value, str) and not self._found(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def prepared(self, part: Any, keys: set[str]) -> Any:
        """Without `$schema`, for which jsonschema would change to keywords with no deadline. And
        since it matches keys with `re`, which has no timeout, each key that matches becomes a
        pattern of its own.
        """
        if isinstance(part, list):
            return [self.prepared(inner, keys) for inner in part]
        if not isinstance(part, dict):
            return part
        schema = {
            word: self.prepared(inner, keys)
            for word, inner in part.items()
            if not (word == "$schema" and isinstance(inner, str))
        }
        if isinstance(by_pattern := schema.get("patternProperties"), dict):
            listed = schema["patternProperties"] = {}
            for pattern, inner in by_pattern.items():
                for key in sorted(key for key in keys if self._found(pattern, key)):
                    exact = rf"\A{re.escape(key)}\Z"
                    listed.setdefault(exact, {"allOf": []})["allOf"].append(inner)
        return schema


def _items(validator: Any, items: Any, value: Any, schema: Json) -> Any:
    draft = Draft7Validator if isinstance(items, list) else Draft202012Validator
    return draft.VALIDATORS["items"](validator, items, value, schema)


def _multiple_of(_: Any, step: float, value: Any, __: Json) -> Iterator[ValidationError]:
    """In decimal, as the grammar has it. As floats, 0.3 is no multiple of 0.1."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")
