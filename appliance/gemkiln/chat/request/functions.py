"""Describes a typed Python function as a tool."""

import inspect
from collections.abc import Callable
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter

from gemkiln.errors import RequestError
from gemkiln.schemas.values import Json

BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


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
        "parameters": schema,
    }
    return {"type": "function", "function": definition}
