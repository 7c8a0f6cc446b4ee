"""Renders a conversation with the checkpoint's chat template, so that users' text stays text."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gemkiln.chat.request.history import Turn, without_empty_ending
from gemkiln.errors import RequestError
from gemkiln.families.chat_format import ChatFormat
from gemkiln.schemas.values import Json

PRIVATE_USE = range(0xF0000, 0x110000)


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
        longest_first = sorted(vocabulary.markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._openers = sorted({marker[0] for marker in vocabulary.markers})

    def encode(
        self, turns: Sequence[Turn], *, thinking: bool, tools: Sequence[Json] = ()
    ) -> list[int]:
        """Token ids, with one image marker for each picture.

        While the template runs, each character that could begin a marker is swapped for one that
        the conversation does not use. Every marker in the result is then the template's own.
        """
        turns = without_empty_ending(turns)
        given = {"messages": [_message(turn) for turn in turns], "tools": list(tools) or None}
        used = set(json.dumps(given, ensure_ascii=False))
        unused = (code for code in PRIVATE_USE if chr(code) not in used)
        hide = dict(zip(map(ord, self._openers), unused, strict=False))
        if len(hide) < len(self._openers):
            raise RequestError("The prompt holds every private-use character. Remove some.")
        restore = {stand_in: opener for opener, stand_in in hide.items()}
        ids: list[int] = []
        given = _translated(given, hide)
        rendered = self._format.render(
            given["messages"],
            lambda messages: self._render(given | {"messages": messages}, thinking),
        )
        for index, piece in enumerate(self._marker.split(rendered)):
            if index % 2:
                ids.append(self._vocabulary.markers[piece])
            elif piece:
                ids += self._vocabulary.encode_text(piece.translate(restore))
        return ids

    def _render(self, given: Json, thinking: bool) -> str:
        try:
            return self._template.render(
                self._names, **given, add_generation_prompt=True, enable_thinking=thinking
            )
        except (TemplateError, TypeError, AttributeError) as error:
            raise RequestError(
                f"The model's chat template refused these messages: {error}. "
                "Check their roles and order, and any tool's parameters."
            ) from error


def _message(turn: Turn) -> Json:
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in turn.parts
    ]
    content = turn.content if isinstance(turn.content, str) else parts
    return {"role": turn.role, "content": content, **turn.details}


def _translated(value: Any, table: Mapping[int, int]) -> Any:
    if isinstance(value, dict):
        return {key.translate(table): _translated(item, table) for key, item in value.items()}
    if isinstance(value, list):
        return [_translated(item, table) for item in value]
    return value.translate(table) if isinstance(value, str) else value
