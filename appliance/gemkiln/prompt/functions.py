"""Describes a typed Python function as a tool."""

import inspect
from collections.abc import Callable
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter

from gemkiln.errors import RequestError
from gemkiln.prompt.values import MAX_DEPTH, Json, resolve

BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
NULL = {"type": "null"}


def describe_function(function: Callable[..., Any], where: str) -> Json:
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise RequestError(f"{where} is a {type(function).__name__}. Wrap it in a typed function.")
    where = f"{where}, {function.__name__},"
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in BY_NAME or parameter.annotation is parameter.empty:
            raise RequestError(
                f"{where} has the parameter '{name}' without a type, or not by name. "
                "Give each an annotation, and leave out *args, **kwargs and /."
            )
    try:
        schema = TypeAdapter(cast(Any, function)).json_schema()
    except (PydanticUserError, NameError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise RequestError(
            f"{where} has a type that JSON cannot hold: {reason}. Change it."
        ) from None
    definition = {
        "name": function.__name__,
        "description": inspect.getdoc(function) or "",
        "parameters": _spelled_out(schema, schema, where, 0),
    }
    return {"type": "function", "function": definition}


def _spelled_out(schema: Any, root: Json, where: str, depth: int) -> Any:
    """Gemma's template shows neither a reference nor a union, but it does show `nullable`."""
    if depth > MAX_DEPTH:
        raise RequestError(f"{where} has a type that holds itself. Give its definition as a dict.")
    if isinstance(schema, list):
        return [_spelled_out(part, root, where, depth + 1) for part in schema]
    if not isinstance(schema, dict):
        return schema
    plain = {word: value for word, value in schema.items() if word not in ("title", "$defs")}
    if "$ref" in plain:
        return _spelled_out(resolve(plain.pop("$ref"), root) | plain, root, where, depth + 1)
    if len(parts := plain.get("anyOf", ())) == 2 and NULL in parts:
        other = plain.pop("anyOf")[parts[0] == NULL]
        return _spelled_out(other | plain | {"nullable": True}, root, where, depth + 1)
    for word in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf"):
        if word in plain:
            plain[word] = _spelled_out(plain[word], root, where, depth + 1)
    if properties := plain.get("properties"):
        spelled = _spelled_out(list(properties.values()), root, where, depth)
        plain["properties"] = dict(zip(properties, spelled, strict=True))
    return plain
