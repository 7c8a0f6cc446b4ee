"""Turns a decoded picture into what a screen would show: sRGB, with transparency on white."""

import io
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

# What a profile of each colour space describes.
PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def white_of(mode: str, bands: Iterable[Image.Image]) -> float:
    """The level that is white. Greys of 32 bits have no fixed one, so all `bands` decide it."""
    if mode not in ("I", "F"):
        return 255
    brightest = max(float(_levels(band).max()) for band in bands)
    return next((usual for usual in (1, 255, 65535) if brightest <= usual), brightest)


def in_srgb(image: Image.Image, white: float) -> Image.Image:
    """May be `image` itself."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image, white)
    space, opacity = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"), None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        opacity = image.getchannel("A")
    colours = (profile and _through_profile(image, profile, space)) or image
    colours = colours if colours.mode == "RGB" else colours.convert("RGB")
    if opacity:
        colours = Image.composite(colours, Image.new("RGB", image.size, "white"), opacity)
    colours.info = {}  # or a second reading would apply the profile again
    return colours


def _levels(image: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)


def _eight_bits(image: Image.Image, white: float) -> Image.Image:
    """Pillow would clip deep greys to 255, not scale them."""
    levels = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = Image.fromarray((levels >> 8).astype(np.uint8))
    else:
        grey = Image.fromarray(np.rint(_levels(image) * (255 / white)).astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(levels != clear))
    return grey


def _through_profile(image: Image.Image, content: bytes, space: str) -> Image.Image | None:
    """None for a profile that changes nothing, or that is broken, which viewers ignore too."""
    with suppress(OSError, KeyError, ImageCms.PyCMSError):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
        mode = PROFILE_MODES[profile.profile.xcolor_space]
        if mode == space and "sRGB" not in (profile.profile.profile_description or ""):
            source = image if image.mode == mode else image.convert(mode)
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(source, profile, screen, outputMode="RGB")
    return None
