"""Writes a schema's strings and patterns into a grammar, as data and never as its syntax."""

import json
import re

ANY_TEXT = "(?s:.*)"
# JSON Schema's classes are ASCII, and a slash or a line break would end the expression.
RESPELLED = {
    **{r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"},
    **{"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n"},
}
OUTSIDE_CLASSES = {".": r"[^\n\r\u2028\u2029]"}
INSIDE_CLASSES = {"[": r"\[", "&": r"\&", "~": r"\~"}
SYMBOL = re.compile(r"\\.|.", re.DOTALL)
CLASS_OR_SYMBOL = re.compile(r"\[(?:\\.|[^\]\\])*\]|\\.|.", re.DOTALL)


class UnsupportedError(ValueError):
    pass


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def special(token_id: int) -> str:
    return f"<[{token_id}]>"


def searching(pattern: str) -> str:
    """An expression for whole strings in which `pattern` is found."""
    symbols, depth = CLASS_OR_SYMBOL.findall(pattern), 0
    for symbol in symbols:
        depth += (symbol == "(") - (symbol == ")")
        if depth < 0 or symbol in ("[", "\\", "[]", "[^]"):
            depth = -1
            break
    if depth:
        raise UnsupportedError("its pattern cannot be read (a bracket is unmatched or empty)")
    starts, ends = symbols[:1] == ["^"], symbols[-1:] == ["$"]
    spelled = "".join(map(_respelled, symbols[starts : len(symbols) - ends]))
    if "|" in symbols and {"^", "$"} & set(symbols):  # an anchor may belong to one branch alone
        starts = ends = True
    return f"{ANY_TEXT * (not starts)}(?:{spelled}){ANY_TEXT * (not ends)}"


def _respelled(symbol: str) -> str:
    if not symbol.startswith("["):
        return (RESPELLED | OUTSIDE_CLASSES).get(symbol, symbol)
    members = SYMBOL.findall(symbol[1:-1])
    return f"[{''.join((RESPELLED | INSIDE_CLASSES).get(member, member) for member in members)}]"
