"""Checks tool definitions, the choice among them, and the calls in a conversation's history."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import cast

from gemkiln.chat.request.functions import describe_function
from gemkiln.errors import RequestError
from gemkiln.schemas.inline import inlined
from gemkiln.schemas.values import TOOL_NAME, Json, as_json, valid_text

CHOICES = ("auto", "none", "required")
# Of all tools together. As tokens, that is about the longest context.
MOST_CHARACTERS = 1_000_000
INVALID_ARGUMENTS = "invalid_arguments"
# As OpenAI, Anthropic and MCP name a tool's schema.
SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema")


def read_tools(tools: Sequence[object]) -> list[Json]:
    definitions, characters = [], 0
    for number, tool in enumerate(tools, 1):
        definitions.append(definition := _read_tool(tool, f"Tool {number}"))
        function = definition["function"]
        expanded = function | {"parameters": inlined(function.get("parameters") or {})}
        characters += len(json.dumps(expanded, ensure_ascii=False))
        if characters > MOST_CHARACTERS:
            raise RequestError(
                f"With each $ref put in its place, the first {number} tools have more than "
                f"{MOST_CHARACTERS:,} characters. Send fewer or smaller tools.",
                code="request_too_large",
                param="tools",
            )
    names = [definition["function"]["name"] for definition in definitions]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise RequestError(
            f"Two tools are called '{twice[0]}'. Give each its own name.", param="tools"
        )
    return definitions


def read_choice(choice: object, tools: Sequence[Json]) -> str | Json:
    """One of CHOICES, or a named tool in OpenAI's form."""
    if choice in CHOICES and (tools or choice != "required"):
        return str(choice)
    match choice:
        case {"type": "function", "function": {"name": name}}:
            pass
        case _:
            name = getattr(choice, "__name__", choice)
    names = [tool["function"]["name"] for tool in tools]
    if name not in names:
        remedy = f"Use {', '.join([*CHOICES, *names[:20]])}." if tools else "Give tools too."
        raise RequestError(
            f"tool_choice={name!r:.60} cannot be used. {remedy}", param="tool_choice"
        )
    return {"type": "function", "function": {"name": name}}


def read_calls(calls: object, where: str) -> list[Json]:
    """With `arguments` as a mapping, which is how templates want them."""
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{where} needs 'tool_calls' that are a list.")
    return [_read_call(call, where) for call in calls]


def _read_tool(tool: object, where: str) -> Json:
    match describe_function(tool, where) if callable(tool) else _with_parameters(tool):
        case {"type": "function", "function": {"name": str(name)} as function} if (
            TOOL_NAME.fullmatch(name)
            and isinstance(function.get("description") or "", str)
            and isinstance(function.get("parameters") or {}, Mapping)
        ):
            given = {field: value for field, value in function.items() if value is not None}
            return {"type": "function", "function": as_json(given, where)}
    raise RequestError(
        f"{where} cannot be read. Use {{'type': 'function', 'function': {{'name': ..., "
        "'description': ..., 'parameters': a JSON Schema}}, named in letters, digits, _ and -.",
        param="tools",
    )


def _with_parameters(tool: object) -> object:
    """A schema under another protocol's name, or beside the function, must not be lost."""
    match tool:
        case {"function": dict(function), **beside} if not function.get("parameters"):
            places = (fields.get(name) for fields in (function, beside) for name in SCHEMA_FIELDS)
            if schema := next(filter(None, places), None):
                rest = {name: function[name] for name in function if name not in SCHEMA_FIELDS}
                return beside | {"function": rest | {"parameters": schema}}
    return tool


def _read_call(call: object, where: str) -> Json:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = _read_arguments(function.get("arguments"), where)
            function = {"name": valid_text(name, where), "arguments": arguments}
            call_id = str(cast(Json, call).get("id") or "")
            return {"id": call_id, "type": "function", "function": function}
    raise RequestError(
        f"{where} has a tool call that cannot be read. Use {{'id': ..., 'function': "
        "{'name': ..., 'arguments': ...}}, as in Reply.tool_calls."
    )


def _read_arguments(given: object, where: str) -> Json:
    """Arguments that are no JSON object are kept as text. They are in the past, and the tool's
    result usually says what was wrong with them.
    """
    if isinstance(given, Mapping):
        return dict(as_json(given, where))
    text = given if isinstance(given, str) else json.dumps(as_json(given, where))
    if text.strip() in ("", "null"):
        return {}
    with suppress(ValueError, RecursionError, RequestError):
        if isinstance(arguments := json.loads(text), dict):
            return dict(as_json(arguments, where))
    return {INVALID_ARGUMENTS: valid_text(text, where)}
