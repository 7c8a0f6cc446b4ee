"""Joins a rendered conversation and its pictures into the prompt that the backbone reads."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import TEMPLATE_FILE, TOKENIZER_FILE
from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.chat.prompt.continuation import begun_tokens, split_begun_reply
from gemkiln.chat.prompt.overflow import fit_prompt, require_room
from gemkiln.chat.prompt.prompt import Prompt
from gemkiln.chat.prompt.template import ChatTemplate
from gemkiln.chat.request.messages import Turn
from gemkiln.chat.request.schemas import with_instruction
from gemkiln.errors import RequestError
from gemkiln.families import CHAT_FORMATS
from gemkiln.media.attachments import Attachment, GivenFile, View, quoted, views_of
from gemkiln.media.image_grid import ImageSpan, Picture
from gemkiln.options import Options


class PromptBuilder:
    def __init__(self, bundle: Bundle) -> None:
        self._model = bundle.model
        self.vocabulary = Vocabulary(bundle.folder / TOKENIZER_FILE)
        self.chat_format = CHAT_FORMATS[bundle.model.chat_format](self.vocabulary)
        source = (bundle.folder / TEMPLATE_FILE).read_text(encoding="utf-8")
        self._template = ChatTemplate(source, bundle.model.tokens.template_names, self.chat_format)

    def build(self, turns: Sequence[Turn], options: Options, context: int) -> Prompt:
        prompt = self.draft(turns, options, context)
        require_room(prompt, turns, options, context)
        return prompt

    def draft(self, turns: Sequence[Turn], options: Options, context: int) -> Prompt:
        """The prompt, even if it is too long."""
        begun = None
        if options.continue_final_message:
            turns, begun = split_begun_reply(turns)
        if options.json_schema is not None:
            turns = with_instruction(turns, options.json_schema)
        tools = [*map(self.chat_format.declaration, options.tools)]
        turns, pictures = self._with_files_read(turns, options, context)

        def of(kept: Sequence[Turn]) -> Prompt:
            rendered = self._template.encode(kept, thinking=options.thinking, tools=tools)
            if begun:
                rendered += begun_tokens(begun, rendered, self.chat_format)
            shown = [pictures[id(file)] for file in _files(kept)]
            return replace(
                self._with_pictures(rendered, shown), dropped_messages=len(turns) - len(kept)
            )

        return fit_prompt(turns, of, options, context)

    def attach(self, file: GivenFile, options: Options) -> Attachment:
        if (text := file.text(1)) is not None:
            tokens = len(self.vocabulary.encode_text(quoted(file.name, text.content)))
            return Attachment(
                name=file.name,
                text=text.content,
                views=(),
                tokens=tokens,
                encoding=text.encoding,
                encoding_guessed=text.guessed,
            )
        views = tuple(self._views(file, 1, options, math.inf))
        tokens = sum(view.tokens for view in views)
        return Attachment(name=file.name, text=None, views=views, tokens=tokens)

    def _views(self, file: GivenFile, number: int, options: Options, room: float) -> Iterator[View]:
        if self._model.vision is None:
            raise RequestError(
                f"This model has no vision tower, so it cannot see {file.label(number)}. "
                "Send text alone, or use a model that reads pictures.",
                code="no_vision",
            )
        budgets = options.image_tokens, options.strip_tokens
        return views_of(file, number, *budgets, self._model.vision, room)

    def _with_files_read(
        self, turns: Sequence[Turn], options: Options, room: int
    ) -> tuple[list[Turn], dict[int, Picture]]:
        """Each file becomes its text, or a part for each picture.

        Newest first, so that those for which no prompt can have room are not held in memory.
        """
        read: dict[int, list[str | GivenFile]] = {}
        pictures: dict[int, Picture] = {}
        for number, file in reversed([*enumerate(_files(turns), 1)]):
            text = file.text(number)
            parts = read[id(file)] = [] if text is None else [quoted(file.name, text.content)]
            for view in () if parts else self._views(file, number, options, room):
                parts.append(part := replace(file))
                pictures[id(part)], room = view._picture, room - view.tokens
        return [_with_parts(turn, read) for turn in turns], pictures

    def _with_pictures(self, rendered: list[int], pictures: Sequence[Picture]) -> Prompt:
        tokens = self._model.tokens
        if tokens.image is None or tokens.image_start is None or tokens.image_end is None:
            return Prompt(rendered, system_end=self.chat_format.system_end(rendered))
        if rendered.count(tokens.image) != len(pictures):
            raise RequestError(
                f"The model's chat template made room for {rendered.count(tokens.image)} pictures "
                f"where {len(pictures)} were sent. Export it again with a template for pictures."
            )
        ids: list[int] = []
        spans: list[ImageSpan] = []
        for token in rendered:
            if token != tokens.image:
                ids.append(token)
                continue
            spans.append(span := ImageSpan(len(ids) + 1, pictures[len(spans)]))
            ids += [
                tokens.image_start,
                *[tokens.image] * span.picture.grid.tokens,
                tokens.image_end,
            ]
        return Prompt(ids, tuple(spans), self.chat_format.system_end(ids))


def _files(turns: Sequence[Turn]) -> list[GivenFile]:
    return [part for turn in turns for part in turn.parts if isinstance(part, GivenFile)]


def _with_parts(turn: Turn, read: Mapping[int, list[str | GivenFile]]) -> Turn:
    """A template trims each part of text, so a file's is joined to its neighbours here."""
    if isinstance(turn.content, str):
        return turn
    parts: list[str | GivenFile] = []
    after_file = False
    for given in turn.content:
        is_file = isinstance(given, GivenFile)
        for part in read[id(given)] if is_file else [given]:
            before = parts[-1] if parts and (is_file or after_file) else None
            if isinstance(before, str) and isinstance(part, str):
                parts[-1] = f"{before}\n\n{part}"
            else:
                parts.append(part)
        after_file = is_file
    return replace(turn, content=parts)
