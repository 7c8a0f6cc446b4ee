"""Tokenises one request's text in pieces, so that it can be paused, cancelled or cut short."""

from array import array
from collections.abc import Callable, Iterator

from gemkiln.bundle.vocabulary import PIECE_CHARACTERS, Vocabulary
from gemkiln.chat.prompt.recent_texts import RecentTexts
from gemkiln.errors import ContextError
from gemkiln.media.work import UNLIMITED, Work

# A prompt that is too long is still counted this far beyond the context, to say by how much.
COUNTED_BEYOND = 65_536
# The template's copies of a character, at up to four bytes each, and the lists that hold a token.
BYTES_PER_CHARACTER, BYTES_PER_TOKEN = 24, 24
# The tokenizer's own, for each character of the piece that it is at.
TOKENIZER_BYTES = 400
# One search for a marker holds the GIL, so it covers no more than this.
SEARCHED_CHARACTERS = 65_536


def text_memory(characters: int, context: int | None) -> int:
    """For a text from the template to its ids. With a `context`, tokenising stops beyond it."""
    tokens = 2 * characters if context is None else min(2 * characters, context + COUNTED_BEYOND)
    tokenizer = TOKENIZER_BYTES * min(characters, PIECE_CHARACTERS)
    return BYTES_PER_CHARACTER * characters + BYTES_PER_TOKEN * tokens + tokenizer


def beyond(tokens: int, context: int) -> ContextError:
    return ContextError(
        f"The prompt has at least {tokens:,} tokens, which leaves no room for a reply in a context "
        f"of {context:,}. Shorten it, or start with a larger context."
    )


class Encoder:
    """It remembers what it has tokenised, since `truncate` renders the same turns many times."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        work: Work = UNLIMITED,
        context: int | None = None,
        recent: RecentTexts | None = None,
    ) -> None:
        """`recent` is shared with the other requests to the same model."""
        self._recent = recent or RecentTexts()
        self.work = work
        self._vocabulary, self._context = vocabulary, context
        self._known: dict[str, array[int]] = {}

    def plain(self, text: str, before: int = 0) -> "array[int]":
        """Markers are ordinary text here. So many tokens stand `before` it."""
        if (known := self._known.get(text)) is None:
            known = self._known[text] = self._recent.find(text) or self._tokenised(text, before)
        return known

    def _tokenised(self, text: str, before: int) -> "array[int]":
        ids = array("i")
        for piece in self._vocabulary.encode_pieces(text):
            ids.extend(piece)
            self._go_on(before + len(ids))
        self._recent.keep(text, ids)
        return ids

    def with_markers(self, text: str, restore: Callable[[str], str] = str) -> list[int]:
        """A marker that `text` spells is that marker. The rest goes through `restore` first."""
        ids: list[int] = []
        for plain, marker in self._between_markers(text):
            known = self.plain(restore(plain), len(ids))
            ids += map(self._vocabulary.shared_ids.__getitem__, known)
            if marker:
                ids.append(self._vocabulary.markers[marker])
            self._go_on(len(ids))
        return ids

    def _go_on(self, tokens: int) -> None:
        self.work.pause()
        if self._context is not None and tokens > self._context + COUNTED_BEYOND:
            raise beyond(tokens, self._context)

    def _between_markers(self, text: str) -> Iterator[tuple[str, str]]:
        pattern, overlap = self._vocabulary.marker_pattern, self._vocabulary.longest_marker
        start = at = 0
        while at < len(text):
            end = at + SEARCHED_CHARACTERS
            found = pattern.search(text, at, end + overlap)
            if found and found.start() < end:
                yield text[start : found.start()], found[0]
                start = at = found.end()
            else:
                at = end
        yield text[start:], ""
