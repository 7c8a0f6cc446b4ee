"""A reply's Markdown as HTML in which the reply has no markup and no address that loads."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markupsafe import Markup, escape
from math_core import LatexError, LatexToMathML
from mdit_py_plugins.dollarmath import dollarmath_plugin
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from gemkiln_ui.rendering.dollars import formula_at
from gemkiln_ui.rendering.table_rows import whole_rows_plugin

LINK = re.compile(r"(https?://|mailto:)", re.IGNORECASE)
BRACKETED_MATHS = re.compile(
    r"\\\((.{1,2000}?)\\\)|\\\[(\s.{1,4000}?|.{0,99}[=^_\\].{0,999}?)\\\]", re.DOTALL
)
BLOCK_DELIMITERS = {"$$": "$$", "\\[": "\\]"}
LINE_BREAK = re.compile(r"<br ?/?>")
# Some lexers take seconds on a long or odd text.
LONGEST_HIGHLIGHTED = 20_000
CODE_STYLES = {"": "default", ".dark": "github-dark"}

_latex = LatexToMathML(id_prefix="equation-")


@lru_cache(maxsize=512)
def markdown(text: str) -> Markup:
    return unremembered_markdown(text)


def unremembered_markdown(text: str) -> Markup:
    """For a reply that is growing, whose every length would fill the cache."""
    return Markup(_parser.render(text))


def code_colours() -> str:
    rules = []
    for scope, style in CODE_STYLES.items():
        selector = f"{scope or 'body:not(.dark)'} .code"
        rules += HtmlFormatter(style=style).get_token_style_defs(selector)
    return "\n".join(rule for rule in rules if ".err " not in rule)


def _maths(latex: str, *, block: bool) -> str:
    try:
        formula = _latex.convert_with_local_state(latex, displaystyle=block)
    except LatexError:
        formula = f"<code>{escape(latex)}</code>"
    return f'<span class="{"formula" if block else "inline-formula"}">{formula}</span>'


def _bracketed_maths(state: StateInline, silent: bool) -> bool:
    """LaTeX's own delimiters. In \\[1\\] they are Markdown's escapes."""
    if not (found := BRACKETED_MATHS.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("math_inline" if found[1] else "math_inline_double", "math", 0)
        token.content = found[1] or found[2]
    state.pos = found.end()
    return True


def _maths_block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """It may interrupt a paragraph, and a line of it that begins with a sign is no list."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].strip()

    opening = line(start)[:2]
    closing = BLOCK_DELIMITERS.get(opening)
    if not closing or closing in line(start)[2:] or state.is_code_block(start):
        return False
    later = takewhile(lambda number: not state.isEmpty(number), range(start + 1, end))
    last = next((number for number in later if closing in line(number)), None)
    if last is None or not line(last).endswith(closing):
        return False
    if not silent:
        token = state.push("math_block", "math", 0)
        token.content = "\n".join(map(line, range(start, last + 1)))[2:-2]
        state.line = last + 1
    return True


def _single_dollar(state: StateInline, silent: bool) -> bool:
    """A sign that opens no formula is text. Double signs are left to the plugin."""
    if state.src[state.pos] != "$" or state.src.startswith("$$", state.pos):
        return False
    found = formula_at(state.src, state.pos, state.posMax)
    if found and not silent:
        state.push("math_inline", "math", 0).content = found[1]
    elif not silent:
        state.pending += "$"
    state.pos = found.end() if found else state.pos + 1
    return True


def _line_break(state: StateInline, silent: bool) -> bool:
    """The one tag that is obeyed, since a table's cell has no other way to break a line."""
    if not (found := LINE_BREAK.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos = found.end()
    return True


def _formula(_: RendererHTML, tokens: Sequence[Token], at: int, *_rest: Any) -> str:
    return _maths(tokens[at].content.strip(), block=tokens[at].type != "math_inline")


def _code(_: RendererHTML, tokens: Sequence[Token], at: int, *_rest: Any) -> str:
    code, language = tokens[at].content, tokens[at].info.strip().partition(" ")[0]
    shown = str(escape(code))
    if len(code) <= LONGEST_HIGHLIGHTED:
        with suppress(ClassNotFound):
            lexer = get_lexer_by_name(language, stripnl=False)
            shown = highlight(code, lexer, HtmlFormatter(nowrap=True))
    return (
        f'<div class="code"><header><span>{escape(language)}</span>'
        '<button type="button" data-action="copy-code">Copy</button></header>'
        f'<pre tabindex="0"><code>{shown}</code></pre></div>'
    )


def _link(address: object) -> str:
    return f'<a href="{escape(address)}" target="_blank" rel="noopener noreferrer">'


def _link_open(_: RendererHTML, tokens: Sequence[Token], at: int, *_rest: Any) -> str:
    return _link(tokens[at].attrs["href"])


def _image(_: RendererHTML, tokens: Sequence[Token], at: int, *_rest: Any) -> str:
    """As a link, which loads nothing until it is followed."""
    source, words = tokens[at].attrs["src"], tokens[at].content
    return f"{_link(source)}[picture: {escape(words or source)}]</a>"


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(LINK.match(url))


def _build_parser() -> MarkdownIt:
    parser = _Parser("gfm-like", {"html": False, "breaks": True})
    parser.linkify.set({"fuzzy_link": False})  # type: ignore[union-attr]  # main.py is no site
    # These settings keep a restaurant's "$$ or $$$" from being a formula.
    dollarmath_plugin(
        parser, allow_labels=False, allow_space=False, allow_digits=False, double_inline=True
    )
    parser.inline.ruler.before("escape", "bracketed_maths", _bracketed_maths)
    parser.inline.ruler.before("math_inline", "single_dollar", _single_dollar)
    whole_rows_plugin(parser)
    parser.block.ruler.before("math_block", "maths_block", _maths_block, {"alt": ["paragraph"]})
    parser.inline.ruler.before("autolink", "line_break", _line_break)
    for kind in ("math_inline", "math_inline_double", "math_block"):
        parser.add_render_rule(kind, _formula)
    for kind in ("fence", "code_block"):
        parser.add_render_rule(kind, _code)
    parser.add_render_rule("link_open", _link_open)
    parser.add_render_rule("image", _image)
    parser.add_render_rule("table_open", lambda *_: '<div class="wide" tabindex="0"><table>')
    parser.add_render_rule("table_close", lambda *_: "</table></div>")
    return parser


_parser = _build_parser()
