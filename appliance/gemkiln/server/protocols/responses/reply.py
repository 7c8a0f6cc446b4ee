"""A reply's events as a response's items, each of which is added, grows and is done."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from gemkiln.api.appliance import Appliance
from gemkiln.events import Delta, Event, Logprob, Reply, Stats
from gemkiln.server.errors import Refusal
from gemkiln.server.protocols.protocol import Json, ReplyOrder, Sent, Writer
from gemkiln.server.protocols.responses.tools import Tools


@dataclass(frozen=True)
class Channel:
    """The protocol's names for an item that holds one growing text."""

    item: str
    id_prefix: str
    # The item's list of parts, and the type of the one part in it.
    parts: str
    part: str
    part_events: str
    text_events: str


TEXT = Channel("message", "msg", "content", "output_text", "content_part", "output_text")
THOUGHT = Channel("reasoning", "rs", "content", "reasoning_text", "content_part", "reasoning_text")
SUMMARY = Channel(
    "reasoning", "rs", "summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text"
)
# For each type of call: its id's prefix, the field with its content, and that field's events.
CALLS = {
    "function_call": ("fc", "arguments", "function_call_arguments"),
    "custom_tool_call": ("ctc", "input", "custom_tool_call_input"),
}


@dataclass
class OpenItem:
    channel: Channel
    id: str
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)

    def part(self) -> Json:
        part = {"type": self.channel.part, "text": self.text}
        return part | ({"annotations": [], **self.scores(self.logprobs)} if self.is_text else {})

    def item(self, status: str) -> Json:
        item: Json = {"type": self.channel.item, "id": self.id, "status": status}
        if self.is_text:
            item["role"] = "assistant"
        else:
            item["summary"] = []
        return item | {self.channel.parts: [] if status == "in_progress" else [self.part()]}

    def scores(self, logprobs: Sequence[Logprob]) -> Json:
        return {"logprobs": [asdict(entry) for entry in logprobs]} if self.is_text else {}

    @property
    def is_text(self) -> bool:
        return self.channel is TEXT


class ResponseWriter(Writer):
    """`keep` is given the finished response's id and output, and says whether it stored them."""

    def __init__(
        self,
        order: ReplyOrder[Any],
        appliance: Appliance,
        tools: Tools,
        keep: Callable[[str, list[Json]], bool],
        *,
        as_summary: bool,
    ) -> None:
        self._order, self._tools, self._keep = order, tools, keep
        self._thought = SUMMARY if as_summary else THOUGHT
        self._numbers = itertools.count()
        self._open: OpenItem | None = None
        self._output: list[Json] = []
        self._response = _begun(order, appliance)

    def opening(self) -> Iterator[Sent]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def write(self, index: int, event: Event) -> Iterator[Sent]:
        match event:
            case Delta() if event.thinking:
                yield from self._extend(self._thought, event.thinking)
            case Delta():
                yield from self._extend(TEXT, event.text, event.logprobs)
            case Reply():
                yield from self._finish(event)

    def whole(self, replies: list[Reply]) -> Json:
        return self._response

    def failure(self, refusal: Refusal) -> Iterator[Sent]:
        """The SDKs raise on the first event, and Codex reads the second."""
        fault = {"message": refusal.detail, "code": refusal.code, "param": refusal.param}
        error = {"type": "server_error", **fault}
        self._response = self._response | {
            "status": "failed",
            "error": {"code": "server_error", "message": refusal.detail},
            "output": self._output,
        }
        yield Sent(
            {"type": "error", "sequence_number": next(self._numbers), **fault, "error": error},
            "error",
        )
        yield self._event("failed", response=self._response)

    def keep_alive(self) -> Sent:
        """An event, since a comment does not reset a client's timer for silent streams."""
        return self._event("in_progress", response=self._response)

    def _extend(
        self, channel: Channel, text: str, logprobs: Sequence[Logprob] = ()
    ) -> Iterator[Sent]:
        if not (item := self._open) or item.channel is not channel:
            yield from self._close("completed")
            item = self._open = OpenItem(channel, _new_id(channel.id_prefix))
            yield self._item_event("added", item.item("in_progress"))
            yield self._part_event(item, f"{channel.part_events}.added", part=item.part())
        item.text += text
        item.logprobs += logprobs
        scores = item.scores(logprobs)
        yield self._part_event(item, f"{channel.text_events}.delta", delta=text, **scores)

    def _close(self, status: str) -> Iterator[Sent]:
        if not (item := self._open):
            return
        channel, scores, self._open = item.channel, item.scores(item.logprobs), None
        yield self._part_event(item, f"{channel.text_events}.done", text=item.text, **scores)
        yield self._part_event(item, f"{channel.part_events}.done", part=item.part())
        yield self._item_event("done", done := item.item(status))
        self._output.append(done)

    def _call(self, call: Json) -> Iterator[Sent]:
        """A call is sent only whole, since one that is cut off must not be offered."""
        item = self._tools.item_for(call)
        prefix, name, events = CALLS[item["type"]]
        item |= {"id": _new_id(prefix), "status": "completed"}
        place = {"item_id": item["id"], "output_index": len(self._output)}
        yield self._item_event("added", item | {name: "", "status": "in_progress"})
        yield self._event(f"{events}.delta", **place, delta=item[name])
        yield self._event(f"{events}.done", **place, **{name: item[name]})
        yield self._item_event("done", item)
        self._output.append(item)

    def _finish(self, reply: Reply) -> Iterator[Sent]:
        cut_off = reply.finish_reason == "length"
        status = "incomplete" if cut_off else "completed"
        if not (reply.text or reply.tool_calls or cut_off):  # agents ask again until one comes
            yield from self._extend(TEXT, "")
        yield from self._close(status)
        for call in reply.tool_calls:
            yield from self._call(call)
        self._response = self._response | {
            "status": status,
            "completed_at": None if cut_off else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": self._output,
            "store": self._keep(self._response["id"], self._output),
            "usage": _usage(reply.stats),
            "stats": self._order.stats(reply.stats),
        }
        yield self._event(status, response=self._response)

    def _item_event(self, change: str, item: Json) -> Sent:
        return self._event(f"output_item.{change}", output_index=len(self._output), item=item)

    def _part_event(self, item: OpenItem, kind: str, **fields: Any) -> Sent:
        place = {"output_index": len(self._output), f"{item.channel.parts}_index": 0}
        return self._event(kind, item_id=item.id, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> Sent:
        name = f"response.{kind}"
        return Sent({"type": name, "sequence_number": next(self._numbers), **fields}, name)


def _begun(order: ReplyOrder[Any], appliance: Appliance) -> Json:
    body, options = order.body, order.options
    echoed = ("instructions", "previous_response_id", "metadata", "reasoning", "truncation")
    return {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": appliance.name,
        "status": "in_progress",
        "output": [],
        **dict.fromkeys(("error", "incomplete_details", "usage")),
        **{name: getattr(body, name) for name in echoed},
        **{name: options.get(name) for name in ("temperature", "top_p")},
        "max_output_tokens": options.get("max_tokens"),
        "parallel_tool_calls": options.get("parallel_tool_calls", True),
        "text": {"format": {"type": "text"}} | (body.text or {}),
        "tool_choice": body.tool_choice or "auto",
        "tools": body.tools or [],
    }


def _usage(stats: Stats) -> Json:
    return {
        "input_tokens": stats.prompt_tokens,
        "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": stats.returned_tokens,
        "output_tokens_details": {"reasoning_tokens": stats.thinking_tokens},
        "total_tokens": stats.prompt_tokens + stats.returned_tokens,
    }


def _new_id(prefix: str) -> str:
    """It cannot be guessed, since it lets a client continue the conversation."""
    return f"{prefix}_{secrets.token_hex(16)}"
