"""Carries a request's events from the scheduler's thread to the server's loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from starlette.requests import Request

from gemkiln.api.stream import Stream
from gemkiln.server.errors import Refusal

KEEP_ALIVE_SECONDS = 5.0
# What servers record for a client that left before its answer.
CLIENT_LEFT = 499


async def relay(stream: Stream) -> AsyncGenerator[Any]:
    """Each event, and None whenever a keep-alive is due. Closing it ends the work."""
    loop, ended = asyncio.get_running_loop(), object()
    arrived: asyncio.Queue[object] = asyncio.Queue()

    def hand_over(item: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(arrived.put_nowait, item)

    def pump() -> None:
        try:
            for event in stream:
                hand_over(event)
        except Exception as error:
            hand_over(error)
        hand_over(ended)

    async def tick() -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            arrived.put_nowait(None)

    # Not from a pool, where waiting requests could keep running ones from their threads.
    threading.Thread(target=pump, name="gemkiln relay", daemon=True).start()
    ticking = asyncio.create_task(tick())
    try:
        while (item := await arrived.get()) is not ended:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        ticking.cancel()
        stream.close()


async def last_event(stream: Stream, request: Request) -> Any:
    """A request's result. If the client leaves first, the work ends."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        stream.close()

    watching, last = asyncio.create_task(watch()), None
    try:
        async with aclosing(relay(stream)) as events:
            async for event in events:
                last = event or last
        if watching.done():
            raise Refusal(CLIENT_LEFT, "The client closed the connection.")
    finally:
        watching.cancel()
    return last
