"""The grammar of a whole reply: any thought, and then text, a JSON value or tool calls."""

import json

from gemkiln.families.chat_format import ChatFormat
from gemkiln.options import Options
from gemkiln.schemas.lark import literal, special
from gemkiln.schemas.simplify import simplified
from gemkiln.schemas.values import Json

# These replace any that a schema brings, which could turn its checks off. Whitespace is bounded,
# or a model that is kept from what it wants to write could write blanks for ever.
JSON_SETTINGS = {
    "whitespace_pattern": r" |\n[ \t]{0,32}",
    "json_allow_general_unicode_escapes": True,
}


def reply_grammar(options: Options, chat_format: ChatFormat, *, in_thought: bool) -> str:
    """In llguidance's Lark. `in_thought` says that the prompt has opened the thought."""
    lines = ["TEXT: /(?s:.+)/"]
    answer = "TEXT?"
    if options.json_schema is not None:
        lines.append(f"value: {_value(options.json_schema)}")
        answer = r"/\n{1,2}/? value /\n{1,2}/?"
    if options.tools and options.tool_choice != "none":
        lines += chat_format.call_rules(_callable(options))
        several = options.parallel_tool_calls and not isinstance(options.tool_choice, dict)
        if options.forces_a_call:
            answer = "call+" if several else "call"
        elif options.json_schema is not None:
            answer = f"({answer} | {'call+' if several else 'call'})"
        else:
            answer = f"TEXT? (call TEXT?){'*' if several else '?'}"
    return "\n".join([f"start: {_thought(options, chat_format, in_thought)} {answer}", *lines])


def value_grammar(schema: Json) -> str:
    """With nothing before it, a value that cannot even begin shows at once."""
    return f"start: {_value(schema)}"


def _value(schema: Json) -> str:
    return f"%json {json.dumps(simplified(schema, 'The schema') | {'x-guidance': JSON_SETTINGS})}"


def _thought(options: Options, chat_format: ChatFormat, in_thought: bool) -> str:
    markers = chat_format.markers
    opening, closing = map(chat_format.token, (markers.thought_open, markers.thought_close))
    if opening is None or closing is None:
        return ""
    if in_thought:
        return f"TEXT? {special(closing)}"
    thought = "TEXT?" if options.thinking else literal(markers.thought_label)
    return f"({special(opening)} {thought} {special(closing)})?"


def _callable(options: Options) -> dict[str, Json]:
    """The tools that may be called, each with the schema that its arguments are held to."""
    choice, schemas = options.tool_choice, {}
    for function in (tool["function"] for tool in options.tools):
        if isinstance(choice, dict) and choice["function"]["name"] != function["name"]:
            continue
        exact = options.forces_a_call or function.get("strict")
        schemas[function["name"]] = (
            function.get("parameters") or {"properties": {}} if exact else {}
        )
    return schemas
