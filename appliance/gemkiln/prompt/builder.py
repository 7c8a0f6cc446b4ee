"""Joins a rendered conversation and its pictures into the prompt that the backbone reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import TEMPLATE_FILE, TOKENIZER_FILE
from gemkiln.errors import RequestError
from gemkiln.options import Options
from gemkiln.prompt.image_files import load_image
from gemkiln.prompt.image_grid import Picture, fit_picture
from gemkiln.prompt.messages import Attachment, Turn
from gemkiln.prompt.template import ChatTemplate
from gemkiln.prompt.tools import read_tools
from gemkiln.prompt.vocabulary import Vocabulary


@dataclass(frozen=True)
class ImageSpan:
    """The positions that a picture's soft tokens take."""

    start: int
    picture: Picture

    @property
    def end(self) -> int:
        return self.start + self.picture.grid.tokens


@dataclass(frozen=True)
class Prompt:
    """`system_end` is where the first turn after any system turn begins, or 0."""

    ids: list[int]
    images: tuple[ImageSpan, ...] = ()
    system_end: int = 0
    dropped_messages: int = 0

    def keys(self) -> NDArray[np.int64]:
        keys = np.array(self.ids, np.int64)
        for span in self.images:
            keys[span.start : span.end] = span.picture.fingerprint
        return keys


class PromptBuilder:
    def __init__(self, bundle: Bundle) -> None:
        self._model = bundle.model
        self.vocabulary = Vocabulary(bundle.folder / TOKENIZER_FILE)
        source = (bundle.folder / TEMPLATE_FILE).read_text(encoding="utf-8")
        self._template = ChatTemplate(source, bundle.model.tokens.template_names, self.vocabulary)

    def for_request(self, options: Options) -> Callable[[Sequence[Turn]], Prompt]:
        """A function from turns to their prompt, which reads each picture once."""
        tools, pictures = read_tools(options.tools), dict[int, Picture]()

        def build(turns: Sequence[Turn]) -> Prompt:
            attached = [p for turn in turns for p in turn.parts if isinstance(p, Attachment)]
            for number, attachment in enumerate(attached, 1):
                if id(attachment) not in pictures:
                    image = load_image(attachment.source, number)
                    pictures[id(attachment)] = fit_picture(
                        image, options.image_tokens, self._model.vision
                    )
            rendered = self._template.encode(turns, thinking=options.thinking, tools=tools)
            return self._with_pictures(rendered, [pictures[id(a)] for a in attached])

        return build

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
