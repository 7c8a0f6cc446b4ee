"""The API's routes: those of the protocols, and the server's own."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from gemkiln.api.appliance import Appliance
from gemkiln.api.holder import ModelHolder
from gemkiln.server.errors import AsciiJson, OpenAiError, Refusal, stopping
from gemkiln.server.exchange import Exchange
from gemkiln.server.gate import is_own_client
from gemkiln.server.intake import read_order
from gemkiln.server.metrics import Metrics
from gemkiln.server.openapi import description_of
from gemkiln.server.policy import Policy
from gemkiln.server.protocols.protocol import Route
from gemkiln.server.protocols.served import PATHS
from gemkiln.server.protocols.tokens import tokenizer_info

# For `gemkiln chat` and the other commands, which must answer as they would without a server.
AS_IF_LOCAL = Policy(strict=True)


class Api:
    def __init__(self, holder: ModelHolder, metrics: Metrics, policy: Policy) -> None:
        self._holder = holder
        self._metrics = metrics
        self._policy = policy
        self._started = datetime.now(UTC).replace(microsecond=0)

    def router(self, routes: list[Route]) -> APIRouter:
        errors: dict[int | str, Any] = {kind: {"model": OpenAiError} for kind in ("4XX", "5XX")}
        router = APIRouter(responses=errors)
        for route in routes:
            router.post(route.path, **description_of(route))(self._endpoint(route))
        router.get("/v1/models")(self.models)
        router.get("/v1/models/{name:path}")(self.model)
        router.get("/tokenizer_info")(self.tokenizer_info)
        router.get("/health")(self.health)
        router.get("/metrics", response_class=PlainTextResponse)(self.metrics)
        return router

    async def models(self) -> Response:
        """The one model that is loaded, under its name and each alias."""
        appliance = self._holder.appliance
        names = dict.fromkeys([appliance.name, *self._policy.aliases])
        listed = [self._description(name, appliance) for name in names]
        return AsciiJson({"object": "list", "data": listed, "has_more": False})

    async def model(self, name: str) -> Response:
        appliance = self._holder.appliance
        self._policy.check_model(name, appliance)
        listed = name if name in self._policy.aliases else appliance.name
        return AsciiJson(self._description(listed, appliance))

    def tokenizer_info(self) -> Response:
        """The names of the special tokens, and the chat template."""
        return AsciiJson(tokenizer_info(self._holder.appliance))

    async def health(self) -> Response:
        """200 while requests are taken, and 503 once they are not."""
        if self._holder.appliance.closed:
            raise stopping()
        return AsciiJson({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _endpoint(self, route: Route) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            order = await read_order(request, route, self._holder.stage)
            policy = AS_IF_LOCAL if is_own_client(request.scope) else self._policy
            exchange = Exchange(order, self._holder.appliance, policy, self._metrics)
            return await exchange.respond(request)

        return answer

    def _description(self, name: str, appliance: Appliance) -> dict[str, Any]:
        """With the fields that OpenAI's, vLLM's and Anthropic's clients look for."""
        return {
            "id": name,
            "object": "model",
            "created": int(self._started.timestamp()),
            "owned_by": "gemkiln",
            "context": appliance.context,
            "slots": appliance.slots,
            "modes": appliance.modes,
            "has_drafter": appliance.has_drafter,
            "max_model_len": appliance.context,
            "type": "model",
            "display_name": name,
            "created_at": self._started.isoformat(),
            "max_input_tokens": appliance.context,
        }


def no_such_route(method: str, path: str) -> Refusal:
    message = (
        f"gemkiln does not serve {method} {path:.100}. It serves POST {', '.join(PATHS)}, "
        "and GET /v1/models, /tokenizer_info, /health, /metrics, /openapi.json."
    )
    if path.startswith("/v1/v1/"):
        message += " Take /v1 off the base URL: this client adds it."
    elif f"/v1{path}" in (*PATHS, "/v1/models"):
        message += " End the base URL with /v1."
    return Refusal(404, message, "unknown_url")
