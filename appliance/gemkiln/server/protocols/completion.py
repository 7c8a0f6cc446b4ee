"""A reply's events as OpenAI's completion, whole or in chunks."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from gemkiln.api.appliance import Appliance
from gemkiln.events import Delta, Event, Progress, Reply, Stats, Step
from gemkiln.server.protocols.bodies import ChatBody

Json = dict[str, Any]


def usage(stats: Stats) -> Json:
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.returned_tokens,
        "total_tokens": stats.prompt_tokens + stats.returned_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
    }


class Completion:
    def __init__(self, appliance: Appliance, body: ChatBody) -> None:
        self._decode = appliance.decode
        self._with_canvas, self._with_logprobs = body.stream_canvas, body.logprobs
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._heading = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": appliance.name,
        }

    def whole(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.thinking:
            message["reasoning_content"] = reply.thinking
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": _calls(reply)}
        choice = {
            "index": 0,
            "message": message,
            "logprobs": self._logprobs(reply.logprobs),
            "finish_reason": reply.finish_reason,
        }
        totals = {"usage": usage(reply.stats), "stats": reply.stats.as_json()}
        return {"object": "chat.completion", **self._heading, "choices": [choice], **totals}

    def opening(self) -> Json:
        return self._chunk({"role": "assistant"}, logprobs=self._logprobs([]))

    def chunks(self, event: Event) -> Iterator[Json]:
        match event:
            case Progress() if self._with_canvas:
                yield self._chunk({}) | {"progress": asdict(event)}
            case Step() if self._with_canvas:
                yield self._chunk({}) | {
                    "step": asdict(event) | {"text": self._decode(event.draft)}
                }
            case Delta() if event.thinking:
                yield self._chunk({"reasoning_content": event.thinking})
            case Delta():
                yield self._chunk({"content": event.text}, logprobs=self._logprobs(event.logprobs))
            case Reply():
                yield from self._closing(event)

    def _closing(self, reply: Reply) -> Iterator[Json]:
        """A call is sent only whole, since one that is cut off must not be offered."""
        for index, call in enumerate(_calls(reply)):
            yield self._chunk({"tool_calls": [{"index": index, **call}]})
        if not (reply.text or reply.tool_calls):
            yield self._chunk({"content": ""})
        yield self._chunk({}, finish_reason=reply.finish_reason) | {"stats": reply.stats.as_json()}
        if self._with_usage:
            yield self._chunk({}) | {"choices": [], "usage": usage(reply.stats)}

    def _chunk(self, delta: Json, **fields: Any) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None} | fields
        chunk = {"object": "chat.completion.chunk", **self._heading, "choices": [choice]}
        return chunk | ({"usage": None} if self._with_usage else {})

    def _logprobs(self, entries: Any) -> Json | None:
        if not self._with_logprobs:
            return None
        return {"content": [asdict(entry) for entry in entries], "refusal": None}


def _calls(reply: Reply) -> list[Json]:
    def as_sent(function: Json) -> Json:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    return [call | {"function": as_sent(call["function"])} for call in reply.tool_calls]
