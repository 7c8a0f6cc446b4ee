"""The routes of every protocol. A new protocol is a module beside this one, and a line here."""

from starlette.datastructures import Headers
from starlette.types import Scope

from gemkiln.server.errors import AsciiJson, ErrorShape, OpenAiError, Refusal
from gemkiln.server.protocols import canvas, completions, tokens
from gemkiln.server.protocols.chat_completions import request as chat_completions
from gemkiln.server.protocols.messages import request as messages
from gemkiln.server.protocols.protocol import Route
from gemkiln.server.protocols.responses import request as responses


def routes() -> list[Route]:
    return [
        chat_completions.ROUTE,
        responses.route(),
        *messages.ROUTES,
        completions.ROUTE,
        *tokens.ROUTES,
        *canvas.ROUTES,
    ]


ERROR_SHAPES: dict[str, type[ErrorShape]] = {route.path: route.errors for route in routes()}
PATHS = tuple(ERROR_SHAPES)


def error_response(refusal: Refusal, scope: Scope) -> AsciiJson:
    """In the shape that the client expects, whether or not it has reached a route."""
    is_anthropics = "anthropic-version" in Headers(scope=scope)
    shape = ERROR_SHAPES.get("/v1/messages" if is_anthropics else scope["path"], OpenAiError)
    return AsciiJson(shape.spell(refusal), refusal.status_code, refusal.headers)
