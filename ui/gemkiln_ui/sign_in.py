"""Keeps the page behind the server's key, which a browser exchanges for a session cookie."""

import secrets
from urllib.parse import parse_qs

from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gemkiln_ui.rendering.templates import render

SIGNED_OUT = "You are signed out."
OPEN_PATHS = ("/favicon.ico", "/page/static/1-base.css")


class SignIn:
    """A session lasts until its browser signs out or closes, or the server stops."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key
        self._sessions: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = None
        if scope["type"] == "http":
            try:
                answer = await self._own_answer(Request(scope, receive))
            except ClientDisconnect:
                return
        await (answer or self._app)(scope, receive, send)

    async def _own_answer(self, request: Request) -> Response | None:
        """None lets the request through to the page."""
        path, session = request.scope["path"], request.cookies.get(_cookie_name(request), "")
        if path == "/login" and request.method == "POST":
            return await self._sign_in(request)
        if path == "/login":
            return RedirectResponse("./", 303)
        if path == "/logout":
            self._sessions.discard(session)
            response = RedirectResponse("./", 303)
            response.delete_cookie(_cookie_name(request))
            return response
        if session in self._sessions or path in OPEN_PATHS:
            return None
        if path == "/":
            return HTMLResponse(render("sign_in", is_wrong=False))
        return JSONResponse({"detail": SIGNED_OUT}, 401)

    async def _sign_in(self, request: Request) -> Response:
        form = parse_qs((await request.body()).decode(errors="replace"))
        if not secrets.compare_digest(form.get("password", [""])[0].encode(), self._key.encode()):
            return HTMLResponse(render("sign_in", is_wrong=True), 400)
        self._sessions.add(session := secrets.token_urlsafe())
        response = RedirectResponse("./", 303)
        response.set_cookie(_cookie_name(request), session, httponly=True, samesite="lax")
        return response


def _cookie_name(request: Request) -> str:
    """A browser sends a host's cookies to all of its ports, where other servers may listen."""
    return f"gemkiln-session-{request.url.port or 0}"
