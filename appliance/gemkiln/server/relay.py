"""Ties a request's work to its connection."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from typing import TypeVar

from starlette.requests import Request

from gemkiln.api.stream import Stream
from gemkiln.events import Event
from gemkiln.server.errors import Refusal

KEEP_ALIVE_SECONDS = 5.0
# What servers record for a client that left before its answer.
CLIENT_LEFT = 499

Result = TypeVar("Result")


async def relay(stream: Stream) -> AsyncGenerator[Event | None]:
    """Each event, and None whenever a keep-alive is due. Closing it ends the work."""
    async with stream:
        while True:
            coming = asyncio.ensure_future(anext(stream, None))
            try:
                while not (await asyncio.wait([coming], timeout=KEEP_ALIVE_SECONDS))[0]:
                    yield None
            finally:
                coming.cancel()
            if (event := coming.result()) is None:
                return
            yield event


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
