"""The files of one prompt: measured first, read once there is memory, and decoded last."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gemkiln.chat.prompt.encoder import text_memory
from gemkiln.chat.request.history import Turn
from gemkiln.errors import RequestError
from gemkiln.media.attachments import GivenFile, quoted
from gemkiln.media.file_contents import Sizing, contents_of
from gemkiln.media.image_grid import ImageSpan, Picture
from gemkiln.media.text_files import MOST_TEXT_BYTES
from gemkiln.media.work import Work

# What a waiting task holds for each token: its id in two lists, and its key.
KEPT_BYTES_PER_TOKEN = 24


class PromptFiles:
    def __init__(self, turns: Sequence[Turn], sizing: Sizing | None, work: Work) -> None:
        self._work, self._cell = work, sizing.cell if sizing else 0
        self._given = _files(turns)
        self._contents = []
        for number, file in enumerate(self._given, 1):
            work.pause()
            self._contents.append(contents_of(file, number, sizing, work))
        self.tokens = sum(view.tokens for file in self._contents for view in file.views)
        # By the identity of the part that stands for each picture.
        self._pictures: dict[int, Picture] = {}

    def reserve(self, characters: int, limit: int | None, room: int) -> None:
        """For the whole prompt, whose text stops at `limit` tokens and has `room` for pictures."""
        decoded = [file for file in self._contents if room or not file.views]
        pixels = min(sum(file.undrawn_bytes for file in decoded), 3 * self._cell**2 * room)
        characters += sum(file.characters or 0 for file in decoded)
        characters += MOST_TEXT_BYTES * any(file.characters is None for file in decoded)
        kept = pixels + KEPT_BYTES_PER_TOKEN * min(room, 2 * characters + self.tokens)
        text = text_memory(characters + self.tokens, limit)
        largest = max(decoded, key=lambda file: file.memory, default=None)
        what = largest.label if largest and largest.memory > text + kept else "this request"
        self._work.reserve(text + kept + (largest.memory if largest else 0), what, kept)

    def with_files_read(self, turns: Sequence[Turn]) -> list[Turn]:
        """Each file becomes its text, or a part for each picture."""
        read: dict[int, list[str | GivenFile]] = {}
        expanded = 0
        for given, contents in zip(self._given, self._contents, strict=True):
            parts = read[id(given)] = []
            for view in contents.views:
                parts.append(part := replace(given))
                self._pictures[id(part)] = view._picture
            if not parts:
                text = contents.file.text(contents.number, self._work)
                parts.append(quoted(given.name, text.content))
                expanded += len(text.content) if contents.characters is None else 0
                if expanded > MOST_TEXT_BYTES:
                    raise RequestError(
                        f"The .docx and .xlsx files have more than {MOST_TEXT_BYTES:,} characters "
                        "together. Send fewer.",
                        code="request_too_large",
                    )
        return [_with_parts(turn, read) for turn in turns]

    def pictures_in(self, turns: Sequence[Turn]) -> list[Picture]:
        return [self._pictures[id(part)] for part in _files(turns)]

    def drawn(self, spans: Sequence[ImageSpan]) -> tuple[ImageSpan, ...]:
        """With pixels. `truncate` drops the oldest turns, so the spans are the last pictures."""
        dropped = sum(len(file.views) for file in self._contents) - len(spans)
        pictures: list[Picture] = []
        for file in self._contents:
            wanted = range(max(dropped, 0), len(file.views))
            pictures += (view._picture for view in file.drawn(wanted, self._work)[wanted.start :])
            dropped -= len(file.views)
        return tuple(ImageSpan(span.start, p) for span, p in zip(spans, pictures, strict=True))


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
