"""Tells a text file from a picture, and decodes it."""

import mimetypes

import chardet

from gemkiln.media.image_files import (
    ACCEPTED,
    HEAD_BYTES,
    FileSource,
    UnusableError,
    explained,
    is_binary,
    is_pdf,
    media_type,
    opened,
)

MOST_TEXT_BYTES = 4_000_000
# With rarer ones among the candidates, a few accented words are taken for Hebrew or Greek.
ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp932", "gb18030", "big5hkscs", "cp949"),
)
MEDIA_TYPES = ("image/", "audio/", "video/", "application/pdf")


def read_text(source: FileSource, name: str, label: str) -> str | None:
    """None for a file that is for `load_pictures` to read, or to refuse."""
    with explained(label), opened(source) as file:
        head = file.read(HEAD_BYTES)
        kind, claimed = media_type(head), mimetypes.guess_type(f"/{name}")[0] or ""
        # A text that is called a picture is most often a failed download.
        is_failed = claimed.startswith(("image/", "application/pdf")) and "svg" not in claimed
        is_media = is_pdf(head) or (kind.startswith(MEDIA_TYPES) and is_binary(head))
        if not head or is_failed or is_media:
            return None
        content = head + file.read(MOST_TEXT_BYTES)
        if not (encoding := _encoding(content)):
            raise UnusableError(f"it is neither an image nor text. Save it as text, or {ACCEPTED}")
        if len(content) > MOST_TEXT_BYTES:
            raise UnusableError(f"it has more than {MOST_TEXT_BYTES:,} bytes of text. Send a part")
        return content.decode(encoding, "replace").replace("\r\n", "\n")


def _encoding(content: bytes) -> str | None:
    """A log is UTF-8 even with colour codes or a stray byte, where a detector would give up."""
    as_utf8 = content.decode("utf-8", "replace")
    broken = as_utf8.count("\N{REPLACEMENT CHARACTER}")
    sound = len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - broken
    if b"\0" not in content and 10 * broken <= sound:
        return "utf-8-sig"
    return chardet.detect(content, max_bytes=len(content), include_encodings=ENCODINGS)["encoding"]
