"""Renders a conversation with the checkpoint's chat template, so that users' text stays text."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gemkiln.chat.prompt.encoder import Encoder
from gemkiln.chat.request.history import Turn, without_empty_ending
from gemkiln.errors import RequestError
from gemkiln.families.chat_format import ChatFormat
from gemkiln.media.work import Work
from gemkiln.schemas.values import Json

PRIVATE_USE = range(0xF0000, 0x110000)
PRIVATE_CHARACTER = re.compile("[\U000f0000-\U0010ffff]")


def compile_template(source: str) -> Template:
    """In a sandbox, with the whitespace rules and helpers that chat templates expect."""

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = raise_exception
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    # These tags only mark text for training, so they become a block that always renders.
    source = re.sub(r"({%-?\s*)generation(\s*-?%})", r"\1if true\2", source)
    source = re.sub(r"({%-?\s*)endgeneration(\s*-?%})", r"\1endif\2", source)
    return environment.from_string(source)


class ChatTemplate:
    def __init__(self, source: str, names: Mapping[str, str], chat_format: ChatFormat) -> None:
        self._template = compile_template(chat_format.mended_template(source))
        self._format = chat_format
        self._names = names
        self._vocabulary = vocabulary = chat_format.vocabulary
        self._openers = sorted({marker[0] for marker in vocabulary.markers})

    def encode(
        self,
        turns: Sequence[Turn],
        *,
        thinking: bool,
        tools: Sequence[Json] = (),
        encoder: Encoder | None = None,
    ) -> list[int]:
        """Token ids, with one image marker for each picture.

        While the template runs, each character that could begin a marker is swapped for one that
        the conversation does not use. Every marker in the result is then the template's own.
        """
        turns = without_empty_ending(turns)
        given = {"messages": [_message(turn) for turn in turns], "tools": list(tools) or None}
        used = {found[0] for text in _texts(given) for found in PRIVATE_CHARACTER.finditer(text)}
        unused = (chr(code) for code in PRIVATE_USE if chr(code) not in used)
        hide = dict(zip(self._openers, unused, strict=False))
        if len(hide) < len(self._openers):
            raise RequestError("The prompt holds every private-use character. Remove some.")
        restore = {stand_in: opener for opener, stand_in in hide.items()}
        encoder = encoder or Encoder(self._vocabulary)
        given = _translated(given, hide)
        rendered = self._format.render(
            given["messages"],
            lambda messages: self._render(given | {"messages": messages}, thinking, encoder.work),
        )
        return encoder.with_markers(rendered, partial(_translated, table=restore))

    def _render(self, given: Json, thinking: bool, work: Work) -> str:
        parts = []
        try:
            for part in self._template.generate(
                self._names, **given, add_generation_prompt=True, enable_thinking=thinking
            ):
                work.pause()
                parts.append(part)
        except (TemplateError, TypeError, AttributeError) as error:
            raise RequestError(
                f"The model's chat template refused these messages: {error}. "
                "Check their roles and order, and any tool's parameters."
            ) from error
        return "".join(parts)


def _message(turn: Turn) -> Json:
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in turn.parts
    ]
    content = turn.content if isinstance(turn.content, str) else parts
    return {"role": turn.role, "content": content, **turn.details}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)


def _translated(value: Any, table: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {_translated(key, table): _translated(item, table) for key, item in value.items()}
    if isinstance(value, list):
        return [_translated(item, table) for item in value]
    if isinstance(value, str):
        for old, new in table.items():  # str.translate would hold the GIL 20 times as long
            value = value.replace(old, new)
    return value
