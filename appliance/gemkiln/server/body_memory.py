"""Counts a request's body in the memory plan, from its first bytes to the end of its answer."""

import asyncio

from starlette.types import Message, Receive

from gemkiln.api.preparation.allowance import Allowance, Claim
from gemkiln.errors import BusyError
from gemkiln.server.errors import Refusal
from gemkiln.server.limits import too_large

# The server buffers about this much for each connection anyway.
FREE_BYTES = 64 << 10
FREE_OBJECT_BYTES = 1 << 20
# The body in chunks and joined; later its strings, and the files that they encode.
COPIES = 3
# A client that stalls must not keep its claim.
PATIENCE_SECONDS, SLOWEST_BYTES_PER_SECOND = 30, 50_000


class BodyMemory:
    """Until there is memory for `expected` bytes, no more is read, and the client has to wait."""

    def __init__(self, receive: Receive, allowance: Allowance, expected: int) -> None:
        self._receive, self._allowance, self._expected = receive, allowance, expected
        self._claims: list[Claim] = []
        self._received, self._released = 0, False
        self._deadline: float | None = None

    async def receive(self) -> Message:
        try:
            async with asyncio.timeout_at(self._deadline):
                message = await self._receive()
        except TimeoutError:
            raise Refusal(408, "The body came too slowly. Send it again.") from None
        if message["type"] != "http.request":
            return message
        self._received += len(message.get("body", b""))
        is_whole = not message.get("more_body")
        if self._received > FREE_BYTES and not self._claims:
            claim = self._claim(COPIES * (self._received if is_whole else self._expected))
            await asyncio.wrap_future(claim.granted)
            self._deadline = asyncio.get_running_loop().time() + PATIENCE_SECONDS
        if self._deadline is not None:
            self._deadline += len(message.get("body", b"")) / SLOWEST_BYTES_PER_SECOND
        if is_whole and self._claims:
            self._claims[0].shrink(COPIES * self._received)
            self._deadline = None
        return message

    def add(self, size: int) -> None:
        """For the objects that parsing made. To wait while holding the body could deadlock."""
        if size <= FREE_OBJECT_BYTES:
            return
        if size + COPIES * self._received > self._allowance.largest:
            raise too_large("The parsed body", self._allowance.largest, "bytes")
        is_granted = self._claim(size).granted.done()
        if self._released:  # this runs on another thread, and the client has left meanwhile
            self.release()
        if not is_granted:
            raise BusyError("Other large requests fill the memory for them. Try again shortly.")

    def release(self) -> None:
        self._released = True
        for claim in self._claims:
            claim.release()

    def _claim(self, size: int) -> Claim:
        self._claims.append(claim := self._allowance.claim(size))
        return claim
