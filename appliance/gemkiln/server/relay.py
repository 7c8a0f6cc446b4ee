"""Ties a request's work to its connection."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import TypeVar

from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.requests import Request

from gemkiln.server.errors import Refusal
from gemkiln.server.protocols.protocol import KEEP_ALIVE, Sent

KEEP_ALIVE_SECONDS = 5.0
# A stopping server closes the model, which ends each stream with an error that is worth sending.
LAST_WORDS_SECONDS = 60.0
# What servers record for a client that left before its answer.
CLIENT_LEFT = 499

Result = TypeVar("Result")


def event_stream(events: AsyncGenerator[Sent], headers: Mapping[str, str]) -> EventSourceResponse:
    """If the client leaves, `events` is closed."""

    async def encoded() -> AsyncIterator[ServerSentEvent]:
        async with aclosing(events):
            async for sent in events:
                yield _encoded(sent)

    return EventSourceResponse(
        encoded(),
        headers=headers,
        ping=0,  # its own can follow a stream's last event, so `events` has the keep-alives
        shutdown_grace_period=LAST_WORDS_SECONDS,
    )


async def tick(call: Callable[[], None]) -> None:
    """Calls whenever a keep-alive is due, until it is cancelled."""
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        call()


def _encoded(sent: Sent) -> ServerSentEvent:
    if sent is KEEP_ALIVE:
        return ServerSentEvent(comment="keep-alive", sep="\n")
    data = sent.data if isinstance(sent.data, str) else json.dumps(sent.data, separators=(",", ":"))
    return ServerSentEvent(data, event=sent.name, sep="\n")


async def while_connected(work: Awaitable[Result], request: Request) -> Result:
    """If the client leaves first, the work is cancelled."""
    working = asyncio.ensure_future(work)

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    watching = asyncio.create_task(watch())
    try:
        return await working
    except asyncio.CancelledError:
        if watching.done():
            raise Refusal(CLIENT_LEFT, "The client closed the connection.") from None
        raise
    finally:
        watching.cancel()
