"""Pictures with a known main colour: a shaded ground under a few shapes of other colours."""

import colorsys
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from gemkiln_export.starter.phrases import COLOURS

Span = tuple[float, float]

# Hue in degrees, saturation and value. Gaps between them leave disputable shades unlabelled.
SHADES: dict[str, tuple[Span, Span, Span]] = {
    "red": ((-10, 8), (0.7, 1), (0.55, 1)),
    "orange": ((22, 40), (0.7, 1), (0.88, 1)),
    "yellow": ((50, 64), (0.5, 1), (0.82, 1)),
    "green": ((85, 155), (0.4, 1), (0.35, 1)),
    "blue": ((190, 245), (0.35, 1), (0.45, 1)),
    "purple": ((268, 302), (0.45, 1), (0.4, 0.9)),
    "pink": ((320, 352), (0.22, 0.6), (0.9, 1)),
    "brown": ((18, 36), (0.45, 0.95), (0.3, 0.62)),
    "black": ((0, 360), (0, 0.3), (0, 0.14)),
    "white": ((0, 360), (0, 0.05), (0.93, 1)),
    "grey": ((0, 360), (0, 0.1), (0.32, 0.76)),
}
LEAST_MAIN_SHARE = 0.65


def draw_picture(random: Random, colour: str) -> Image.Image:
    width, height = size = random.randint(40, 128), random.randint(40, 128)
    ground = _shade(random, colour)
    blend = np.linspace(0, random.choice([0, 1]), height)[:, None, None]
    pixels = np.broadcast_to(
        ground + blend * (_shade(random, colour) - ground), (height, width, 3)
    ).copy()
    covered = np.zeros((height, width), bool)
    for _ in range(random.randint(0, 4)):
        shape = _shape(random, size)
        if (covered | shape).mean() <= 1 - LEAST_MAIN_SHARE:
            covered |= shape
            pixels[shape] = _shade(random, random.choice(COLOURS))
    grain = np.random.default_rng(random.getrandbits(32)).standard_normal((height, width, 1))
    pixels += random.choice([0, 0, 6, 16]) * grain
    return Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8))


def _shade(random: Random, colour: str) -> np.ndarray:
    hue, saturation, value = (random.uniform(*span) for span in SHADES[colour])
    return np.array([255 * part for part in colorsys.hsv_to_rgb(hue / 360 % 1, saturation, value)])


def _shape(random: Random, size: tuple[int, int]) -> np.ndarray:
    """A box or an oval, or else the border that is left around one."""
    border = random.random() < 0.2
    corners = [
        (random.uniform(-0.05, 0.1), random.uniform(0.9, 1.05))
        if border
        else sorted(random.uniform(-0.3, 1.3) for _ in range(2))
        for _ in size
    ]
    box = [side * edges[end] for end in (0, 1) for side, edges in zip(size, corners, strict=True)]
    mask = Image.new("1", size, border)
    draw = ImageDraw.Draw(mask)
    random.choice([draw.rectangle, draw.ellipse])(box, fill=not border)
    return np.asarray(mask)
