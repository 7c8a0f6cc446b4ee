"""A reply's events as OpenAI's chat completion, whole or in chunks."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from gemkiln.events import Delta, Event, Logprob, Progress, Reply, Step
from gemkiln.server.protocols.choices import ChoicesWriter
from gemkiln.server.protocols.parts import arguments_text
from gemkiln.server.protocols.protocol import Json, Sent


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[Sent]:
        for index in range(self._order.choices):
            yield self._delta(index, {"role": "assistant"}, logprobs=self._logprobs([]))

    def _choice(self, index: int, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.thinking:
            message["reasoning_content"] = reply.thinking
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": _calls(reply)}
        return {"message": message, "logprobs": self._logprobs(reply.logprobs or ())}

    def _chunks(self, index: int, event: Event) -> Iterator[Sent]:
        with_canvas = self._order.body.stream_canvas
        match event:
            case Progress() if with_canvas:
                yield self._chunk(index, {"delta": {}}, progress=asdict(event))
            case Step() if with_canvas:
                step = asdict(event) | {"text": self._appliance.decode(event.draft)}
                yield self._chunk(index, {"delta": {}}, step=step)
            case Delta() if event.thinking:
                yield self._delta(index, {"reasoning_content": event.thinking})
            case Delta():
                logprobs = self._logprobs(event.logprobs)
                yield self._delta(index, {"content": event.text}, logprobs=logprobs)
            case Reply():
                yield from self._last_chunks(index, event)

    def _last_chunks(self, index: int, reply: Reply) -> Iterator[Sent]:
        """A call is sent only whole, since one that is cut off must not be offered."""
        for number, call in enumerate(_calls(reply)):
            yield self._delta(index, {"tool_calls": [{"index": number, **call}]})
        if not (reply.text or reply.tool_calls):
            yield self._delta(index, {"content": ""})
        end: Json = {"delta": {}, "finish_reason": reply.finish_reason}
        yield self._chunk(index, end, stats=self._order.stats(reply.stats))

    def _delta(self, index: int, delta: Json, **fields: Any) -> Sent:
        return self._chunk(index, {"delta": delta, **fields})

    def _logprobs(self, entries: Iterable[Logprob]) -> Json | None:
        if not self._order.options.get("logprobs"):
            return None
        return {"content": [asdict(entry) for entry in entries], "refusal": None}


def _calls(reply: Reply) -> list[Json]:
    return [
        call | {"function": call["function"] | {"arguments": arguments_text(call)}}
        for call in reply.tool_calls
    ]
