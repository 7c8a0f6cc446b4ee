"""A file as the model will get it: its text, or its pictures at their final size."""

import mimetypes
import os
import re
from dataclasses import dataclass, field, replace

from PIL import Image

from gemkiln.media.image_files import ImageSource
from gemkiln.media.image_grid import Picture
from gemkiln.media.sources import FileSource, explained, head_of, is_media, opened
from gemkiln.media.text_files import MOST_TEXT_BYTES, Text, read_text
from gemkiln.media.work import UNLIMITED, Work
from gemkiln.paths import user_path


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

    @property
    def path_or_bytes(self) -> FileSource:
        assert not isinstance(self.source, Attachment | Image.Image)
        return self.source

    def rereadable(self, number: int) -> "GivenFile":
        """A file is opened for its headers and again for its content, which a pipe cannot be."""
        with explained(self.label(number)):
            if not self._path or user_path(self._path).is_file():
                return self
            with opened(self._path) as file:
                return replace(self, source=file.read(), given_name=self.name)

    def is_text(self, number: int) -> bool:
        """If not, it is for the picture reader to read, or to refuse."""
        if isinstance(self.source, Attachment):
            return self.source.text is not None
        if not self.may_be_text or isinstance(self.source, Image.Image):
            return False
        # A text that is called a picture is most often a failed download.
        claimed = mimetypes.guess_type(f"/{self.name}")[0] or ""
        if claimed.startswith(("image/", "application/pdf")) and "svg" not in claimed:
            return False
        with explained(self.label(number)), opened(self.source) as file:
            return bool(head := head_of(file)) and not is_media(head)

    def text(self, number: int, work: Work = UNLIMITED) -> Text:
        if isinstance(source := self.source, Attachment):
            return Text(source.text or "", source.encoding, source.encoding_guessed)
        label = self.label(number)
        return read_text(self.path_or_bytes, label, self.encoding, MOST_TEXT_BYTES, work)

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


def quoted(name: str, text: str) -> str:
    """A text file in a message, behind a fence that nothing in it can close."""
    fence = "`" * max((len(run[0]) + 1 for run in re.finditer("```+", text)), default=3)
    return f"{f'File: {name}' if name else 'File:'}\n{fence}\n{text.rstrip()}\n{fence}"
