"""What the backbone reads: token ids, and the pictures that stand at some of them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemkiln.media.image_grid import ImageSpan


@dataclass(frozen=True)
class Prompt:
    """`system_end` is where the first turn after any system turn begins, or 0."""

    ids: list[int]
    images: tuple[ImageSpan, ...] = ()
    system_end: int = 0
    dropped_messages: int = 0

    def keys(self) -> NDArray[np.int64]:
        keys = np.array(self.ids, np.int64)
        for span in self.images:
            keys[span.start : span.end] = span.picture.fingerprint
        return keys
