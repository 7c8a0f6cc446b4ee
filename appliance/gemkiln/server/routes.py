"""The API's routes."""

import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

import anyio
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from gemkiln.api.appliance import Appliance
from gemkiln.api.holder import ModelHolder
from gemkiln.api.stream import Stream
from gemkiln.chat.request.messages import data_url
from gemkiln.events import Reply
from gemkiln.server import limits
from gemkiln.server.errors import AsciiJson, ErrorBody, Refusal, as_refusal, stopping
from gemkiln.server.gate import is_own_client
from gemkiln.server.metrics import Metrics
from gemkiln.server.protocols.bodies import ChatBody, FillBody, ReadBody
from gemkiln.server.protocols.completion import Completion
from gemkiln.server.relay import relay, while_connected

# For clients that are set up before the model is known.
ANY_MODEL = "gemkiln"
EVENT_STREAM = "text/event-stream"


class JsonRequest(Request):
    async def json(self) -> Any:
        return limits.parse_body(await self.body())


class JsonRoute(APIRoute):
    """Reads a body as JSON within our limits, whatever type it claims, as `curl -d` needs."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def as_json(request: Request) -> Response:
            headers = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
            request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
            return await handle(JsonRequest(request.scope, request.receive))

        return as_json


class Api:
    def __init__(self, holder: ModelHolder, metrics: Metrics) -> None:
        self._holder = holder
        self._metrics = metrics
        self._created = int(time.time())

    def router(self) -> APIRouter:
        errors: dict[int | str, Any] = {kind: {"model": ErrorBody} for kind in ("4XX", "5XX")}
        router = APIRouter(route_class=JsonRoute, responses=errors)
        router.post("/v1/chat/completions", responses={200: {"content": {EVENT_STREAM: {}}}})(
            self.chat
        )
        router.post("/v1/read")(self.read)
        router.post("/v1/fill")(self.fill)
        router.get("/v1/models")(self.models)
        router.get("/v1/models/{name}")(self.model)
        router.get("/health")(self.health)
        router.get("/metrics", response_class=PlainTextResponse)(self.metrics)
        return router

    async def chat(self, body: ChatBody, request: Request) -> Response:
        """OpenAI's chat completions. gemkiln's own options are extra fields."""
        appliance = self._named(body.model)
        await _check_limits(body, request)
        messages, options = [message.model_dump() for message in body.messages], body.options()
        completion = Completion(appliance, body)
        if not body.stream:
            reply = await self._result(appliance.achat(messages, **options), request)
            return AsciiJson(completion.whole(reply))
        stream = await appliance.astream(messages, **options)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(self._events(stream, completion), 200, headers, EVENT_STREAM)

    async def read(self, body: ReadBody, request: Request) -> Response:
        """Answers multiple-choice questions about a text or pictures, in one step."""
        appliance = self._named(body.model)
        await _check_limits(body, request)
        work = appliance.aread(body.text, body.questions, _decoded(body.images), **body.options())
        reading = await self._result(work, request)
        answers = [asdict(answer) for answer in reading.answers]
        return AsciiJson({"answers": answers, "stats": reading.stats.as_json()})

    async def fill(self, body: FillBody, request: Request) -> Response:
        """Completes a text whose gaps are marked as [___]."""
        appliance = self._named(body.model)
        await _check_limits(body, request)
        prompt, pictures = body.model_dump()["prompt"], _decoded(body.images)
        work = appliance.afill(body.text, prompt, pictures, **body.options())
        filling = await self._result(work, request)
        return AsciiJson(
            {"text": filling.text, "gaps": filling.gaps, "stats": filling.stats.as_json()}
        )

    async def models(self) -> Response:
        """The one model that is loaded."""
        return AsciiJson({"object": "list", "data": [self._description(self._holder.appliance)]})

    async def model(self, name: str) -> Response:
        return AsciiJson(self._description(self._named(name)))

    async def health(self) -> Response:
        """200 while requests are taken, and 503 once they are not."""
        if self._holder.appliance.closed:
            raise stopping()
        return AsciiJson({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _description(self, appliance: Appliance) -> dict[str, Any]:
        return {
            "id": appliance.name,
            "object": "model",
            "created": self._created,
            "owned_by": "gemkiln",
            "context": appliance.context,
            "modes": appliance.modes,
            "has_drafter": appliance.has_drafter,
        }

    def _named(self, name: str | None) -> Appliance:
        appliance = self._holder.appliance
        if name not in (None, "", ANY_MODEL, appliance.name):
            message = f"This server has no model {name!r:.80}. Use {appliance.name!r}."
            raise Refusal(404, message, "model_not_found", "model")
        return appliance

    async def _result(self, work: Awaitable[Any], request: Request) -> Any:
        result = await while_connected(work, request)
        self._metrics.count_work(result.stats)
        return result

    async def _events(self, stream: Stream, completion: Completion) -> AsyncIterator[str]:
        try:
            yield _data(completion.opening())
            async with aclosing(relay(stream)) as events:
                async for event in events:
                    if isinstance(event, Reply):
                        self._metrics.count_work(event.stats)
                    if event is None:
                        yield ": keep-alive\n\n"
                    elif chunks := "".join(map(_data, completion.chunks(event))):
                        yield chunks
        except Exception as error:  # the status has been sent
            yield _data(as_refusal(error).body)
        finally:
            stream.close()
        yield "data: [DONE]\n\n"


async def _check_limits(body: ChatBody | ReadBody | FillBody, request: Request) -> None:
    def check() -> None:
        limits.check_contents(body.model_dump(exclude_none=True), body.pictures)

    if not is_own_client(request.scope):
        await anyio.to_thread.run_sync(check)


def _decoded(urls: list[str]) -> list[bytes]:
    return [data_url(url, f"Picture {number}") for number, url in enumerate(urls, 1)]


def _data(content: object) -> str:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"
