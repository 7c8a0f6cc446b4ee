"""Checks the JSON Schema of an answer, and tells the model of it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, PydanticUserError

from gemkiln.chat.request.history import Turn
from gemkiln.chat.request.messages import INSTRUCTIONS
from gemkiln.errors import RequestError
from gemkiln.schemas.values import Json, as_json

# A grammar only masks tokens. The model needs the schema too, to plan a value that fits it.
INSTRUCTION = "Answer with JSON alone, without a code fence, that fits this JSON Schema: "
# The fields in which a response format or a tool's definition holds its schema.
HOLDERS = (
    *("schema", "json_schema", "response_format", "format"),
    *("function", "parameters", "input_schema", "inputSchema"),
)
WRAPPER_NOTES = {"type", "name", "title", "description", "strict", "$schema", "$comment"}
WRAPPER_TYPES = (None, "json_schema", "json_object", "function")


class StrictSchema(dict[str, Any]):
    """A schema that must be enforced whole, or refused."""


def read_schema(schema: object) -> Json:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        try:
            schema = schema.model_json_schema()
        except PydanticUserError as error:
            reason = error.message.partition("\n")[0]
            raise RequestError(f"The schema has no JSON form: {reason}. Change it.") from None
    if not isinstance(schema, Mapping):
        raise RequestError(
            f"The schema is a {type(schema).__name__}. Give a JSON Schema as a dict, "
            "or a Pydantic model's class."
        )
    return _unwrapped(as_json(schema, "The schema"))


def _unwrapped(given: Json) -> Json:
    """Wrappers have no keyword that constrains, so as schemas they would allow any value."""
    held = [name for name in HOLDERS if isinstance(given.get(name), dict)]
    notes = given.keys() - set(held)
    if len(held) == 1 and notes <= WRAPPER_NOTES and given.get("type") in WRAPPER_TYPES:
        inner = _unwrapped(given[held[0]])
        if purpose := given.get("description"):
            inner["description"] = f"{purpose} {inner.get('description', '')}".rstrip()
        return StrictSchema(inner) if given.get("strict") else inner
    return {"type": "object"} if given.get("type") == "json_object" else given


def with_instruction(turns: Sequence[Turn], schema: Json) -> list[Turn]:
    text, (first, *rest) = INSTRUCTION + json.dumps(schema, ensure_ascii=False), turns
    if first.role not in INSTRUCTIONS:
        return [Turn("system", text), *turns]
    return [Turn(first.role, "\n\n".join([*map(str, first.parts), text])), *rest]
