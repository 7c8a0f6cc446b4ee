"""Joins a rendered conversation and its pictures into the prompt that the backbone reads."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import TEMPLATE_FILE, TOKENIZER_FILE
from gemkiln.errors import RequestError
from gemkiln.options import Options
from gemkiln.prompt.declarations import declaration
from gemkiln.prompt.image_files import load_image
from gemkiln.prompt.image_grid import Picture, fit_picture, size_image
from gemkiln.prompt.messages import Attachment, Turn
from gemkiln.prompt.overflow import fit_prompt
from gemkiln.prompt.prompt import ImageSpan, Prompt
from gemkiln.prompt.schemas import with_instruction
from gemkiln.prompt.template import ChatTemplate
from gemkiln.prompt.vocabulary import Vocabulary


class PromptBuilder:
    def __init__(self, bundle: Bundle) -> None:
        self._model = bundle.model
        self.vocabulary = Vocabulary(bundle.folder / TOKENIZER_FILE)
        source = (bundle.folder / TEMPLATE_FILE).read_text(encoding="utf-8")
        self._template = ChatTemplate(source, bundle.model.tokens.template_names, self.vocabulary)

    def build(self, turns: Sequence[Turn], options: Options, context: int) -> Prompt:
        if options.json_schema is not None:
            turns = with_instruction(turns, options.json_schema)
        tools, pictures = (
            [*map(declaration, options.tools)],
            self._pictures(turns, options, context),
        )

        def of(kept: Sequence[Turn]) -> Prompt:
            rendered = self._template.encode(kept, thinking=options.thinking, tools=tools)
            shown = [pictures[id(attachment)] for attachment in _attachments(kept)]
            return replace(
                self._with_pictures(rendered, shown), dropped_messages=len(turns) - len(kept)
            )

        return fit_prompt(turns, of, options, context)

    def _pictures(self, turns: Sequence[Turn], options: Options, room: int) -> dict[int, Picture]:
        """Newest first. Those that no prompt can have room for are only measured, not held."""
        vision, pictures = self._model.vision, {}
        for number, attachment in reversed([*enumerate(_attachments(turns), 1)]):
            image, budget = (
                load_image(attachment.source, number),
                attachment.budget or options.image_tokens,
            )
            grid = size_image(*image.size, budget, vision.patch_size * vision.pool_size)
            room -= grid.tokens
            measured = Picture(grid, np.empty(0, np.uint8), 0)
            pictures[id(attachment)] = fit_picture(image, budget, vision) if room > 0 else measured
        return pictures

    def _with_pictures(self, rendered: list[int], pictures: Sequence[Picture]) -> Prompt:
        tokens = self._model.tokens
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
        return Prompt(ids, tuple(spans), self._system_end(ids))

    def _system_end(self, ids: list[int]) -> int:
        turn, label = self.vocabulary.markers.get("<|turn>"), self.vocabulary.encode_text("system")
        starts = [position for position, token in enumerate(ids) if token == turn]
        is_system = len(starts) > 1 and ids[starts[0] + 1 :][: len(label)] == label
        return starts[1] if is_system else 0


def _attachments(turns: Sequence[Turn]) -> list[Attachment]:
    return [part for turn in turns for part in turn.parts if isinstance(part, Attachment)]
