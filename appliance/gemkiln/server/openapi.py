"""Describes the protocols' routes in the OpenAPI document. FastAPI does not see their bodies."""

import functools
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.constants import REF_TEMPLATE
from pydantic.json_schema import models_json_schema

from gemkiln.server.protocols.protocol import Route


def description_of(route: Route) -> dict[str, Any]:
    """Arguments for `APIRouter.post`."""
    schema = {"$ref": REF_TEMPLATE.format(model=route.body.__name__)}
    body = {"required": True, "content": {"application/json": {"schema": schema}}}
    responses: dict[int | str, Any] = {kind: {"model": route.errors} for kind in ("4XX", "5XX")}
    if route.streams:
        responses[200] = {"content": {"text/event-stream": {}}}
    return {
        "summary": route.summary,
        "responses": responses,
        "openapi_extra": {"requestBody": body},
    }


def add_bodies(api: FastAPI, routes: list[Route]) -> None:
    describe = api.openapi

    def with_bodies() -> dict[str, Any]:
        bodies = [(route.body, "validation") for route in routes]
        _, schemas = models_json_schema(bodies, ref_template=REF_TEMPLATE)  # type: ignore[arg-type]
        document = describe()
        document["components"]["schemas"] |= schemas["$defs"]
        return document

    api.openapi = functools.cache(with_bodies)  # type: ignore[method-assign]
