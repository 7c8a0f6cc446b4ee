"""Joins a rendered conversation and its pictures into the prompt that the backbone reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import TEMPLATE_FILE, TOKENIZER_FILE
from gemkiln.errors import RequestError
from gemkiln.prompt.image_files import load_image
from gemkiln.prompt.image_grid import Picture, fit_picture
from gemkiln.prompt.messages import Attachment, Turn
from gemkiln.prompt.template import ChatTemplate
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
    ids: list[int]
    images: tuple[ImageSpan, ...] = ()


class PromptBuilder:
    def __init__(self, bundle: Bundle) -> None:
        self._model = bundle.model
        self.vocabulary = Vocabulary(bundle.folder / TOKENIZER_FILE)
        source = (bundle.folder / TEMPLATE_FILE).read_text(encoding="utf-8")
        self._template = ChatTemplate(source, bundle.model.tokens.template_names, self.vocabulary)

    def build(self, turns: Sequence[Turn], *, thinking: bool, image_tokens: int) -> Prompt:
        tokens = self._model.tokens
        attached = [part for turn in turns for part in turn.parts if isinstance(part, Attachment)]
        rendered = self._template.encode(turns, thinking=thinking)
        if rendered.count(tokens.image) != len(attached):
            raise RequestError(
                f"The model's chat template made room for {rendered.count(tokens.image)} pictures "
                f"where {len(attached)} were sent. Export it again with a template for pictures."
            )
        ids: list[int] = []
        spans: list[ImageSpan] = []
        for token in rendered:
            if token != tokens.image:
                ids.append(token)
                continue
            image = load_image(attached[len(spans)].source, len(spans) + 1)
            picture = fit_picture(image, image_tokens, self._model.vision)
            spans.append(ImageSpan(len(ids) + 1, picture))
            ids += [tokens.image_start, *[tokens.image] * picture.grid.tokens, tokens.image_end]
        return Prompt(ids, tuple(spans))
