"""Reads a picture as a person would see it: upright, in RGB, with transparency on white."""

import io
import os
import warnings
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from gemkiln.errors import RequestError
from gemkiln.home import user_path

ImageSource = str | os.PathLike[str] | bytes | Image.Image

# Named, because some of Pillow's other readers (EPS) start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def load_image(source: ImageSource, number: int) -> Image.Image:
    is_path = isinstance(source, str | os.PathLike)
    name = f"the picture '{source!s}'" if is_path else f"picture {number}"
    try:
        if isinstance(source, Image.Image):
            return _as_seen(source)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            file = io.BytesIO(source) if isinstance(source, bytes) else user_path(source)
            with Image.open(file, formats=FORMATS) as image:
                return _as_seen(image)
    except UnidentifiedImageError:
        fault = f"it is empty or not an image. Use one of {', '.join(FORMATS)}"
    except Image.DecompressionBombError:
        fault = f"it has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels. Scale it down"
    except Exception as error:  # Pillow's decoders raise many kinds
        reason = getattr(error, "strerror", None)
        fault = f"{reason}. Check the path" if reason else f"it is damaged ({error}). Save it again"
    raise RequestError(f"Cannot read {name}: {fault}.")


def count_pixels(content: bytes) -> int:
    """From the header alone. What cannot be read counts 0, and `load_image` says why."""
    with warnings.catch_warnings(), suppress(Exception):
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            return image.width * image.height
    return 0


def _as_seen(image: Image.Image) -> Image.Image:
    if 0 in image.size:
        raise ValueError("it has no pixels")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip these to 255, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
