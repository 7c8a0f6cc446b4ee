"""A SHA-256 that can be saved half-way, since a pull deletes the bytes that it has hashed."""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from gemkiln.backends.library import library_path

BLOCK = 64
INITIAL_WORDS = (
    *(0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A),
    *(0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19),
)


@dataclass(frozen=True)
class Digest:
    """The state after `length` bytes. `tail` is those past the last whole block, in hex."""

    words: tuple[int, ...] = INITIAL_WORDS
    length: int = 0
    tail: str = ""

    def extended(self, content: bytes) -> "Digest":
        pending = bytes.fromhex(self.tail) + content
        words, blocks = (ctypes.c_uint32 * 8)(*self.words), len(pending) // BLOCK
        _compress()(words, pending, blocks)
        return Digest(tuple(words), self.length + len(content), pending[blocks * BLOCK :].hex())

    def hexdigest(self) -> str:
        padding = b"\x80" + bytes(-(self.length + 9) % BLOCK) + struct.pack(">Q", 8 * self.length)
        return struct.pack(">8I", *self.extended(padding).words).hex()


@cache
def _compress() -> Callable[..., Any]:
    compress = ctypes.CDLL(library_path()).gemkiln_sha256_blocks
    compress.argtypes, compress.restype = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t], None
    return compress
