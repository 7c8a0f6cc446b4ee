"""The page as a web application."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import gradio as gr
from fastapi import FastAPI
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemkiln import Appliance
from gemkiln_ui.guard import OwnFilesOnly
from gemkiln_ui.page import CSS, THEME, build_page

# Whatever a reply contains, the browser loads nothing from another host.
CONTENT_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; form-action 'self'"


class ContentPolicy:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("Content-Security-Policy", CONTENT_POLICY)
            await send(message)

        await self._app(scope, receive, with_policy)


@contextmanager
def private_uploads() -> Iterator[None]:
    """Gradio would keep pictures for ever, in a folder that every user of the machine can read."""
    with tempfile.TemporaryDirectory(prefix="gemkiln-uploads-") as folder:
        os.environ["GRADIO_TEMP_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["GRADIO_TEMP_DIR"]


def build_page_site(appliance: Appliance, notice: str, key: str | None) -> FastAPI:
    def has_key(_user: str, password: str) -> bool:
        return secrets.compare_digest(password.encode(), (key or "").encode())

    site = FastAPI(openapi_url=None)
    site.add_middleware(OwnFilesOnly)
    site.add_middleware(ContentPolicy)
    gr.mount_gradio_app(
        site,
        build_page(appliance, notice),
        path="/",
        auth=has_key if key else None,
        auth_message="Enter any name, and the key as the password.",
        theme=THEME,
        css=CSS,
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        enable_monitoring=False,
        mcp_server=False,
    )
    return site
