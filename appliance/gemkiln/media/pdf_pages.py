"""Draws the pages of a PDF."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from PIL import Image

from gemkiln.media.sources import UnusableError

# A page has more pixels than the largest budget shows. A long one also gets a side that can be read
# when it is cut into strips.
PAGE_PIXELS, SHORT_SIDE = 3_500_000, 1024
MOST_PAGE_PIXELS, LONGEST_SIDE = 40_000_000, 32_000
# PDFium may be used by one thread at a time, for whichever document.
_pdfium = threading.RLock()


class Pdf:
    def __init__(self, document: Any) -> None:
        self._document = document

    def __len__(self) -> int:
        with _pdfium:
            return len(self._document)

    def size(self, index: int) -> tuple[int, int]:
        with _pdfium:
            width, height = self._document.get_page_size(index)
        scale = _scale(width, height)
        return math.ceil(width * scale), math.ceil(height * scale)

    def draw(self, index: int) -> Image.Image:
        with _pdfium:
            page = self._document[index]
            try:
                bitmap = page.render(_scale(*page.get_size()))
                picture: Image.Image = bitmap.to_pil().convert("RGB")
                bitmap.close()
            finally:
                page.close()
        return picture


@contextmanager
def open_pdf(file: BinaryIO) -> Iterator[Pdf]:
    import pypdfium2

    with _pdfium:
        try:
            document = pypdfium2.PdfDocument(file)
        except pypdfium2.PdfiumError as error:
            if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
                raise UnusableError(
                    "it is locked with a password. Save a copy without one"
                ) from None
            raise ValueError("the PDF is cut short or broken") from None
    try:
        with _pdfium:
            document.init_forms()  # or what was typed into a form stays invisible
        yield Pdf(document)
    finally:
        with _pdfium:
            document.close()


def _scale(width: float, height: float) -> float:
    wanted = max(math.sqrt(PAGE_PIXELS / (width * height)), SHORT_SIDE / min(width, height))
    most = math.sqrt(MOST_PAGE_PIXELS / (width * height))
    return min(wanted, most, LONGEST_SIDE / max(width, height))
