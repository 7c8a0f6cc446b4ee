"""Keeps a table's row whole when a cell holds a pipe, as in `a || b` or $P(A|B)$.

GitHub's rules cut a row at every pipe, and drop the cells that are then too many. Models seldom
escape those pipes, so the pipes are hidden while the blocks are parsed.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore

from gemkiln_ui.rendering.dollars import formula_at

# The parser has replaced every NUL by then.
HIDDEN = "\0"
PIPE = re.compile(r"(?<!\\)\|")
DELIMITER_ROW = re.compile(r"[ >]*+\|? *+:?-++:? *+(\| *+:?-++:? *+)*\|? *")
SPAN_START = re.compile(r"\\\(|\\.|`+|\$\$?")
LONGEST_ROW = 10_000


def whole_rows_plugin(parser: MarkdownIt) -> None:
    parser.core.ruler.before("block", "hide_pipes", _hide_pipes)
    parser.core.ruler.after("block", "restore_pipes", _restore_pipes)


def _hide_pipes(state: StateCore) -> None:
    lines, columns = state.src.split("\n"), 0
    for number, line in enumerate(lines):
        if not line.strip():
            columns = 0
        elif len(line) > LONGEST_ROW or "|" not in line:
            continue
        elif not columns and number and DELIMITER_ROW.fullmatch(line):
            columns = len(_inner_pipes(line)) + 1
            lines[number - 1] = _with_spans_whole(lines[number - 1], columns)
        elif columns:
            row = _with_spans_whole(line, columns)
            for at in _inner_pipes(row)[
                columns - 1 :
            ]:  # what is still too much joins the last cell
                row = f"{row[:at]}{HIDDEN}{row[at + 1 :]}"
            lines[number] = row
    state.src = "\n".join(lines)


def _restore_pipes(state: StateCore) -> None:
    for token in state.tokens:
        token.content = token.content.replace(HIDDEN, "|")
        token.info = token.info.replace(HIDDEN, "|")


def _inner_pipes(row: str) -> list[int]:
    start, end = len(row) - len(row.lstrip(" \t>")) + 1, len(row.rstrip()) - 1
    return [pipe.start() for pipe in PIPE.finditer(row, start, end)]


def _with_spans_whole(row: str, columns: int) -> str:
    """Hides the pipes in code and formulas, as long as the row keeps a cell for each column."""
    at = 0
    while opening := SPAN_START.search(row, at):
        start, end = opening.start(), _span_end(row, opening)
        span = PIPE.sub(HIDDEN, row[start:end])
        if not span.startswith("`") and span.count("\\|") % 2 == 0:  # LaTeX's norm, and no escape
            span = span.replace("\\|", f"\\{HIDDEN}")
        hidden = row[:start] + span + row[end:]
        if len(_inner_pipes(hidden)) + 1 >= columns:
            row, at = hidden, end
        else:
            at = opening.end()
    return row


def _span_end(row: str, opening: re.Match[str]) -> int:
    if opening[0] == "$":
        found = formula_at(row, opening.start(), len(row))
    elif opening[0].startswith("`"):
        found = re.compile(f"(?<!`){opening[0]}(?!`)").search(row, opening.end())
    elif closing := {"$$": r"\$\$", "\\(": r"\\\)"}.get(opening[0]):
        found = re.compile(closing).search(row, opening.end())
    else:
        found = None
    return (found or opening).end()
