"""The tools of a response as functions, and the model's calls as output items."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gemkiln.chat.request.tools import SCHEMA_FIELDS
from gemkiln.server import limits
from gemkiln.server.protocols.parts import (
    arguments_text,
    function_choice,
    function_tool,
    only_allowed,
    unusable_choice,
)
from gemkiln.server.protocols.protocol import Json, unreadable

# A custom tool takes one free text. The model knows only functions, so it gets this parameter.
INPUT = "input"


@dataclass(frozen=True)
class Origin:
    """How the client knows a function that the model is shown."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def full_name(name: str, namespace: Any) -> str:
    return f"{namespace}.{name}" if namespace else name


class Tools:
    def __init__(self, tools: Iterable[Json]) -> None:
        self.functions: list[Json] = []
        self.hosted: list[str] = []
        self._origins: dict[str, Origin] = {}
        for number, tool in enumerate(tools):
            self._add(tool, f"tools[{number}]")

    def chosen(self, choice: str | Json | None) -> tuple[list[Json], str | Json | None]:
        """The `tools` and `tool_choice` options."""
        match choice:
            case str() | None:
                return self.functions, choice
            case {"type": "allowed_tools", "mode": str(mode), "tools": list(listed)}:
                return only_allowed(self.functions, filter(None, map(_named, listed))), mode
        if named := _named(choice):
            return self.functions, named
        raise unusable_choice()

    def item_for(self, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        origin = self._origins.get(name, Origin(name))
        item = {"call_id": call["id"], "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        if not origin.is_custom:
            return {"type": "function_call", **item, "arguments": arguments_text(call)}
        return {"type": "custom_tool_call", **item, "input": arguments[INPUT]}

    def _add(self, tool: Any, where: str, namespace: str | None = None) -> None:
        match tool:
            case {"type": "function" | "custom" as kind, "name": str(name)}:
                if len(self.functions) == limits.MOST_TOOLS:
                    raise limits.too_large("The request", limits.MOST_TOOLS, "tools")
                shown = full_name(name, namespace)
                self._origins[shown] = Origin(name, namespace, kind == "custom")
                schema = next(filter(None, map(tool.get, SCHEMA_FIELDS)), None)
                self.functions.append(
                    _custom(shown, tool, where)
                    if kind == "custom"
                    else function_tool(shown, tool.get("description"), schema, tool.get("strict"))
                )
            case {"type": "namespace", "name": str(name), "tools": list(members)} if not namespace:
                for number, member in enumerate(members):
                    self._add(member, f"{where}.tools[{number}]", name)
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                self.hosted.append(f"tools.{kind}")
            case _:
                raise unreadable(where, "its type and name at the top, beside its parameters")


def custom_arguments(text: str) -> str:
    return json.dumps({INPUT: text})


def _named(choice: Any) -> Json | None:
    match choice:
        case {"type": "function" | "custom", "name": str(name)}:
            return function_choice(full_name(name, choice.get("namespace")))
    return None


def _custom(name: str, tool: Json, where: str) -> Json:
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    match tool.get("format"):
        case None | {"type": "text"}:
            pass
        case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
            text["pattern"] = f"^(?:{pattern})$"
        case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
            text["description"] += f" It must fit this Lark grammar:\n{grammar}"
            text["x-lark"] = grammar
        case _:
            raise unreadable(f"{where}.format", "text, or a grammar in lark or regex")
    parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
    return function_tool(name, tool.get("description"), parameters, strict=True)
