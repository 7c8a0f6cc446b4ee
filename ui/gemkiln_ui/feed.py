"""Sends a running reply to a tab, as a line of JSON for each change.

A feed only watches: the reply goes on if its connection closes.
"""

import json
import time
from collections.abc import AsyncIterator

import anyio
from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from gemkiln_ui.chat.playback import Playback
from gemkiln_ui.chat.running import Frame, RunningReply
from gemkiln_ui.rendering.live import LiveParts

LINES = "application/x-ndjson"
POLL_SECONDS, KEEP_ALIVE_SECONDS = 0.015, 5
# Rendering holds the interpreter's lock, which the scheduler needs between steps.
REST_PER_RENDER = 9


def reply_feed(reply: RunningReply, first: Frame, request: Request) -> StreamingResponse:
    """Plays from the frame `first`. The last line has `ended`, and the reply's error, if any."""
    lines = (json.dumps(line) + "\n" async for line in _changes(reply, first, request))
    return StreamingResponse(lines, headers={"X-Accel-Buffering": "no"}, media_type=LINES)


async def _changes(
    reply: RunningReply, first: Frame, request: Request
) -> AsyncIterator[dict[str, object]]:
    parts, playback = LiveParts(reply.work.settings), Playback(first)
    place = {"conversation": first.message.conversation, "message": first.message.id}
    yield place | {"parts": await run_in_threadpool(parts.changed, first)}
    shown, sent, rested = (first, False), time.monotonic(), 0.0
    while not await request.is_disconnected():
        now, has_ended, newest = time.monotonic(), reply.ended.is_set(), reply.frame
        was_cut_short = newest.message.state in ("stopped", "failed")
        frame = playback.frame(newest, list(reply.recent_steps), now)
        if has_ended and (frame is newest or was_cut_short):
            last = await run_in_threadpool(parts.changed, newest)
            yield {"parts": last, "ended": True, "error": newest.message.error}
            return
        if now >= rested and ((frame, has_ended) != shown or now > sent + KEEP_ALIVE_SECONDS):
            changed = await run_in_threadpool(parts.changed, frame)
            shown, sent = (frame, has_ended), time.monotonic()
            rested = sent + min(REST_PER_RENDER * (sent - now), 1)
            yield {"parts": changed, "isPlayback": has_ended}
        await anyio.sleep(POLL_SECONDS)
