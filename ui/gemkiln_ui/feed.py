"""Sends a running reply to a browser, as a line of JSON for each change."""

import json
import time
from collections.abc import AsyncIterator

import anyio
from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from gemkiln import GemkilnError
from gemkiln_ui.chat.actions import Chat
from gemkiln_ui.chat.running import RunningReply
from gemkiln_ui.rendering.views import LiveParts, transcript

LINES = "application/x-ndjson"
FRAME_SECONDS, KEEP_ALIVE_SECONDS = 0.015, 5
# Rendering holds the interpreter's lock, which the scheduler needs between steps.
REST_PER_RENDER = 9


class ReplyFeed(StreamingResponse):
    """The connection that `owns` a reply stops it by closing, as it does when its tab closes."""

    def __init__(self, chat: Chat, reply: RunningReply, request: Request, *, owns: bool) -> None:
        self._chat, self._reply, self._request, self._owns = chat, reply, request, owns
        headers = {"X-Accel-Buffering": "no"}
        super().__init__(self._lines(), headers=headers, media_type=LINES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if self._owns:
                self._reply.stop()

    async def _lines(self) -> AsyncIterator[str]:
        reply, parts, version = self._reply, LiveParts(self._reply), -1
        yield await run_in_threadpool(self._whole)
        sent = rested = time.monotonic()
        while not reply.ended.is_set():
            if await self._request.is_disconnected():
                return
            now = time.monotonic()
            if now >= rested and (version != reply.version or now > sent + KEEP_ALIVE_SECONDS):
                version, changed = reply.version, await run_in_threadpool(parts.changed)
                sent = time.monotonic()
                rested = sent + min(REST_PER_RENDER * (sent - now), 1)
                yield json.dumps({"message": reply.message.id, "parts": changed}) + "\n"
            await anyio.sleep(FRAME_SECONDS)
        yield await run_in_threadpool(self._whole)

    def _whole(self) -> str:
        message = self._reply.message
        try:
            line = {"view": transcript(self._chat, message.conversation), "error": message.error}
        except GemkilnError as error:
            line = {"error": str(error)}
        return json.dumps(line) + "\n"
