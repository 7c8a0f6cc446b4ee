"""A file as the model will get it: its text, or its pictures at their final size."""

import mimetypes
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from PIL import Image

from gemkiln.bundle.model import VisionModel
from gemkiln.media.image_files import ImageSource, load_pictures
from gemkiln.media.image_grid import Picture, fit_picture, measure_picture
from gemkiln.media.sources import explained, head_of, is_media, opened
from gemkiln.media.strips import shrinks_past_reading, strip_boxes
from gemkiln.media.text_files import MOST_TEXT_BYTES, Text, read_text


@dataclass(frozen=True, kw_only=True, eq=False)
class View:
    """One picture as the model sees it. Pages and strips count from 1, and an uncut page's is 0."""

    page: int
    strip: int
    source_size: tuple[int, int]
    too_small: bool
    _picture: Picture = field(repr=False)

    @property
    def size(self) -> tuple[int, int]:
        return self._picture.grid.size

    @property
    def tokens(self) -> int:
        return self._picture.grid.tokens

    @property
    def image(self) -> Image.Image:
        return Image.fromarray(self._picture.pixels)


@dataclass(frozen=True, kw_only=True, eq=False)
class Attachment:
    """A file that has been read. It has a `text` or `views`, and `tokens` is what they cost.

    `encoding` is the one in which a text file was read. With `encoding_guessed` it may be wrong.
    """

    name: str
    text: str | None
    views: tuple[View, ...]
    tokens: int
    encoding: str | None = None
    encoding_guessed: bool = False


@dataclass(frozen=True)
class GivenFile:
    """As a message holds it. `budget` overrides the request's."""

    source: ImageSource | Attachment
    budget: int | None = None
    may_be_text: bool = False
    given_name: str = ""
    encoding: str | None = None

    @property
    def name(self) -> str:
        if isinstance(self.source, Attachment):
            return self.source.name
        name = self.given_name or os.path.basename(self._path)  # noqa: PTH119
        return name.encode(errors="replace").decode()

    def text(self, number: int) -> Text | None:
        """None for a file that is for the picture reader to read, or to refuse."""
        source, label = self.source, self.label(number)
        if isinstance(source, Attachment):
            text = source.text
            return None if text is None else Text(text, source.encoding, source.encoding_guessed)
        if not self.may_be_text or isinstance(source, Image.Image):
            return None
        # A text that is called a picture is most often a failed download.
        claimed = mimetypes.guess_type(f"/{self.name}")[0] or ""
        if claimed.startswith(("image/", "application/pdf")) and "svg" not in claimed:
            return None
        with explained(label), opened(source) as file:
            if not (head := head_of(file)) or is_media(head):
                return None
            return read_text(file, label, self.encoding, MOST_TEXT_BYTES)

    def label(self, number: int) -> str:
        if name := self.given_name or self._path:
            return f"the {self._kind} '{name}'"
        return f"{self._kind} {number}"

    @property
    def _kind(self) -> str:
        return "file" if self.may_be_text else "picture"

    @property
    def _path(self) -> str:
        return os.fsdecode(self.source) if isinstance(self.source, str | os.PathLike) else ""


def views_of(
    file: GivenFile, number: int, budget: int, total: int | None, vision: VisionModel, room: float
) -> Iterator[View]:
    """With a `total`, long pictures are cut. Those beyond `room` tokens are only measured."""
    cell, budget = vision.patch_size * vision.pool_size, file.budget or budget
    if isinstance(file.source, Attachment):
        yield from (_for_model(view, budget, vision) for view in file.source.views)
        return
    for page, image in enumerate(load_pictures(file.source, file.label(number)), 1):
        boxes = strip_boxes(image.size, budget, total or 0, cell)
        for strip, box in enumerate(boxes, len(boxes) > 1):
            part = image.crop(box) if strip else image
            picture = measure_picture(part.size, budget, vision)
            room -= picture.grid.tokens
            yield View(
                page=page,
                strip=strip,
                source_size=image.size,
                too_small=shrinks_past_reading(part.size, picture.grid.size, image.size),
                _picture=fit_picture(part, budget, vision) if room > 0 else picture,
            )


def quoted(name: str, text: str) -> str:
    """A text file in a message, behind a fence that nothing in it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{f'File: {name}' if name else 'File:'}\n{fence}\n{text.rstrip()}\n{fence}"


def _for_model(view: View, budget: int, vision: VisionModel) -> View:
    """One that another model attached may have cells of another size."""
    if view._picture.grid.cell == vision.patch_size * vision.pool_size:
        return view
    return replace(view, _picture=fit_picture(view.image, budget, vision))
