"""Turns the pictures and files of a prompt into data URLs, since the server opens no path."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from gemkiln.chat.request.messages import Images, Messages, given_file, read_turns
from gemkiln.errors import RequestError
from gemkiln.paths import user_path

Json = dict[str, Any]


class Uploads:
    def __init__(self) -> None:
        # By the picture's identity, which holding it keeps from being reused.
        self._urls: dict[int, tuple[Image.Image, str]] = {}

    def messages(self, prompt: Messages, images: Images) -> list[Json]:
        read_turns(prompt, images)  # so that a mistake gets the words that it would get locally
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages: list[Json] = [dict(message) for message in given]
        if pictures := [{"type": "image", "image": image} for image in _listed(images)]:
            last = next(message for message in reversed(messages) if message["role"] == "user")
            content = last["content"]
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            texts = [place for place, part in enumerate(parts) if part["type"] == "text"]
            at = max(texts, default=len(parts))
            last["content"] = [*parts[:at], *pictures, *parts[at:]]
        for message in messages:
            if isinstance(message.get("content"), list):
                message["content"] = list(map(self._part, message["content"]))
        return messages

    def urls(self, images: Images) -> list[str]:
        return list(map(self._url, _listed(images)))

    def _part(self, part: Json) -> Json:
        match part:
            case {"type": "image", "image": source}:
                return {"type": "image_url", "image_url": {"url": self._url(source)}}
            case {"type": "file", "file": str(path)}:
                file = {"file_data": self._url(path), "filename": given_file(path, "").name}
                return {"type": "file", "file": file}
        return part

    def _url(self, source: Image.Image | str | bytes) -> str:
        if isinstance(source, bytes):
            return _data_url(source)
        if not isinstance(source, Image.Image):
            try:
                return _data_url(user_path(source).read_bytes())
            except OSError as error:
                message = f"Cannot read the file '{source}': {error.strerror}. Check the path."
                raise RequestError(message) from None
        if id(source) not in self._urls:
            source.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
            self._urls[id(source)] = source, _data_url(file.getvalue())
        return self._urls[id(source)][1]


def _listed(images: Any) -> Sequence[Any]:
    return images if isinstance(images, list | tuple) else [images] * (images is not None)


def _data_url(content: bytes) -> str:
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"
