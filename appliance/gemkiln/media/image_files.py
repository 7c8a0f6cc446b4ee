"""Reads a file's pictures as a person would see them. A PDF or a TIFF has one for each page."""

import functools
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from gemkiln.media.colours import in_srgb
from gemkiln.media.pdf_pages import open_pdf
from gemkiln.media.sources import (
    FileSource,
    UnusableError,
    explained,
    head_of,
    is_binary,
    is_pdf,
    media_type,
    opened,
)

ImageSource = FileSource | Image.Image

# Named, because some of Pillow's other readers (EPS) start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
ACCEPTED = "JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC, AVIF or PDF"
MOST_PIXELS, MOST_PAGES = 250_000_000, 100
# The bits that mark a TIFF's frame as the thumbnail or the mask of another.
NOT_A_PAGE = 0b101


@dataclass(frozen=True)
class Page:
    size: tuple[int, int]
    draw: Callable[[], Image.Image]


def load_pictures(source: ImageSource, label: str) -> Iterator[Image.Image]:
    """One at a time, upright and in sRGB. An error calls the file by `label`."""
    with explained(label):
        if isinstance(source, Image.Image):
            _check_size(source.size)
            yield in_srgb(ImageOps.exif_transpose(source))
            return
        with opened(source) as file, _pages(file) as pages:
            for page in pages:
                _check_size(page.size)
            yield from (page.draw() for page in pages)


def count_pixels(content: bytes) -> int:
    """From the headers alone. What cannot be read counts 0, and `load_pictures` says why."""
    with suppress(Exception), _pages(io.BytesIO(content)) as pages:
        return sum(page.size[0] * page.size[1] for page in pages)
    return 0


def not_an_image(head: bytes) -> UnusableError:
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


@contextmanager
def _pages(file: BinaryIO) -> Iterator[list[Page]]:
    head = head_of(file)
    if is_pdf(head):
        with open_pdf(file) as pdf:
            _check_count(len(pdf))
            yield [Page(pdf.size(n), functools.partial(pdf.draw, n)) for n in range(len(pdf))]
        return
    _prepare_pillow()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of its size, which is checked here
            image = Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        raise not_an_image(head) from None
    except Image.DecompressionBombError:
        raise _too_large() from None
    with image:
        whole = [Page(image.size, lambda: _upright(image))]
        yield _tiff_pages(image) if image.format == "TIFF" else whole


def _tiff_pages(image: Image.Image) -> list[Page]:
    def draw(frame: int) -> Image.Image:
        image.seek(frame)
        return in_srgb(ImageOps.exif_transpose(image))

    pages: list[Page] = []
    with suppress(EOFError):
        for frame in range(2 * MOST_PAGES + 1):
            image.seek(frame)
            if not (frame and image.getexif().get(ExifTags.Base.NewSubfileType, 0) & NOT_A_PAGE):
                pages.append(Page(image.size, functools.partial(draw, frame)))
    _check_count(len(pages))
    return pages


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(SyntaxError, ValueError, TypeError):  # viewers show a photo whose EXIF is broken
        ImageOps.exif_transpose(image, in_place=True)
    # A plain Image, which does not hold on to the file's bytes.
    return in_srgb(image._new(image.im))


@functools.cache
def _prepare_pillow() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    # Pillow's own limit is below a 200-megapixel photo, and can only be set for the whole process.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)


def _check_size(size: tuple[int, int]) -> None:
    if 0 in size:
        raise UnusableError("it has no pixels. Save it again")
    if size[0] * size[1] > MOST_PIXELS:
        raise _too_large()


def _check_count(pages: int) -> None:
    if not 0 < pages <= MOST_PAGES:
        raise UnusableError(
            f"it has {f'more than {MOST_PAGES}' if pages else 'no'} pages. "
            "Save the pages that matter as a file of their own"
        )


def _too_large() -> UnusableError:
    return UnusableError(f"it has more than {MOST_PIXELS // 10**6} megapixels. Scale it down")
