"""Decodes base64 as clients send it, in pieces, so that it holds neither the GIL nor copies."""

import base64
import io
import re
from urllib.parse import unquote

from gemkiln.errors import RequestError

PIECE_CHARACTERS = 1 << 18
LONGEST_HEADER = 1024


def data_url(url: str, where: str) -> bytes:
    if not (header := _header(url)):
        raise RequestError(
            f"{where} has no base64 data URL, and gemkiln fetches nothing, by address or by path. "
            "Send the content as data:image/png;base64,..."
        )
    return _decoded(url, len(header), where)


def file_data(data: str, where: str) -> bytes:
    """OpenAI's clients send plain base64 as well as data URLs."""
    return data_url(data, where) if ":" in data[:64] else _decoded(data, 0, where)


def charset_of(url: str) -> str | None:
    """The encoding that `data:text/csv;charset=cp1253;base64,...` names."""
    named = re.search(r';\s*charset="?([^;"]+)', _header(url), re.IGNORECASE)
    return named[1] if named else None


def _header(url: str) -> str:
    header = url[: url.find(",", 0, LONGEST_HEADER) + 1]
    plain = header[:-1].strip().lower()
    return header if plain.startswith("data:") and plain.endswith(";base64") else ""


def _decoded(text: str, start: int, where: str) -> bytes:
    """Clients wrap lines, escape the URL, use the URL-safe alphabet and leave out the padding."""
    content, digits = io.BytesIO(), ""
    try:
        while start < len(text):
            end = start + PIECE_CHARACTERS
            if (escape := text.find("%", end - 2, end)) >= 0:
                end = escape
            digits += "".join(unquote(text[start:end]).split())
            whole = len(digits.rstrip("=")) // 4 * 4
            if "=" in digits[:whole]:
                raise ValueError("padding before the end")
            content.write(base64.b64decode(digits[:whole], b"-_", validate=True))
            start, digits = end, digits[whole : whole + 8]
        digits = digits.rstrip("=")
        content.write(base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True))
    except ValueError:
        raise RequestError(f"{where} has a data URL with broken base64. Encode it again.") from None
    return content.getvalue()
