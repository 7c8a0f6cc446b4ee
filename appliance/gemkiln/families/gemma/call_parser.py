"""Reads a tool call, `call:name{key:value,...}`, in the syntax of call_syntax.py."""

import json
import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gemkiln.families.chat_format import Call
from gemkiln.families.gemma.call_syntax import JSON_STRING
from gemkiln.schemas.values import MAX_DEPTH, TOOL_NAME

PUNCTUATION = re.compile(r"[{}\[\],:]")
SYMBOL = re.compile(f"({JSON_STRING}|{PUNCTUATION.pattern})")
NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class _Quoted:
    text: str


_Symbols = deque[str | _Quoted]


def parse_call(parts: Sequence[str]) -> Call | None:
    """`parts` alternate between what lies outside quotes and what lies inside."""
    symbols = deque(_symbols(parts))
    try:
        for expected in ("call", ":"):
            _expect(symbols, expected)
        name, arguments = _key(symbols), _value(symbols, 0)
    except (ValueError, IndexError):
        return None
    whole = not symbols and isinstance(arguments, dict) and TOOL_NAME.fullmatch(name)
    return Call(name, arguments) if whole else None


def _symbols(parts: Sequence[str]) -> Iterator[str | _Quoted]:
    for index, part in enumerate(parts):
        if index % 2:
            yield _Quoted(part)
            continue
        for number, piece in enumerate(SYMBOL.split(part)):
            if number % 2 and piece.startswith('"'):
                yield _Quoted(json.loads(piece))
            elif bare := piece.strip(" \t\n"):
                yield bare


def _expect(symbols: _Symbols, expected: str) -> None:
    if symbols.popleft() != expected:
        raise ValueError(expected)


def _key(symbols: _Symbols) -> str:
    symbol = symbols.popleft()
    if isinstance(symbol, _Quoted):
        return symbol.text
    if PUNCTUATION.fullmatch(symbol):
        raise ValueError(symbol)
    return symbol


def _value(symbols: _Symbols, depth: int) -> Any:
    symbol = symbols.popleft()
    if depth > MAX_DEPTH:
        raise ValueError(depth)
    if isinstance(symbol, _Quoted):
        return symbol.text
    if symbol == "[":
        return [_value(symbols, depth + 1) for _ in _items(symbols, "]")]
    if symbol == "{":
        members = {}
        for _ in _items(symbols, "}"):
            key = _key(symbols)
            _expect(symbols, ":")
            members[key] = _value(symbols, depth + 1)
        return members
    if symbol in WORDS:
        return WORDS[symbol]
    number = NUMBER.fullmatch(symbol)
    if number and not any(number.groups()):
        return int(symbol)
    if not (number and math.isfinite(float(symbol))):
        raise ValueError(symbol)
    return float(symbol)


def _items(symbols: _Symbols, closer: str) -> Iterator[None]:
    """Pauses wherever an item is due, and takes the commas and the closer."""
    while symbols[0] != closer:
        yield
        if symbols[0] != closer:
            _expect(symbols, ",")
    symbols.popleft()
