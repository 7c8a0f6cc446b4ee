"""Keeps Gradio from reading any file but an upload, and from fetching any address.

Gradio takes a message's files as paths or URLs that the browser names, and downloads a URL before
a handler can refuse it. It also has routes that this page has no use for.
"""

import json
import re
from pathlib import Path
from typing import Any

from gradio.utils import get_upload_folder
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

PREFIX = "/gradio_api/"
EVENTS = "queue/join"
USED = re.compile(
    r"(queue/data|heartbeat/[^/]+|upload|upload_progress|cancel|reset|info|app_id|login_check)/?"
)


class OwnFilesOnly:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(PREFIX):
            return await self._app(scope, receive, send)
        route = scope["path"].removeprefix(PREFIX)
        try:
            if route == EVENTS:
                body = await Request(scope, receive).body()
                allowed, receive = _names_only_uploads(body), _replaying(body, receive)
            else:
                allowed = bool(USED.fullmatch(route)) or _is_upload(route.removeprefix("file="))
            if not allowed:
                raise HTTPException(403, "The page takes only files that were uploaded to it.")
        except ClientDisconnect:
            return None
        except HTTPException as error:
            return await JSONResponse({"detail": error.detail}, error.status_code)(
                scope, receive, send
            )
        return await self._app(scope, receive, send)


def _is_upload(path: object) -> bool:
    try:
        named = Path(path)  # type: ignore[arg-type]
        return (
            named.is_absolute() and Path(get_upload_folder()).resolve() in named.resolve().parents
        )
    except (TypeError, ValueError, OSError):
        return False


def _names_only_uploads(body: bytes) -> bool:
    paths: list[object] = []

    def note(members: dict[str, Any]) -> dict[str, Any]:
        if "path" in members:
            paths.append(members["path"])
        return members

    try:
        json.loads(body, object_hook=note)
    except (ValueError, RecursionError):
        return False
    return all(map(_is_upload, paths))


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
