"""The tokenizer, with markers kept apart from text in both directions."""

import codecs
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path

from tokenizers import AddedToken, Encoding, Tokenizer, decoders

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level tokenizer spells a visible byte as itself, and the others from U+0100 on, in order.
HIDDEN_BYTES = (*range(33), *range(127, 161), 173)
LETTER_BYTES = {
    chr(256 + HIDDEN_BYTES.index(byte) if byte in HIDDEN_BYTES else byte): bytes([byte])
    for byte in range(256)
}
# A long text is tokenised in pieces, and each is checked against the end of the one before it.
PIECE_CHARACTERS, OVERLAP_TOKENS, CHECKED_TOKENS = 8192, 64, 16
# Up to this length, holding the GIL costs less than handing it over.
SHORT_CHARACTERS = 1024


def special_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    added = tokenizer.get_added_tokens_decoder()
    return {token.content: token_id for token_id, token in added.items() if token.special}


class Vocabulary:
    def __init__(self, path: Path, markers: Collection[str] = ()) -> None:
        """Added tokens among `markers` count as special, even if the file says otherwise."""
        self._tokenizer = Tokenizer.from_file(str(path))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder().values()
        if plain := [t.content for t in added if t.content in markers and not t.special]:
            self._tokenizer.add_special_tokens([AddedToken(t, special=True) for t in plain])
        self._is_byte_level = isinstance(self._tokenizer.decoder, decoders.ByteLevel)
        self._tokenizer.encode_special_tokens = True
        self.markers = special_tokens(self._tokenizer)
        longest_first = sorted(self.markers, key=len, reverse=True)
        self.marker_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.longest_marker = max(map(len, longest_first), default=0)

    @cached_property
    def shared_ids(self) -> list[int]:
        """One object for each id. A list of these takes a fifth of the memory of fresh numbers."""
        return list(range(self._tokenizer.get_vocab_size()))

    def encode_text(self, text: str) -> list[int]:
        """A marker that is spelled out in `text` becomes ordinary tokens."""
        return [token for piece in self.encode_pieces(text) for token in piece]

    def encode_pieces(self, text: str) -> Iterator[list[int]]:
        """The ids of `encode_text`, a few thousand at a time, in linear time and little memory.

        A piece ends between two tokens. BPE gives the same tokens for the whole if the next piece
        begins with those that followed here. If it does not, this piece is made longer.
        """
        start, length = 0, PIECE_CHARACTERS
        piece = self._encoding(text[:length])
        while start + length < len(text):
            ids, offsets = piece.ids, piece.offsets
            cuts = range(len(ids) - OVERLAP_TOKENS, 0, -1)
            cut = next((cut for cut in cuts if offsets[cut][0] >= offsets[cut - 1][1]), 0)
            at = start + offsets[cut][0] if cut else start
            following = self._encoding(text[at : at + PIECE_CHARACTERS])
            if cut and following.ids[:CHECKED_TOKENS] == ids[cut : cut + CHECKED_TOKENS]:
                yield ids[:cut]
                start, length, piece = at, PIECE_CHARACTERS, following
            else:
                length *= 2
                piece = self._encoding(text[start : start + length])
        yield piece.ids

    def _encoding(self, text: str) -> Encoding:
        if len(text) <= SHORT_CHARACTERS:
            return self._tokenizer.encode(text, add_special_tokens=False)
        # Only the batch form releases the GIL.
        return self._tokenizer.encode_batch([text], add_special_tokens=False)[0]

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text: nothing for a marker, and maybe part of a character."""
        spelled = self._tokenizer.id_to_token(token_id) or ""
        if self._is_byte_level and "\ufffd" in self._tokenizer.decode([token_id]):
            return b"".join(LETTER_BYTES.get(letter) or letter.encode() for letter in spelled)
        byte = BYTE_TOKEN.fullmatch(spelled)
        return bytes.fromhex(byte[1]) if byte else str(self._tokenizer.decode([token_id])).encode()

    def decode(self, token_ids: Iterable[int], ends: Collection[int]) -> str:
        """Up to the first of `ends`, and without broken characters."""
        kept = takewhile(lambda token: token not in ends, token_ids)
        return b"".join(map(self.token_bytes, kept)).decode(errors="ignore")

    def spell(self, token_ids: Iterable[int]) -> list[str]:
        """A character of several tokens stands at the last of them."""
        names = {token: name for name, token in self.markers.items()}
        characters = codecs.getincrementaldecoder("utf-8")("replace")
        token_bytes = cache(self.token_bytes)
        return [names.get(t) or characters.decode(token_bytes(t)) for t in token_ids]
