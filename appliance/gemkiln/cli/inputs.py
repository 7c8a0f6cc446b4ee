"""What commands that ask the model have in common: pictures, text files and piped text."""

import base64
import json
import select
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from gemkiln.cli.console import say
from gemkiln.errors import RequestError
from gemkiln.media.attachments import GivenFile
from gemkiln.media.image_files import checked_content
from gemkiln.media.text_files import Text, named_codec, read_text
from gemkiln.options import OPTIONS, Mode

PIPE_PATIENCE_SECONDS = 3


def _checked_encoding(encoding: str | None) -> str | None:
    if encoding is not None:
        named_codec(encoding)
    return encoding


EncodingOption = Annotated[
    str | None,
    typer.Option(
        help="Of text files and piped text, such as cp1253. Default: detected.",
        callback=_checked_encoding,
    ),
]
ImageOption = Annotated[list[Path] | None, typer.Option(help="A picture or a PDF; repeatable.")]
SchemaOption = Annotated[Path | None, typer.Option(help="A JSON Schema file for the answers.")]
ModeOption = Annotated[Mode | None, typer.Option(help=OPTIONS["mode"].description)]


def pictures_of(paths: list[Path] | None) -> list[bytes]:
    """Checked now, so that a fault shows before the model loads."""
    return [checked_content(path, f"the picture '{path}'") for path in paths or ()]


def parts_of(path: Path, encoding: str | None = None) -> list[dict[str, Any]]:
    """A file of any kind, as parts of a message."""
    file = GivenFile(path, may_be_text=True, encoding=encoding).rereadable(1)
    if not file.is_text(1):
        return [{"type": "image", "image": checked_content(file.path_or_bytes, file.label(1))}]
    # The byte order mark spares the receiver a second guess.
    encoded = base64.b64encode(_told(file.text(1), file.label(1)).encode("utf-8-sig")).decode()
    name = path.name.encode(errors="replace").decode()
    return [{"type": "file", "file": {"file_data": encoded, "filename": name}}]


def text_file(path: Path, encoding: str | None = None) -> str:
    label = f"the file '{path}'"
    return _told(read_text(path, label, encoding), label)


def json_file(path: Path, encoding: str | None = None) -> Any:
    """`encoding` may be meant for another file, so it only takes the place of a guess."""
    label = f"the file '{path}'"
    text = read_text(path, label)
    if text.guessed and encoding:
        text = read_text(path, label, encoding)
    try:
        return json.loads(_told(text, label))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not valid JSON: {error}. Mend it.") from None


def with_piped(text: str | None, *, wait: bool, encoding: str | None = None) -> str | None:
    """Any piped text, and then `text`. In a terminal, `text` as it is."""
    if sys.stdin is None:  # closed
        return text or ""
    if sys.stdin.isatty():
        return text
    # A script may leave standard input open without meaning to send anything.
    if not (wait or select.select([sys.stdin], [], [], PIPE_PATIENCE_SECONDS)[0]):
        say(f"Nothing came on standard input in {PIPE_PATIENCE_SECONDS} s; going on without it.")
        return text or ""
    piped = read_text(sys.stdin.buffer.read(), "standard input", encoding)
    return "\n\n".join(filter(None, [_told(piped, "standard input"), text]))


def _told(text: Text, label: str) -> str:
    if text.guessed:
        say(f"Read {label} as {text.encoding}, by a guess. --encoding names another.", "yellow")
    return text.content
