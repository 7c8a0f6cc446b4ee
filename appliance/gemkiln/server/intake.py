"""The one place where a request's body is read, whatever its protocol."""

from functools import partial
from typing import Any

from starlette.requests import Request

from gemkiln.api.preparation.stage import Stage
from gemkiln.media.work import Work
from gemkiln.server import limits
from gemkiln.server.body_memory import BodyMemory
from gemkiln.server.gate import body_memory_of
from gemkiln.server.protocols.protocol import QueryOrder, ReplyOrder, Route
from gemkiln.server.relay import while_connected

AnyOrder = ReplyOrder[Any] | QueryOrder[Any]

# For each byte of the body: its text at up to four bytes a character, and its strings.
PARSING_COPIES = 6
# For each JSON value and object: as it is parsed, validated and translated.
VALUE_BYTES, OBJECT_BYTES = 100, 800


async def read_order(request: Request, route: Route, stage: Stage) -> AnyOrder:
    """Reads the body as JSON whatever type it claims, as `curl -d` needs."""
    content = bytearray()  # the request would keep its own copy until the answer ends
    async for part in request.stream():
        content += part
    translate = partial(_translate, content, route, body_memory_of(request.scope))
    return await while_connected(stage.arun(translate, content), request)


def _translate(content: bytearray, route: Route, memory: BodyMemory | None, work: Work) -> AnyOrder:
    """`memory` is None for gemkiln's own commands, whose requests have no limits on size."""
    values = limits.count_values(content)
    limits.check_values(values)
    objects = OBJECT_BYTES * min(content.count(b"{"), limits.MOST_OBJECTS)
    if memory:
        work.reserve(PARSING_COPIES * len(content) + VALUE_BYTES * values + objects, "the body")
    fields, values = limits.parse_body(content) if content else (None, 0)
    content.clear()
    if memory:
        memory.add(VALUE_BYTES * values + min(objects, OBJECT_BYTES * values))
    work.pause()
    body = route.body.read(fields)
    work.pause()
    order = route.order(body)
    if memory:
        limits.check_contents(order.content, order.pictures, work)
    return order
