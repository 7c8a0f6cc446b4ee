"""A model in this user's own server, with as much of an Appliance as `gemkiln chat` needs."""

import base64
import io
import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import TypeAdapter

from gemkiln.bundle.folder import Bundle
from gemkiln.errors import GemkilnError
from gemkiln.events import Delta, Event, Progress, Reply, Stats, Step
from gemkiln.server.registry import ServerRecord, find_server

Json = dict[str, Any]
# Many keep-alives long.
SILENCE_SECONDS = 120


class RemoteAppliance:
    def __init__(self, folder: Path, server: ServerRecord) -> None:
        self.name = folder.name
        self._folder = folder
        self._server = server
        self._draft = ""
        # By the picture's identity, which holding it keeps from being reused.
        self._urls: dict[int, tuple[Image.Image, str]] = {}

    @classmethod
    def find(cls, bundle: Bundle) -> "RemoteAppliance | None":
        server = find_server(bundle.folder, bundle.manifest)
        return cls(bundle.folder, server) if server else None

    @property
    def port(self) -> int:
        return self._server.port

    def stream(self, prompt: Sequence[Json], **options: Any) -> Generator[Event]:
        messages = [message | {"content": self._content(message["content"])} for message in prompt]
        body = {"messages": messages, "stream": True, "stream_canvas": True, **options}
        text = thinking = ""
        with closing(self._chunks(body)) as chunks:
            for chunk in chunks:
                [choice] = chunk["choices"]
                said = choice["delta"]
                delta = Delta(
                    text=said.get("content", ""), thinking=said.get("reasoning_content", "")
                )
                text, thinking = text + delta.text, thinking + delta.thinking
                if delta.text or delta.thinking:
                    yield delta
                elif "progress" in chunk:
                    yield TypeAdapter(Progress).validate_python(chunk["progress"])
                elif "step" in chunk:
                    self._draft = chunk["step"]["text"]
                    yield TypeAdapter(Step).validate_python(chunk["step"])
                elif reason := choice["finish_reason"]:
                    stats = TypeAdapter(Stats).validate_python(chunk["stats"])
                    nothing: Json = {"tool_calls": [], "prompt_ids": [], "token_ids": []}
                    yield Reply(
                        text=text, thinking=thinking, finish_reason=reason, stats=stats, **nothing
                    )
                    return
        raise self._gone()

    def decode(self, _draft: Iterable[int]) -> str:
        """Of the newest Step, which came with its text."""
        return self._draft

    def _chunks(self, body: Json) -> Generator[Json]:
        # Asked anew, as the server may have been killed or restarted since the last message.
        server = find_server(self._folder, self._server.manifest)
        if server is None:
            raise self._gone()
        headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/json"}
        try:
            # Not urllib, which would obey the proxy variables.
            with closing(HTTPConnection(server.host, server.port, SILENCE_SECONDS)) as connection:
                connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
                with connection.getresponse() as response:
                    sent = _data(response) if response.status == 200 else [response.read()]
                    for chunk in map(json.loads, sent):
                        if "error" in chunk:
                            raise GemkilnError(chunk["error"]["message"])
                        yield chunk
        except (OSError, HTTPException, ValueError) as error:
            raise self._gone() from error

    def _content(self, content: str | list[Json]) -> str | list[Json]:
        if isinstance(content, str):
            return content
        return [
            {"type": "image_url", "image_url": {"url": self._url(part["image"])}}
            if part["type"] == "image"
            else part
            for part in content
        ]

    def _url(self, picture: Image.Image) -> str:
        if id(picture) not in self._urls:
            picture.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
            encoded = base64.b64encode(file.getvalue()).decode()
            self._urls[id(picture)] = picture, f"data:image/png;base64,{encoded}"
        return self._urls[id(picture)][1]

    def _gone(self) -> GemkilnError:
        return GemkilnError(
            f"The server on port {self.port} no longer answers. Start it again, or run this "
            "command with --local."
        )


def _data(lines: Iterable[bytes]) -> Iterator[bytes]:
    return (line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: {"))
