"""A model in this user's own server, with as much of an Appliance as the commands need."""

import json
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import cache, cached_property
from itertools import chain
from typing import Any, TypeVar

from pydantic import TypeAdapter

from gemkiln.bundle.folder import Bundle
from gemkiln.chat.prompt.questions import Questions
from gemkiln.chat.request.messages import Images, Messages
from gemkiln.events import Delta, Event, Filling, Progress, Reading, Reply, Step
from gemkiln.options import Mode
from gemkiln.server.client.connection import Connection, Json
from gemkiln.server.client.uploads import Uploads
from gemkiln.server.registry import ServerRecord, find_server

Result = TypeVar("Result")


class RemoteAppliance:
    """The server sends no token ids, and no steps of a `fill`, so those lists are empty."""

    def __init__(self, bundle: Bundle, server: ServerRecord) -> None:
        self.name, self.port = bundle.folder.name, server.port
        self._connection, self._uploads = Connection(bundle.folder, server), Uploads()
        self._draft = ""

    @classmethod
    def find(cls, bundle: Bundle) -> "RemoteAppliance | None":
        server = find_server(bundle.folder, bundle.manifest)
        return cls(bundle, server) if server else None

    @property
    def slots(self) -> int:
        return int(self._description["slots"])

    @property
    def modes(self) -> tuple[Mode, ...]:
        return tuple(self._description["modes"])

    def stream(
        self, prompt: Messages, images: Images = None, *, stream_canvas: bool = True, **options: Any
    ) -> Generator[Event]:
        """A bad request raises here. Without `stream_canvas` there are no Steps or Progress."""
        body = {"messages": self._uploads.messages(prompt, images), **options}
        body |= {"stream": True, "stream_canvas": stream_canvas}
        chunks = self._connection.messages("/v1/chat/completions", body)
        return self._events(next(chunks, None), chunks)

    def read(self, text: str, questions: Questions, images: Images, **options: Any) -> Reading:
        body = {"text": text, "questions": questions, "images": self._uploads.urls(images)}
        return _as(Reading, self._connection.result("/v1/read", body | options))

    def fill(self, text: str, prompt: str | None, images: Images, **options: Any) -> Filling:
        body = {"text": text, "prompt": prompt, "images": self._uploads.urls(images)}
        result = self._connection.result("/v1/fill", body | options)
        return _as(Filling, result | {"prompt_ids": [], "steps": []})

    def decode(self, _draft: Iterable[int]) -> str:
        """Of the newest Step, which came with its text."""
        return self._draft

    @cached_property
    def _description(self) -> Json:
        return self._connection.result("/v1/models/gemkiln")

    def _events(self, first: Json | None, rest: Generator[Json]) -> Generator[Event]:
        reply: Json = {"text": "", "thinking": "", "tool_calls": [], "logprobs": None}
        with closing(rest):
            for chunk in chain([first] if first else [], rest):
                [choice] = chunk["choices"]
                yield from _gathered(choice, reply)
                if "progress" in chunk:
                    yield _as(Progress, chunk["progress"])
                elif "step" in chunk:
                    self._draft = chunk["step"]["text"]
                    yield _as(Step, chunk["step"])
                elif reason := choice["finish_reason"]:
                    reply |= {"finish_reason": reason, "stats": chunk["stats"]}
                    yield _as(Reply, reply | {"prompt_ids": [], "token_ids": []})
                    return
        raise self._connection.gone()


def _gathered(choice: Json, reply: Json) -> Iterator[Delta]:
    """Adds what a chunk says to `reply`, and yields its new text."""
    said = choice["delta"]
    for call in said.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
        reply["tool_calls"].append({"id": call["id"], "type": call["type"], "function": function})
    if choice["logprobs"]:
        reply["logprobs"] = reply["logprobs"] or []
        reply["logprobs"] += choice["logprobs"]["content"]
    delta = Delta(text=said.get("content", ""), thinking=said.get("reasoning_content", ""))
    reply["text"] += delta.text
    reply["thinking"] += delta.thinking
    if delta.text or delta.thinking:
        yield delta


def _as(kind: type[Result], fields: Json) -> Result:
    result: Result = _adapter(kind).validate_python(fields)
    return result


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
