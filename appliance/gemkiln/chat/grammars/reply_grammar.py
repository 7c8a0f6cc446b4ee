"""The grammars of a whole reply, of its calls alone, and of a JSON value alone."""

import json

from gemkiln.chat.reply.bare_calls import MOST_BLANKS
from gemkiln.families.chat_format import CallRules, ChatFormat
from gemkiln.options import Options
from gemkiln.schemas.lark import literal, special
from gemkiln.schemas.values import Json

# These replace any that a schema brings, which could turn its checks off. Whitespace is bounded,
# or a model that is kept from what it wants to write could write blanks for ever.
JSON_SETTINGS = {
    "whitespace_pattern": r" |\n[ \t]{0,32}",
    "json_allow_general_unicode_escapes": True,
}


def reply_grammar(
    options: Options,
    chat_format: ChatFormat,
    schema: Json | None,
    rules: CallRules | None,
    *,
    in_thought: bool,
) -> str:
    """In llguidance's Lark, for a reply that has a schema, must call or may not.

    `schema` is what can be enforced, and `in_thought` says that the prompt has opened the thought.
    """
    lines, answers = ["TEXT: /(?s:.+)/"], []
    if schema is not None and not options.forces_a_call:
        lines.append(f"value: {_value(schema)}")
        answers.append(r"/\n{1,2}/? value /\n{1,2}/?")
    if rules:
        several = options.parallel_tool_calls and not isinstance(options.tool_choice, dict)
        lines += _calls(rules, chat_format, several=several, bare=not options.forces_a_call)
        answers.append("calls")
    answer = f"({' | '.join(answers)})" if answers else "TEXT?"
    return "\n".join([f"start: {_thought(options, chat_format, in_thought)} {answer}", *lines])


def calls_grammar(rules: CallRules, chat_format: ChatFormat, *, several: bool) -> str:
    return "\n".join(["start: calls", *_calls(rules, chat_format, several=several, bare=False)])


def value_grammar(schema: Json) -> str:
    """With nothing before it, a value that cannot even begin shows at once."""
    return f"start: {_value(schema)}"


def _value(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': JSON_SETTINGS})}"


def _calls(rules: CallRules, chat_format: ChatFormat, *, several: bool, bare: bool) -> list[str]:
    """A call is whole without its closing marker. If `bare`, the first needs no opening one."""
    markers, token = chat_format.markers, chat_format.vocabulary.markers
    opening, closing = special(token[markers.call_open]), special(token[markers.call_close])
    rest = f"BLANKS? call BLANKS? {closing}?"
    padding = "BLANKS? " * markers.padded
    more = f"({padding}{opening} {rest})*" if several else ""
    return [
        f"calls: {padding}{opening}{'?' * bare} {rest} {more}",
        f"BLANKS: /[ \\n]{{1,{MOST_BLANKS}}}/",
        *rules.lines,
    ]


def _thought(options: Options, chat_format: ChatFormat, in_thought: bool) -> str:
    markers = chat_format.markers
    opening, closing = map(chat_format.token, (markers.thought_open, markers.thought_close))
    if opening is None or closing is None:
        return ""
    if in_thought:
        return f"TEXT? {special(closing)}"
    thought = "TEXT?" if options.thinking else literal(markers.thought_label)
    return f"({special(opening)} {thought} {special(closing)})?"
