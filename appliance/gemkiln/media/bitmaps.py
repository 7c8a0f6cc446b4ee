"""A decoded picture, which is turned, converted and resized a band at a time and never copied."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from PIL import ExifTags, Image

from gemkiln.media.colours import in_srgb, white_of
from gemkiln.media.strips import Box, Size
from gemkiln.media.work import UNLIMITED, Work

BICUBIC = Image.Resampling.BICUBIC
BAND_PIXELS = 1 << 20
# The copies that turning and converting a band make, and the tables of Pillow's bicubic filter.
BAND_BYTES_PER_PIXEL, FILTER_BYTES_PER_LINE = 28, 64
# By EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def resizing_memory(size: Size, shown: Size) -> int:
    """Beside the decoded picture, and whichever way up it turns out to be."""
    band = min(size[0] * size[1], max(BAND_PIXELS, *size))
    narrowed = max(shown[0] * size[1], shown[1] * size[0])
    pixels = 6 * narrowed + 10 * shown[0] * shown[1]
    return BAND_BYTES_PER_PIXEL * band + FILTER_BYTES_PER_LINE * sum(size) + pixels


class Bitmap:
    """Sizes and boxes are those of the upright picture. `stored` may be 1/`reduction` of it."""

    def __init__(self, stored: Image.Image, size: Size | None = None, reduction: int = 1) -> None:
        stored.load()
        self._stored, self._reduction, self._orientation = stored, reduction, 1
        with suppress(SyntaxError, ValueError, TypeError):  # viewers show a photo with broken EXIF
            if (orientation := stored.getexif().get(ExifTags.Base.Orientation)) in TURNS:
                self._orientation = int(orientation)
        width, height = size or stored.size
        self.size = (height, width) if self._orientation > 4 else (width, height)

    def whole(self) -> Image.Image:
        return self._crop(self._reduced((0, 0, *self.size))[0])

    def resized(self, box: Box, size: Size, work: Work = UNLIMITED) -> Image.Image:
        """Pillow resizes across and then down, so bands give the pixels that one resize would."""
        box, (left, top, right, bottom) = self._reduced(box)
        if (box[2] - box[0]) * (box[3] - box[1]) <= BAND_PIXELS:
            return self._crop(box).resize(size, BICUBIC, (left, top, right, bottom))
        narrowed = Image.new("RGB", (size[0], box[3] - box[1]))
        for band in _bands(box, size[0]):
            work.pause()
            rows = band[3] - band[1]
            part = self._crop(band).resize((size[0], rows), BICUBIC, (left, 0, right, rows))
            narrowed.paste(part, (0, band[1] - box[1]))
        return narrowed.resize(size, BICUBIC, (0, top, size[0], bottom))

    def _reduced(self, box: Box) -> tuple[Box, tuple[float, ...]]:
        """The decoded pixels that cover a box, and its exact place among them."""
        by = self._reduction
        # A reduced picture is padded to whole pixels, and turning may bring that edge to the front.
        across = -self.size[0] % by * (self._orientation in (2, 3, 6, 7))
        down = -self.size[1] % by * (self._orientation in (3, 4, 7, 8))
        left, top, right, bottom = (
            (e + pad) / by for e, pad in zip(box, [across, down] * 2, strict=True)
        )
        x, y = math.floor(left), math.floor(top)
        covering = x, y, math.ceil(right), math.ceil(bottom)
        return covering, (left - x, top - y, right - x, bottom - y)

    def _crop(self, box: Box) -> Image.Image:
        left, top, right, bottom = box
        if self._orientation > 4:
            left, top, right, bottom = top, left, bottom, right
        if self._orientation in (2, 3, 7, 8):
            left, right = self._stored.width - right, self._stored.width - left
        if self._orientation in (3, 4, 6, 7):
            top, bottom = self._stored.height - bottom, self._stored.height - top
        part = in_srgb(self._stored.crop((left, top, right, bottom)), self._white)
        return part.transpose(TURNS[self._orientation]) if self._orientation > 1 else part

    @cached_property
    def _white(self) -> float:
        bands = map(self._stored.crop, _bands((0, 0, *self._stored.size)))
        return white_of(self._stored.mode, bands)


def _bands(box: Box, resized_width: int = 0) -> Iterator[Box]:
    left, top, right, bottom = box
    rows = max(1, BAND_PIXELS // max(right - left, resized_width))
    return ((left, row, right, min(row + rows, bottom)) for row in range(top, bottom, rows))
