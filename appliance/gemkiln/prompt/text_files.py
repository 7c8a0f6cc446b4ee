"""Tells a text file from a picture, and decodes it."""

import mimetypes

import chardet

from gemkiln.prompt.image_files import (
    ACCEPTED,
    HEAD_BYTES,
    FileSource,
    UnusableError,
    explained,
    is_binary,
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
        is_media = kind == "application/pdf" or (kind.startswith(MEDIA_TYPES) and is_binary(head))
        if not head or is_failed or is_media:
            return None
        content = head + file.read(MOST_TEXT_BYTES)
        sample = b" " + content if kind.startswith(MEDIA_TYPES) else content  # past a signature
        found = chardet.detect(sample, max_bytes=len(sample), include_encodings=ENCODINGS)
        if not found["encoding"]:
            raise UnusableError(f"it is neither an image nor text. Save it as text, or {ACCEPTED}")
        if len(content) > MOST_TEXT_BYTES:
            raise UnusableError(f"it has more than {MOST_TEXT_BYTES:,} bytes of text. Send a part")
        return content.decode(found["encoding"], "replace").replace("\r\n", "\n")
