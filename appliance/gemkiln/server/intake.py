"""The one place where a request's body is read, whatever its protocol."""

from typing import Any

import anyio
from pydantic import ValidationError
from starlette.requests import Request

from gemkiln.server import limits
from gemkiln.server.errors import invalid_body
from gemkiln.server.gate import is_own_client
from gemkiln.server.protocols.protocol import QueryOrder, ReplyOrder, Route


async def read_order(request: Request, route: Route) -> ReplyOrder[Any] | QueryOrder[Any]:
    """Reads the body as JSON whatever type it claims, as `curl -d` needs."""
    content, bounded = await request.body(), not is_own_client(request.scope)
    return await anyio.to_thread.run_sync(_translate, content, route, bounded)


def _translate(content: bytes, route: Route, bounded: bool) -> ReplyOrder[Any] | QueryOrder[Any]:
    fields = limits.parse_body(content) if content else None
    try:
        body = route.body.model_validate(fields)
    except ValidationError as error:
        raise invalid_body(fields, error) from None
    order = route.order(body)
    if bounded:
        limits.check_contents(order.content, order.pictures)
    return order
