"""The one way in for text: attachments, pipes, and files of prompts, schemas or questions."""

import codecs
from dataclasses import dataclass
from typing import BinaryIO

import chardet

from gemkiln.errors import RequestError
from gemkiln.media.office_files import is_office, office_memory, office_text
from gemkiln.media.sources import (
    FileSource,
    UnusableError,
    explained,
    head_of,
    is_media,
    opened,
    size_of,
)
from gemkiln.media.work import UNLIMITED, Work

MOST_TEXT_BYTES = 4_000_000
# The memory that reading takes, for each byte of plain text.
PLAIN_COST = 16
# With the DOS or Thai code pages among the candidates, a bank statement's £ is taken for a letter.
# Without ISO 8859-9, Turkish names are taken for Western ones.
DETECTED = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in range(1250, 1258)),
    *("iso8859-9", "koi8-r", "cp932", "euc-jp", "gb18030", "big5hkscs", "cp949"),
)


@dataclass(frozen=True)
class Text:
    """`encoding` is Python's name for the one that was taken, and None for .docx and .xlsx."""

    content: str
    encoding: str | None = None
    guessed: bool = False


def read_text(
    source: FileSource,
    label: str,
    encoding: str | None = None,
    most_bytes: int | None = None,
    work: Work = UNLIMITED,
) -> Text:
    """With \\n for every kind of line end. An error calls the file by `label`."""
    with explained(label), opened(source) as file:
        head = head_of(file)
        if is_office(head):
            return Text(office_text(file, MOST_TEXT_BYTES, work))
        if is_media(head):
            raise UnusableError("it is a picture, a PDF, audio or video. Give text here")
        content = file.read(-1 if most_bytes is None else most_bytes + 1)
        if most_bytes is not None and len(content) > most_bytes:
            raise UnusableError(f"it has more than {most_bytes:,} bytes of text. Send a part")
        codec, errors = named_codec(encoding or _detected(content))
        try:
            text = content.decode(codec, errors)
        except UnicodeDecodeError as error:
            raise UnusableError(
                f"byte {error.start + 1:,} is not {codec} text. Name another encoding, or "
                f"{codec}:replace to read past such bytes",
                param="encoding",
            ) from None
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    codec = "utf-8" if codec in ("ascii", "utf-8-sig") and not encoding else codec
    return Text(text, codec, guessed=not (encoding or codec.startswith("utf")))


def text_cost(file: BinaryIO) -> tuple[int | None, int]:
    """An attached file's characters at most, if its size tells, and the memory to read it."""
    if is_office(head_of(file)):
        return None, office_memory(file)
    size = min(size_of(file), MOST_TEXT_BYTES)
    return size, PLAIN_COST * size


def named_codec(encoding: str) -> tuple[str, str]:
    """Python's names for a codec and its error handler, from `cp1253` or `utf-8:replace`."""
    name = str(encoding).removesuffix(":replace")
    try:
        "".encode(name)  # refuses codecs that are not for text, such as base64
        codec = codecs.lookup(name).name
    except (LookupError, ValueError):
        codec = ""
    # These are no file's encoding, and the first two take quadratic time.
    if codec in ("", "idna", "punycode", "unicode-escape", "raw-unicode-escape"):
        raise RequestError(
            f"There is no encoding {encoding!r:.60}. Name one such as utf-8, cp1252 or shift_jis.",
            param="encoding",
        )
    return codec, "strict" if name == encoding else "replace"


def _detected(content: bytes) -> str:
    found = chardet.detect(
        content.replace(b"\x1b", b" "),  # chardet counts a log's colour codes as binary data
        max_bytes=len(content) + 1,
        include_encodings=DETECTED,
        no_match_encoding=None,
    )
    if not found["encoding"]:
        raise UnusableError(
            "it is neither an image nor text. Save it as text, .docx, .xlsx, a PDF or a picture, "
            "or name its encoding"
        )
    return found["encoding"]
