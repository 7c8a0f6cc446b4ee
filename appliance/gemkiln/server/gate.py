"""What every request passes first, the page's too: access, its size, and the server's drain."""

from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemkiln.api.holder import ModelHolder
from gemkiln.server import limits
from gemkiln.server.access import Access
from gemkiln.server.body_memory import COPIES, BodyMemory
from gemkiln.server.errors import Refusal, stopping
from gemkiln.server.metrics import Metrics
from gemkiln.server.protocols.served import PATHS, error_response

COUNTED_ROUTES = (*PATHS, "/v1/models")
OWN_ROUTES = ("/v1", "/metrics", "/openapi.json", "/health", "/tokenizer_info")
# Where a client with a wrong base URL, or one made for Ollama, calls. It gets the API's 404.
STRAY_ROUTES = (*(path.removeprefix("/v1") for path in COUNTED_ROUTES), "/embeddings")
UPLOAD_ROUTES = ("/page/files", "/gradio_api/upload")
OWN_CLIENT, BODY_MEMORY = "gemkiln.own_client", "gemkiln.body_memory"


@dataclass
class Traffic:
    """`open` counts API requests whose answer has not been sent whole."""

    open: int = 0
    draining: bool = False


def is_api(path: str) -> bool:
    return path.startswith(("/v1/", "/api/")) or path in (*PATHS, *OWN_ROUTES, *STRAY_ROUTES)


def is_own_client(scope: Scope) -> bool:
    """It could load the model itself, so the limits on size would protect nothing."""
    return bool(scope.get(OWN_CLIENT))


def body_memory_of(scope: Scope) -> BodyMemory | None:
    return scope.get(BODY_MEMORY)


class Gate:
    def __init__(
        self, app: ASGIApp, access: Access, traffic: Traffic, metrics: Metrics, holder: ModelHolder
    ) -> None:
        self._holder = holder
        self._app = app
        self._access = access
        self._traffic = traffic
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] == "websocket":  # neither the API nor the page has one
            return await send({"type": "websocket.close"})
        path = scope["path"]

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start" and (
                path.startswith("/v1/") or path in PATHS
            ):
                route = path if path in COUNTED_ROUTES else "other"
                self._metrics.count_request(route, message["status"])
            await send(message)

        try:
            bounded = self._admit(scope, receive)
        except Refusal as refusal:
            return await error_response(refusal, scope)(scope, receive, counting)
        self._traffic.open += is_api(path)
        try:
            return await self._app(scope, bounded, counting)
        finally:
            self._traffic.open -= is_api(path)
            if memory := body_memory_of(scope):
                memory.release()

    def _admit(self, scope: Scope, receive: Receive) -> Receive:
        headers, path = Headers(scope=scope), scope["path"]
        host, authorization = headers.get("host", ""), headers.get("authorization", "")
        self._access.check_host(host)
        self._access.check_origin(headers.get("origin"), host)
        if is_api(path) and path != "/health":  # the page asks for the key as a password
            self._access.check_key(authorization, headers.get("x-api-key", ""))
        if self._traffic.draining and (scope["method"] == "POST" or path == "/health"):
            raise stopping()
        if self._access.is_own(authorization):
            scope[OWN_CLIENT] = True
            return receive
        bodies, declared = self._holder.stage.bodies, int(headers.get("content-length", 0))
        limit = limits.MOST_UPLOAD_BYTES if path in UPLOAD_ROUTES else limits.MOST_BODY_BYTES
        limit = min(limit, bodies.largest // COPIES)
        # The page's routes parse on the event loop, so their values are counted as they come.
        is_for_page = not (is_api(path) or path in UPLOAD_ROUTES)
        bounded = _bounded(receive, declared, limit, count_values=is_for_page)
        expected = limit if "transfer-encoding" in headers else declared
        scope[BODY_MEMORY] = memory = BodyMemory(bounded, bodies, expected)
        return memory.receive


def _bounded(receive: Receive, declared: int, limit: int, *, count_values: bool) -> Receive:
    """A body in chunks declares no size, so it is also counted as it comes."""
    received = values = 0

    def check(size: int) -> None:
        if size > limit:
            raise limits.too_large("The body", limit, "bytes")

    async def counted() -> Message:
        nonlocal received, values
        message = await receive()
        received += len(message.get("body", b""))
        check(received)
        if count_values:
            limits.check_values(values := values + limits.count_values(message.get("body", b"")))
        return message

    check(declared)
    return counted
