"""Carries out an order of any protocol, and answers it whole or as a stream."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from gemkiln.api.appliance import Appliance
from gemkiln.api.stream import Stream
from gemkiln.errors import ContextError, RequestError
from gemkiln.events import Event, Reply
from gemkiln.server.errors import AsciiJson, as_refusal
from gemkiln.server.metrics import Metrics
from gemkiln.server.policy import IGNORED_HEADER, Policy
from gemkiln.server.protocols.protocol import Json, QueryOrder, ReplyOrder, Sent, Writer
from gemkiln.server.relay import event_stream, tick, while_connected

Result = TypeVar("Result")
# An event with the index of its reply, or None when a keep-alive is due.
Arrival = tuple[int, Event] | None


class Exchange:
    def __init__(
        self,
        order: ReplyOrder[Any] | QueryOrder[Any],
        appliance: Appliance,
        policy: Policy,
        metrics: Metrics,
    ) -> None:
        policy.check_model(order.body.model, appliance)
        self._order, self._appliance, self._metrics = order, appliance, metrics
        self._defaults = policy.settle(order, appliance)
        self._headers = {IGNORED_HEADER: ", ".join(order.ignored)} if order.ignored else {}
        self._replies: dict[int, Reply] = {}

    async def respond(self, request: Request) -> Response:
        order = self._order
        work = self._reply(order) if isinstance(order, ReplyOrder) else self._query(order)
        return await while_connected(work, request)

    async def _query(self, order: QueryOrder[Any]) -> Response:
        body, stats = await self._with_defaults(partial(order.answer, self._appliance))
        if stats:
            self._metrics.count_work(stats)
            body["stats"] = order.stats(stats)
        return AsciiJson(body, headers=self._headers)

    async def _reply(self, order: ReplyOrder[Any]) -> Response:
        # The first reply starts here, so that a bad request gets its status and not a stream.
        first = await self._with_defaults(partial(self._start, order, 0))
        writer = order.writer(self._appliance)
        if order.streamed:
            return event_stream(self._streamed(order, first, writer), self._headers)
        async with aclosing(self._written(order, first, writer)) as events:
            async for _ in events:
                pass
        return AsciiJson(writer.whole(self._in_order()), headers=self._headers)

    async def _with_defaults(self, start: Callable[[Json], Awaitable[Result]]) -> Result:
        """A default that does not go with this request, as `stop` with a schema, is left out."""
        order = self._order
        while True:
            options = self._defaults | order.options
            try:
                result = await start(options)
            except RequestError as error:
                if isinstance(error, ContextError):
                    error.param = order.prompt_field
                if error.param not in self._defaults:
                    error.param = order.spellings.get(error.param or "", error.param)
                    raise
                del self._defaults[error.param]
            else:
                order.options = options
                return result

    async def _start(self, order: ReplyOrder[Any], index: int, options: Json) -> Stream:
        prompt, choice = divmod(index, order.choices)
        if choice and options.get("seed") is not None:
            options = options | {"seed": int(options["seed"]) + choice}
        return await self._appliance.astream(order.prompts[prompt], **options)

    async def _streamed(
        self, order: ReplyOrder[Any], first: Stream, writer: Writer
    ) -> AsyncGenerator[Sent]:
        try:
            async with aclosing(self._written(order, first, writer)) as events:
                async for sent in events:
                    yield sent
        except Exception as error:
            for sent in writer.failure(as_refusal(error)):
                yield sent

    async def _written(
        self, order: ReplyOrder[Any], first: Stream, writer: Writer
    ) -> AsyncGenerator[Sent]:
        async with first, aclosing(self._merged(order, first)) as events:
            for sent in writer.opening():
                yield sent
            async for arrival in events:
                if arrival is None:
                    yield writer.keep_alive()
                    continue
                index, event = arrival
                if isinstance(event, Reply):
                    self._metrics.count_work(event.stats)
                    self._replies[index] = event
                for sent in writer.write(index, event):
                    yield sent
        for sent in writer.closing(self._in_order()):
            yield sent

    async def _merged(self, order: ReplyOrder[Any], first: Stream) -> AsyncGenerator[Arrival]:
        """The events of all replies. No more run than there are slots, to leave the queue free."""
        count = len(order.prompts) * order.choices
        waiting = iter(range(count))
        arrived: asyncio.Queue[Arrival | Exception] = asyncio.Queue()

        async def work() -> None:
            try:
                for index in waiting:
                    stream = await self._start(order, index, order.options) if index else first
                    async with stream:
                        async for event in stream:
                            arrived.put_nowait((index, event))
            except Exception as error:
                arrived.put_nowait(error)

        workers = [asyncio.create_task(work()) for _ in range(min(count, self._appliance.slots))]
        workers.append(asyncio.create_task(tick(partial(arrived.put_nowait, None))))
        try:
            while len(self._replies) < count:
                if isinstance(item := await arrived.get(), Exception):
                    raise item
                yield item
        finally:
            for worker in workers:
                worker.cancel()

    def _in_order(self) -> list[Reply]:
        return [reply for _, reply in sorted(self._replies.items())]
