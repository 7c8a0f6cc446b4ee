"""A text with gaps, and the canvas in which the model is to complete it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gemkiln.errors import RequestError
from gemkiln.families.chat_format import ChatFormat
from gemkiln.options import LONGEST_CANVAS
from gemkiln.schemas.values import valid_text

# In a canvas's given tokens, a position that is to be denoised.
GAP = -1
MARKED_GAP = re.compile(r"\[(_+)\]")
# More than the tokens of any canvas spell, so a longer text is refused before it is tokenised.
MOST_CANVAS_CHARACTERS = 64 * LONGEST_CANVAS

# Text, and gaps as their lengths in tokens.
Parts = Sequence[str | int]


@dataclass(frozen=True)
class GappedCanvas:
    """`texts` are what lies before, between and after the gaps."""

    texts: list[str]
    tokens: list[int]
    gaps: list[slice]

    def request(self) -> str:
        return f"Write this text again, with each ___ filled in.\n\n{'___'.join(self.texts)}"

    def completed(self, written: Sequence[str]) -> tuple[str, list[str]]:
        """The whole text, and each gap's part of it. A space that was given is not doubled."""
        gaps = [
            gap.removeprefix(" ") if before.endswith(" ") else gap
            for before, gap in zip(self.texts, written, strict=False)
        ]
        return "".join(text + gap for text, gap in zip(self.texts, [*gaps, ""], strict=True)), gaps


def read_gaps(text: str | Parts, chat_format: ChatFormat) -> GappedCanvas:
    texts, lengths = separated(text)
    # The model begins every answer with an empty thought.
    vocabulary, tokens, gaps = chat_format.vocabulary, chat_format.empty_thought(), []
    for before, length in zip(texts, lengths, strict=False):
        # A word's token holds the space before it, so that space belongs to the gap.
        tokens += vocabulary.encode_text(before.removesuffix(" "))
        gaps.append(slice(len(tokens), len(tokens) + length))
        tokens += [GAP] * min(length, LONGEST_CANVAS)
    tokens += vocabulary.encode_text(texts[-1])
    return GappedCanvas(texts, closed(tokens, chat_format, "The text with its gaps"), gaps)


def closed(tokens: list[int], chat_format: ChatFormat, what: str) -> list[int]:
    end = chat_format.token(chat_format.markers.turn_close)
    whole = tokens if end is None else [*tokens, end]
    if len(whole) > LONGEST_CANVAS:
        raise too_long(what, len(whole))
    return whole


def too_long(what: str, tokens: int) -> RequestError:
    return RequestError(
        f"{what} would take {tokens:,} tokens or more, and one canvas holds "
        f"{LONGEST_CANVAS:,}. Send it in parts."
    )


def separated(text: object) -> tuple[list[str], list[int]]:
    parts = text if isinstance(text, list | tuple) else [text]
    if sum(1 + len(p) if isinstance(p, str) else 64 for p in parts) > MOST_CANVAS_CHARACTERS:
        raise too_long("The text with its gaps", LONGEST_CANVAS + 1)
    if isinstance(text, str):
        text = [len(part) if n % 2 else part for n, part in enumerate(MARKED_GAP.split(text))]
    texts, lengths = [""], []
    listed = isinstance(text, list | tuple)
    for part in text if isinstance(text, list | tuple) else [text]:
        if isinstance(part, str):
            texts[-1] += valid_text(part, "The text")
        elif listed and type(part) is int and part > 0:
            lengths.append(part)
            texts.append("")
        else:
            raise RequestError(
                f"The text to fill holds {part!r:.40}. Give a string, or a list of strings and "
                "the gaps' lengths in tokens."
            )
    if not lengths:
        raise RequestError("The text has no gap. Mark one of three tokens as [___].")
    return texts, lengths
