"""The tokenizer, with markers kept apart from text in both directions."""

import codecs
import re
from collections.abc import Collection, Iterable
from itertools import takewhile
from pathlib import Path

from tokenizers import Tokenizer

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def special_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    added = tokenizer.get_added_tokens_decoder()
    return {token.content: token_id for token_id, token in added.items() if token.special}


class Vocabulary:
    def __init__(self, path: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(path))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True
        self.markers = special_tokens(self._tokenizer)

    def encode_text(self, text: str) -> list[int]:
        """A marker that is spelled out in `text` becomes ordinary tokens."""
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text: nothing for a marker, and maybe part of a character."""
        byte = BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token_id) or "")
        return bytes.fromhex(byte[1]) if byte else str(self._tokenizer.decode([token_id])).encode()

    def decode(self, token_ids: Iterable[int], ends: Collection[int]) -> str:
        """Up to the first of `ends`, and without broken characters."""
        kept = takewhile(lambda token: token not in ends, token_ids)
        return b"".join(map(self.token_bytes, kept)).decode(errors="ignore")

    def spell(self, token_ids: Iterable[int]) -> list[str]:
        """A character of several tokens stands at the last of them."""
        names = {token: name for name, token in self.markers.items()}
        characters = codecs.getincrementaldecoder("utf-8")("replace")
        return [names.get(t) or characters.decode(self.token_bytes(t)) for t in token_ids]
