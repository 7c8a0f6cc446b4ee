"""Where a search's words stand in a message."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

EXCERPT_LEAD, EXCERPT_REST = 20, 80


@dataclass(frozen=True)
class Match:
    """An excerpt around the first word found, and each spelling that the words have in the text."""

    before: str
    word: str
    after: str
    spellings: list[str]


def find_match(text: str, search: str) -> Match:
    words = re.compile("|".join(map(re.escape, search.casefold().split())))
    folded = text.casefold()
    spans = [found.span() for found in words.finditer(folded)]
    if len(folded) != len(text):  # as ß becomes ss
        ends = list(accumulate(len(character.casefold()) for character in text))
        spans = [
            (bisect_right(ends, start), bisect_right(ends, end - 1) + 1) for start, end in spans
        ]
    start, end = spans[0] if spans else (0, 0)
    lead = max(0, start - EXCERPT_LEAD)
    return Match(
        "…" * (lead > 0) + text[lead:start],
        text[start:end],
        text[end : end + EXCERPT_REST],
        sorted({text[start:end] for start, end in spans}),
    )
