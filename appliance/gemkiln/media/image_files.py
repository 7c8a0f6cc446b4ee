"""Opens a file's pictures, and says what each takes to decode. A PDF or a TIFF has one a page."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

from PIL import ExifTags, Image, UnidentifiedImageError

from gemkiln.media.bitmaps import Bitmap
from gemkiln.media.pdf_pages import Pdf, open_pdf, pdf_memory
from gemkiln.media.sources import (
    FileSource,
    UnusableError,
    explained,
    head_of,
    is_binary,
    is_pdf,
    media_type,
    opened,
    size_of,
)
from gemkiln.media.strips import Size
from gemkiln.media.work import UNLIMITED, Work

ImageSource = FileSource | Image.Image

# Named, because some of Pillow's other readers (EPS) start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
ACCEPTED = "JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC, AVIF or PDF"
MOST_PIXELS, MOST_PAGES = 250_000_000, 100
# The bits that mark a TIFF's frame as the thumbnail or the mask of another.
NOT_A_PAGE = 0b101
# Bytes a pixel: of Pillow's picture where that is not 4, and of a decoder's own copies.
STORED_BYTES = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2, "I;16L": 2}
DECODER_BYTES = {"BMP": 2, "GIF": 2, "WEBP": 16, "AVIF": 18, "HEIF": 14}
# A decoder may read the whole file, and copy it.
FILE_COPIES = 2


@dataclass(frozen=True)
class Page:
    """`decode` and `memory` take one of `reductions`. EXIF may yet exchange the sides of `size`."""

    size: Size
    decode: Callable[[int], Bitmap]
    memory: Callable[[int], int]
    reductions: tuple[int, ...] = (1,)


def load_pictures(source: ImageSource, label: str) -> Iterator[Image.Image]:
    """One at a time, at full size, upright and in sRGB. An error calls the file by `label`."""
    with explained(label), open_pages(source, UNLIMITED) as pages:
        yield from (page.decode(1).whole() for page in pages)


def checked_content(source: FileSource, label: str) -> bytes:
    """A file's bytes, once its headers and its first picture have proved readable."""
    with explained(label), opened(source) as file:
        content = file.read()
        with open_pages(content, UNLIMITED) as [first, *_]:
            first.decode(max(first.reductions))
    return content


@contextmanager
def open_pages(source: ImageSource, work: Work, reserving_for: str = "") -> Iterator[list[Page]]:
    """Only headers are read. With a label in `reserving_for`, the memory for that is reserved."""
    if isinstance(source, Image.Image):
        yield _checked([Page(source.size, lambda _: Bitmap(source), lambda _: 0)])
        return
    with opened(source) as file:
        head = head_of(file)
        memory = pdf_memory(file, work) if is_pdf(head) else FILE_COPIES * size_of(file)
        if reserving_for:
            work.reserve(memory, reserving_for)
        if is_pdf(head):
            with open_pdf(file, MOST_PAGES, work) as pdf:
                yield _checked([_pdf_page(pdf, index, memory) for index in range(len(pdf))])
        else:
            with _image(file, head) as image:
                yield _checked(_pages_of(image, file, memory))


def _image(file: BinaryIO, head: bytes) -> Image.Image:
    _prepare_pillow()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of its size, which is checked here
            return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        raise _not_an_image(head) from None
    except Image.DecompressionBombError:
        raise _too_large() from None


def _not_an_image(head: bytes) -> UnusableError:
    kind = media_type(head)
    if not head:
        return UnusableError("it is empty. Save or copy it again")
    if kind.startswith("audio/"):
        return UnusableError("it is audio, which the model cannot hear. Send a transcript")
    if kind.startswith("video/"):
        return UnusableError("it is a video, which the model cannot watch. Send still pictures")
    if kind.removeprefix("image/").upper() in (*FORMATS, "HEIC") and is_binary(head):
        return UnusableError("it is truncated or damaged. Save it again")
    return UnusableError(f"it is not an image. Save it as {ACCEPTED}")


def _pdf_page(pdf: Pdf, index: int, memory: int) -> Page:
    size = pdf.size(index)
    # Its pixels in the drawing process, on their way, and here.
    return Page(size, lambda _: Bitmap(pdf.draw(index)), lambda _: memory + 12 * math.prod(size))


def _pages_of(image: Image.Image, file: BinaryIO, memory: int) -> list[Page]:
    if image.format in ("JPEG", "MPO"):
        return [_jpeg_page(image, file, memory)]
    if image.format == "TIFF":
        return _tiff_pages(image, memory)
    per_pixel = STORED_BYTES.get(image.mode, 4) + DECODER_BYTES.get(image.format or "", 0)
    memory += per_pixel * math.prod(image.size)
    return [Page(image.size, lambda _: Bitmap(image), lambda _: memory)]


def _jpeg_page(image: Image.Image, file: BinaryIO, memory: int) -> Page:
    (width, height), channels = image.size, len(image.getbands())
    pixels = width * height
    # Pillow has read up to the first scan's data. Unless that scan holds all of every channel,
    # libjpeg keeps two bytes for each sample of the whole picture, whatever the reduction.
    file.seek(max(0, file.tell() - 8 - 2 * channels))
    if image.info.get("progressive") or file.read(2) != b"\xff\xda":
        memory += 2 * channels * pixels

    def decode(reduction: int) -> Bitmap:
        image.draft(None, (width // reduction, height // reduction))
        return Bitmap(image, (width, height), reduction)

    stored = STORED_BYTES.get(image.mode, 4) * pixels
    return Page((width, height), decode, lambda by: memory + stored // by**2, (1, 2, 4, 8))


def _tiff_pages(image: Image.Image, memory: int) -> list[Page]:
    def page(frame: int, tags: Image.Exif) -> Page:
        def decode(_: int) -> Bitmap:
            image.seek(frame)
            return Bitmap(image)

        pixels, names = math.prod(image.size), ExifTags.Base
        # libtiff decodes a strip or a tile at a time, and Pillow turns a page by copying it.
        tile = tags.get(names.TileWidth, 0) * tags.get(names.TileLength, 0)
        strip = tile or min(pixels, tags.get(names.RowsPerStrip, pixels) * max(image.size))
        copies = 1 + (tags.get(names.Orientation, 1) != 1) + (frame > 0)
        stored = STORED_BYTES.get(image.mode, 4)
        needed = memory + stored * (copies * pixels + 2 * strip)
        return Page(image.size, decode, lambda _: int(needed))

    pages: list[Page] = []
    with suppress(EOFError):
        for frame in range(2 * MOST_PAGES + 1):
            image.seek(frame)
            tags = image.getexif()
            if not (frame and tags.get(ExifTags.Base.NewSubfileType, 0) & NOT_A_PAGE):
                pages.append(page(frame, tags))
    return pages


@functools.cache
def _prepare_pillow() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    # Pillow's own limit is below a 200-megapixel photo, and can only be set for the whole process.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)


def _checked(pages: list[Page]) -> list[Page]:
    if not 0 < len(pages) <= MOST_PAGES:
        raise UnusableError(
            f"it has {f'more than {MOST_PAGES}' if pages else 'no'} pages. "
            "Save the pages that matter as a file of their own"
        )
    for width, height in (page.size for page in pages):
        if not width * height:
            raise UnusableError("it has no pixels. Save it again")
        if width * height > MOST_PIXELS:
            raise _too_large()
    return pages


def _too_large() -> UnusableError:
    return UnusableError(f"it has more than {MOST_PIXELS // 10**6} megapixels. Scale it down")
