"""What commands that ask the model have in common: options, pictures and piped text."""

import base64
import json
import select
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from PIL import Image

from gemkiln.cli.console import say
from gemkiln.errors import RequestError
from gemkiln.media.image_files import load_pictures
from gemkiln.media.text_files import read_text
from gemkiln.options import OPTIONS, Mode
from gemkiln.paths import user_path

PIPE_PATIENCE_SECONDS = 3

ImageOption = Annotated[list[Path] | None, typer.Option(help="A picture or a PDF; repeatable.")]
ModeOption = Annotated[Mode | None, typer.Option(help=OPTIONS["mode"].description)]


def pictures_of(paths: list[Path] | None) -> list[Image.Image]:
    """Read now, so that a fault shows before the model loads."""
    return [page for path in paths or () for page in load_pictures(path, f"the picture '{path}'")]


def parts_of(path: Path) -> list[dict[str, Any]]:
    """A file of any kind, as parts of a message."""
    if (text := read_text(path, path.name, f"the file '{path}'")) is None:
        return [{"type": "image", "image": picture} for picture in pictures_of([path])]
    encoded = base64.b64encode(text.encode()).decode()
    name = path.name.encode(errors="replace").decode()
    return [{"type": "file", "file": {"file_data": encoded, "filename": name}}]


def json_file(path: Path) -> Any:
    try:
        return json.loads(user_path(path).read_bytes())
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not valid JSON: {error}. Mend it.") from None


def with_piped(text: str | None, *, wait: bool) -> str | None:
    """Any piped text, and then `text`. In a terminal, `text` as it is."""
    if sys.stdin is None:  # closed
        return text or ""
    if sys.stdin.isatty():
        return text
    # A script may leave standard input open without meaning to send anything.
    if not (wait or select.select([sys.stdin], [], [], PIPE_PATIENCE_SECONDS)[0]):
        say(f"Nothing came on standard input in {PIPE_PATIENCE_SECONDS} s; going on without it.")
        return text or ""
    return "\n\n".join(filter(None, [decoded(sys.stdin.buffer.read(), "Standard input"), text]))


def decoded(content: bytes, what: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"{what} is not UTF-8 text at byte {error.start + 1}. "
            "Convert it, or use --image for a picture."
        ) from None
