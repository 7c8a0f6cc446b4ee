"""How a picture is sized and cut into patches for the vision tower."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gemkiln.bundle.model import VisionModel
from gemkiln.errors import RequestError


@dataclass(frozen=True)
class Grid:
    """A picture's size in soft tokens, each a square of `cell` pixels."""

    columns: int
    rows: int
    cell: int

    @property
    def tokens(self) -> int:
        return self.columns * self.rows

    @property
    def size(self) -> tuple[int, int]:
        """In pixels."""
        return self.columns * self.cell, self.rows * self.cell


def size_image(width: int, height: int, budget: int, cell: int) -> Grid:
    """The largest grid of the picture's shape within the budget. Nothing else sizes a picture."""
    # The order of these operations decides how exact fits round, and follows the reference.
    zoom = math.sqrt(budget * cell**2 / (width * height))
    columns, rows = math.floor(zoom * width / cell), math.floor(zoom * height / cell)
    if rows == 0:
        return Grid(min(width // height, budget), 1, cell)
    if columns == 0:
        return Grid(1, min(height // width, budget), cell)
    return Grid(columns, rows, cell)


@dataclass(frozen=True)
class Picture:
    """A picture at its grid's size, so that placeholders and patches cannot disagree."""

    grid: Grid
    pixels: NDArray[np.uint8]
    # Of its content, and below zero so that it is no token's id.
    fingerprint: int

    def patches(self, vision: VisionModel) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        """Pixels in [0, 1] and the (x, y) of each patch. A soft token's patches are adjacent."""
        rows, columns, pool = self.grid.rows, self.grid.columns, vision.pool_size
        side = vision.patch_size
        cut = self.pixels.reshape(rows, pool, side, columns, pool, side, 3)
        patches = cut.transpose(0, 3, 1, 4, 2, 5, 6).reshape(-1, side * side * 3)
        row, column, down, across = np.indices((rows, columns, pool, pool), np.int32).reshape(4, -1)
        positions = np.stack([column * pool + across, row * pool + down], axis=1)
        return patches.astype(np.float32) / np.float32(255), positions


def measure_picture(size: tuple[int, int], budget: int, vision: VisionModel) -> Picture:
    """Without pixels, for a picture that is counted before it is decoded."""
    grid = size_image(*size, budget, vision.patch_size * vision.pool_size)
    longest = max(grid.columns, grid.rows) * vision.pool_size
    if longest > vision.max_position:
        raise RequestError(
            f"A {size[0]}x{size[1]} picture is {longest} patches long at this budget, "
            f"and this model reads up to {vision.max_position}. Lower image_tokens or crop it."
        )
    return Picture(grid, np.empty(0, np.uint8), 0)


def fit_picture(image: Image.Image, budget: int, vision: VisionModel) -> Picture:
    grid = measure_picture(image.size, budget, vision).grid
    return picture_of(image.resize(grid.size, Image.Resampling.BICUBIC), grid)


def picture_of(resized: Image.Image, grid: Grid) -> Picture:
    pixels = np.asarray(resized)
    digest = hashlib.sha256(repr(grid).encode())
    digest.update(pixels.data)
    return Picture(grid, pixels, -1 - (int.from_bytes(digest.digest()[:8]) >> 1))


@dataclass(frozen=True)
class ImageSpan:
    """The positions that a picture's soft tokens take."""

    start: int
    picture: Picture

    @property
    def end(self) -> int:
        return self.start + self.picture.grid.tokens
