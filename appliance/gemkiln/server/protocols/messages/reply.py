"""A reply's events as a message's blocks, and errors in Anthropic's shape."""

import secrets
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel

from gemkiln.api.appliance import Appliance
from gemkiln.errors import ContextError
from gemkiln.events import Delta, Event, Progress, Reply
from gemkiln.server.errors import ErrorShape, Refusal
from gemkiln.server.protocols.parts import arguments_text
from gemkiln.server.protocols.protocol import Json, ReplyOrder, Sent, Writer

KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Clients drop a thought that has no signature. gemkiln checks none.
SIGNATURE = "gemkiln"


class AnthropicFault(BaseModel):
    type: str
    message: str


class AnthropicError(ErrorShape):
    type: Literal["error"]
    error: AnthropicFault

    @classmethod
    def spell(cls, refusal: Refusal) -> Json:
        # The protocol has no codes, so its clients know a full context by these words.
        prefix = "prompt is too long: " if refusal.code == ContextError.code else ""
        kind = KINDS.get(refusal.status_code, "invalid_request_error")
        fault: Json = {"type": kind, "message": prefix + refusal.detail}
        if refusal.param == "thread":  # on this code, clients go on by sending the whole history
            fault["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": fault}


class MessageWriter(Writer):
    def __init__(self, order: ReplyOrder[Any], appliance: Appliance) -> None:
        self._order, self._context = order, appliance.context
        self._started = False
        self._open: Json | None = None
        self._blocks: list[Json] = []
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": appliance.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def write(self, index: int, event: Event) -> Iterator[Sent]:
        match event:
            case Progress(stage="prefill"):  # the first event to give the prompt's length
                yield from self._start(event.total)
            case Delta() if event.thinking:
                yield from self._extend("thinking", event.thinking)
            case Delta() if event.text:
                yield from self._extend("text", event.text)
            case Reply():
                yield from self._finish(event)

    def whole(self, replies: list[Reply]) -> Json:
        [reply] = replies
        return self._message | {"content": self._blocks} | self._ending(reply) | self._totals(reply)

    def failure(self, refusal: Refusal) -> Iterator[Sent]:
        yield Sent(AnthropicError.spell(refusal), "error")

    def keep_alive(self) -> Sent:
        return _event("ping")

    def _start(self, prompt_tokens: int) -> Iterator[Sent]:
        if not self._started:
            self._started = True
            usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
            yield _event("message_start", message=self._message | {"usage": usage})

    def _extend(self, kind: str, text: str) -> Iterator[Sent]:
        """A block's type is also the name of its text."""
        if not (block := self._open) or block["type"] != kind:
            block = {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
            yield from self._begin(block)
        block[kind] += text
        yield self._delta(type=f"{kind}_delta", **{kind: text})

    def _begin(self, block: Json) -> Iterator[Sent]:
        yield from self._close()
        self._open = block
        yield _event("content_block_start", index=len(self._blocks), content_block=dict(block))

    def _close(self) -> Iterator[Sent]:
        if not (block := self._open):
            return
        if block["type"] == "thinking":
            block["signature"] = SIGNATURE
            yield self._delta(type="signature_delta", signature=SIGNATURE)
        yield _event("content_block_stop", index=len(self._blocks))
        self._blocks.append(block)
        self._open = None

    def _finish(self, reply: Reply) -> Iterator[Sent]:
        for call in reply.tool_calls:
            function = call["function"]
            block = {"type": "tool_use", "id": call["id"], "name": function["name"], "input": {}}
            yield from self._begin(block)
            block["input"] = function["arguments"]
            yield self._delta(type="input_json_delta", partial_json=arguments_text(call))
        yield from self._close()
        yield _event("message_delta", delta=self._ending(reply), **self._totals(reply))
        yield _event("message_stop")

    def _ending(self, reply: Reply) -> Json:
        reason, stats = STOP_REASONS[reply.finish_reason], reply.stats
        if reason == "end_turn" and reply.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
        if reason == "max_tokens" and stats.prompt_tokens + stats.returned_tokens >= self._context:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _totals(self, reply: Reply) -> Json:
        """Here `input_tokens` leaves out those that were read from the cache."""
        stats = reply.stats
        usage = {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": stats.returned_tokens,
        }
        return {"usage": usage, "stats": self._order.stats(stats)}

    def _delta(self, **delta: str) -> Sent:
        return _event("content_block_delta", index=len(self._blocks), delta=delta)


def _event(kind: str, **fields: Any) -> Sent:
    return Sent({"type": kind, **fields}, kind)
