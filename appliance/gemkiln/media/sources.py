"""Opens a file, tells its kind from its first bytes, and words the reasons for refusing one."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import chardet

from gemkiln.errors import GemkilnError, RequestError
from gemkiln.paths import user_path

FileSource = str | os.PathLike[str] | bytes

HEAD_BYTES = 4096
MEDIA_TYPES = ("image/", "audio/", "video/", "application/pdf")


class UnusableError(Exception):
    """Its text is the cause and the remedy, to follow the file's name."""

    def __init__(self, fault: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(fault)
        self.code, self.param = code, param


@contextmanager
def opened(source: FileSource) -> Iterator[BinaryIO]:
    with io.BytesIO(source) if isinstance(source, bytes) else user_path(source).open("rb") as file:
        yield file if file.seekable() else io.BytesIO(file.read())


def head_of(file: BinaryIO) -> bytes:
    head = file.read(HEAD_BYTES)
    file.seek(0)
    return head


def size_of(file: BinaryIO) -> int:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


@contextmanager
def explained(label: str) -> Iterator[None]:
    """Turns whatever a reader raises into a RequestError that calls the file by `label`."""
    code = param = None
    try:
        yield
        return
    except GemkilnError:
        raise
    except UnusableError as error:
        fault, code, param = str(error), error.code, error.param
    except MemoryError:
        fault = "there is too little memory to decode it. Scale it down"
    except Exception as error:  # the decoders raise many kinds
        if reason := getattr(error, "strerror", None):
            fault = f"{reason}. Check the path"
        else:
            fault = f"it is truncated or damaged ({str(error).strip():.120}). Save it again"
    raise RequestError(f"Cannot read {label}: {fault}.", code=code, param=param)


def media_type(head: bytes) -> str:
    """By content, whatever the file is called."""
    # With UTF-16 among the encodings, a GIF's palette can pass for Korean.
    return chardet.detect(head, include_encodings=["utf-8", "cp1252"])["mime_type"] or ""


def is_media(head: bytes) -> bool:
    """Whether it is a picture, a PDF, audio or video."""
    return is_pdf(head) or (media_type(head).startswith(MEDIA_TYPES) and is_binary(head))


def is_pdf(head: bytes) -> bool:
    """Some have a byte order mark or a web server's headers first."""
    return bool(re.match(rb"(\xef\xbb\xbf|HTTP/[^\0]{0,1000}?\n)?\s*%PDF-\d", head))


def is_binary(head: bytes) -> bool:
    """A text may well begin with the letters that mark a GIF."""
    return bool(re.search(rb"[\0-\x08]", head))
