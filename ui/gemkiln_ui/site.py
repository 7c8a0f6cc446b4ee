"""The page as a web application."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gradio as gr
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemkiln import GemkilnError
from gemkiln.api.holder import ModelHolder
from gemkiln_ui.chat.actions import Chat
from gemkiln_ui.chat.wording import in_page_words
from gemkiln_ui.guard import OwnFilesOnly
from gemkiln_ui.history.database import Database
from gemkiln_ui.history.records import GoneError
from gemkiln_ui.history.store import ConversationStore
from gemkiln_ui.page import STATIC, THEME, build_page, styles
from gemkiln_ui.routes import ChatRoutes
from gemkiln_ui.sign_in import SignIn
from gemkiln_ui.tabs.pulling import Puller

HEADERS = {
    # Whatever a reply contains, the browser loads nothing from another host. Gradio needs the rest.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; "
    "form-action 'self'; base-uri 'self'; object-src 'none'; frame-ancestors 'self'",
    "X-DNS-Prefetch-Control": "off",
    "X-Content-Type-Options": "nosniff",
}


class SecurityHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(HEADERS)
                # Or a deleted conversation would live on in the browser's cache, and Back
                # would show the page after a sign-out.
                if scope["path"] == "/" or scope["path"].startswith("/page/"):
                    headers["Cache-Control"] = "no-store"
            await send(message)

        await self._app(scope, receive, with_headers)


@contextmanager
def page_site(holder: ModelHolder, data_folder: Path, key: str | None) -> Iterator[FastAPI]:
    with (
        _private_uploads(),
        closing(Database(data_folder)) as database,
        closing(ConversationStore(database)) as store,
        closing(Chat(holder, store)) as chat,
        closing(Puller()) as puller,
    ):
        if database.fault:
            logging.getLogger("gemkiln").warning(database.fault)
        yield _build_site(chat, puller, key)


@contextmanager
def _private_uploads() -> Iterator[None]:
    """Gradio would keep pictures for ever, in a folder that every user of the machine can read."""
    with tempfile.TemporaryDirectory(prefix="gemkiln-uploads-") as folder:
        os.environ["GRADIO_TEMP_DIR"] = folder
        try:
            yield
        finally:
            os.environ.pop("GRADIO_TEMP_DIR", None)


def _build_site(chat: Chat, puller: Puller, key: str | None) -> FastAPI:
    site = FastAPI(openapi_url=None)
    site.add_middleware(OwnFilesOnly)
    if key:
        site.add_middleware(SignIn, key=key)
    site.add_middleware(SecurityHeaders)
    for kind in (GemkilnError, RequestValidationError, UnicodeEncodeError):
        site.add_exception_handler(kind, _refusal)
    site.include_router(ChatRoutes(chat).router())
    site.mount("/page/static", StaticFiles(directory=STATIC))
    gr.mount_gradio_app(
        site,
        build_page(chat.holder, puller, has_key=bool(key)),
        path="/",
        theme=THEME,
        head=f"<style>{styles()}</style>",  # Gradio would rewrite the selectors of `css`
        favicon_path=str(STATIC / "icon.svg"),
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        enable_monitoring=False,
        mcp_server=False,
    )
    return site


async def _refusal(_request: Request, error: Exception) -> JSONResponse:
    reason = in_page_words(error)
    if isinstance(error, RequestValidationError):
        reason = f"The page's request cannot be used: {error.errors()[0]['msg']}. Reload the page."
    elif isinstance(error, UnicodeEncodeError):
        reason = "The text holds half of a character. Remove it, and try again."
    status = 404 if isinstance(error, GoneError) else 400
    return JSONResponse({"detail": reason.encode(errors="replace").decode()}, status)
