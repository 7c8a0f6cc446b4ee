"""Puts the API and the page on one port, behind one gate."""

from dataclasses import dataclass
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gemkiln.api.holder import ModelHolder
from gemkiln.errors import GemkilnError
from gemkiln.server.access import Access
from gemkiln.server.errors import Refusal, as_refusal
from gemkiln.server.gate import Gate, Traffic, is_api
from gemkiln.server.metrics import Metrics
from gemkiln.server.openapi import add_bodies
from gemkiln.server.policy import IGNORED_HEADER, Policy
from gemkiln.server.protocols import served
from gemkiln.server.routes import Api, no_such_route


@dataclass(frozen=True)
class Site:
    holder: ModelHolder
    app: ASGIApp
    traffic: Traffic


def build_site(
    holder: ModelHolder, access: Access, page: ASGIApp | None = None, policy: Policy | None = None
) -> Site:
    metrics, traffic, routes = Metrics(holder), Traffic(), served.routes()
    # The viewers of the OpenAPI document would load their scripts from elsewhere.
    api = FastAPI(title="gemkiln", version=version("gemkiln"), docs_url=None, redoc_url=None)
    api.include_router(Api(holder, metrics, policy or Policy()).router(routes))
    add_bodies(api, routes)
    for kind in (GemkilnError, HTTPException, Exception):
        api.add_exception_handler(kind, _answer_error)

    async def either(scope: Scope, receive: Receive, send: Send) -> None:
        """Apart, so that a mistyped route of the API gets its error and not the page."""
        await (page if page and not is_api(scope.get("path", "")) else api)(scope, receive, send)

    app: ASGIApp = Gate(either, access, traffic, metrics, holder)
    if access.origins:
        app = CORSMiddleware(
            app,
            access.origins,
            ["GET", "POST"],
            ["*"],
            expose_headers=["Retry-After", IGNORED_HEADER],
        )
    return Site(holder, app, traffic)


async def _answer_error(request: Request, error: Exception) -> Response:
    refusal = as_refusal(error)
    if refusal.status_code == 404 and not isinstance(error, Refusal):
        refusal = no_such_route(request.method, request.scope["path"])
    return served.error_response(refusal, request.scope)
