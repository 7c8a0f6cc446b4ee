"""Finds a long picture that would shrink past reading, and the strips that would save it."""

import math

from gemkiln.media.image_grid import size_image

Box = tuple[int, int, int, int]
Size = tuple[int, int]

# How many times longer than wide a receipt or a stitched screenshot is, and a photo is not.
LONG = 3
# Pixels across that show a line of 80 characters, and how much of that may be lost.
READABLE_SIDE, TOLERATED = 768, 0.75
# A line that one strip cuts through is whole in the next.
OVERLAP_OF_SIDE, LEAST_OVERLAP = 1 / 8, 32
MOST_STRIPS = 64


def shrinks_past_reading(size: Size, shown: Size, whole: Size) -> bool:
    """Whether a part of `size`, cut from the `whole`, is too small when it is `shown` so."""
    return max(whole) >= LONG * min(whole) and _scale(size, shown) < TOLERATED * _readable(whole)


def strip_boxes(size: Size, budget: int, total: int, cell: int) -> list[Box]:
    """The fewest strips that can be read, of `budget` tokens each and `total` in all."""

    def shown(part: Size) -> Size:
        return size_image(*part, budget, cell).size

    def scale(boxes: list[Box]) -> float:
        part = boxes[0][2], boxes[0][3]
        return min(_scale(part, shown(part)), _readable(size))

    most = min(total // budget, MOST_STRIPS) if shrinks_past_reading(size, shown(size), size) else 1
    return max((_cut(size, count) for count in range(1, max(most, 1) + 1)), key=scale)


def _cut(size: Size, count: int) -> list[Box]:
    side, length = sorted(size)
    overlap = max(math.ceil(side * OVERLAP_OF_SIDE), LEAST_OVERLAP)
    each = min(length, math.ceil((length + (count - 1) * overlap) / count))
    starts = [round(n * (length - each) / max(count - 1, 1)) for n in range(count)]
    if size[0] > size[1]:
        return [(start, 0, start + each, side) for start in starts]
    return [(0, start, side, start + each) for start in starts]


def _scale(size: Size, shown: Size) -> float:
    return min(shown[0] / size[0], shown[1] / size[1])


def _readable(size: Size) -> float:
    return min(1, READABLE_SIDE / min(size))
