"""The grammar of a whole reply: any thought, and then text, a JSON value or tool calls."""

import json
from collections.abc import Mapping

from gemkiln.chat.reply.channels import CLOSE, CLOSE_CALL, LABEL, OPEN, OPEN_CALL, QUOTE
from gemkiln.errors import RequestError
from gemkiln.families.gemma.call_grammar import ArgumentRules
from gemkiln.options import Options
from gemkiln.schemas.lark import UnsupportedError, literal
from gemkiln.schemas.simplify import simplified
from gemkiln.schemas.values import Json

# These replace any that a schema brings, which could turn its checks off. Whitespace is bounded,
# or a model that is kept from what it wants to write could write blanks for ever.
JSON_SETTINGS = {
    "whitespace_pattern": r" |\n[ \t]{0,32}",
    "json_allow_general_unicode_escapes": True,
}


def reply_grammar(options: Options, markers: Mapping[str, int], *, in_thought: bool) -> str:
    """In llguidance's Lark. `in_thought` says that the prompt has opened the thought."""
    token = {marker: f"<[{token_id}]>" for marker, token_id in markers.items()}
    lines = ["TEXT: /(?s:.+)/"]
    answer = "TEXT?"
    if options.json_schema is not None:
        lines.append(f"value: {_value(options.json_schema)}")
        answer = r"/\n{1,2}/? value /\n{1,2}/?"
    if options.tools and options.tool_choice != "none":
        lines += _calls(options, token)
        several = options.parallel_tool_calls and not isinstance(options.tool_choice, dict)
        if options.forces_a_call:
            answer = "call+" if several else "call"
        elif options.json_schema is not None:
            answer = f"({answer} | {'call+' if several else 'call'})"
        else:
            answer = f"TEXT? (call TEXT?){'*' if several else '?'}"
    return "\n".join([f"start: {_thought(options, token, in_thought)} {answer}", *lines])


def value_grammar(schema: Json) -> str:
    """With nothing before it, a value that cannot even begin shows at once."""
    return f"start: {_value(schema)}"


def _value(schema: Json) -> str:
    return f"%json {json.dumps(simplified(schema, 'The schema') | {'x-guidance': JSON_SETTINGS})}"


def _thought(options: Options, token: Mapping[str, str], in_thought: bool) -> str:
    if OPEN not in token or CLOSE not in token:
        return ""
    if in_thought:
        return f"TEXT? {token[CLOSE]}"
    return f"({token[OPEN]} {'TEXT?' if options.thinking else literal(LABEL)} {token[CLOSE]})?"


def _calls(options: Options, token: Mapping[str, str]) -> list[str]:
    if not {OPEN_CALL, CLOSE_CALL, QUOTE} <= set(token):
        raise RequestError("This model's tokenizer has no tokens for tool calls. Leave tools out.")
    rules, calls = ArgumentRules(token[QUOTE]), []
    for function in (tool["function"] for tool in options.tools):
        choice = options.tool_choice
        if isinstance(choice, dict) and choice["function"]["name"] != function["name"]:
            continue
        exact = options.forces_a_call or function.get("strict")
        schema = function.get("parameters") or {"properties": {}} if exact else {}
        calls.append(f"{literal('call:' + function['name'])} {_arguments(rules, schema, function)}")
    return [f"call: {token[OPEN_CALL]} ({' | '.join(calls)}) {token[CLOSE_CALL]}", *rules.lines]


def _arguments(rules: ArgumentRules, schema: Json, function: Json) -> str:
    try:
        if rule := rules.arguments(simplified(schema, f"The tool {function['name']}")):
            return rule
        fault = "no arguments can fit it"
    except UnsupportedError as error:
        fault = str(error)
    except (TypeError, ValueError, AttributeError, KeyError, OverflowError, RecursionError):
        fault = "it is not a valid JSON Schema"
    raise RequestError(
        f"A call of {function['name']} cannot be held to its parameters: {fault}. "
        "Simplify the schema, or use tool_choice='auto' without strict."
    )
