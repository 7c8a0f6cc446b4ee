"""Checks the JSON Schema of an answer, and tells the model of it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, PydanticUserError

from gemkiln.chat.request.history import Turn
from gemkiln.chat.request.messages import INSTRUCTIONS
from gemkiln.errors import RequestError
from gemkiln.schemas.values import Json, as_json

# A grammar only forbids. Unless the model is also told, it learns each key as it is forced on it.
INSTRUCTION = "Answer with JSON alone, without a code fence, that fits this JSON Schema: "
WRAPPER_FIELDS = {"type", "name", "description", "strict", "schema"}


class StrictSchema(dict[str, Any]):
    """One that must be enforced whole, or refused."""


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
    """OpenAI's wrappers have no keyword that constrains, so as schemas they would allow all."""
    match given:
        case {"type": "json_schema", "json_schema": dict(inner)}:
            return _unwrapped(inner)
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"schema": dict(inner)} if (
            given.keys() <= WRAPPER_FIELDS and given.get("type", "json_schema") == "json_schema"
        ):
            if purpose := given.get("description"):
                inner |= {"description": f"{purpose} {inner.get('description', '')}".rstrip()}
            return StrictSchema(inner) if given.get("strict") else _unwrapped(inner)
    return given


def with_instruction(turns: Sequence[Turn], schema: Json) -> list[Turn]:
    text, (first, *rest) = INSTRUCTION + json.dumps(schema, ensure_ascii=False), turns
    if first.role not in INSTRUCTIONS:
        return [Turn("system", text), *turns]
    return [Turn(first.role, "\n\n".join([*map(str, first.parts), text])), *rest]
