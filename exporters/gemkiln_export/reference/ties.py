"""Lets the reference break a router's tie the way the recorded run did.

Two nearly equal experts change places on rounding alone, and the difference then spreads through
attention to every row. Following the run there, and only there, keeps all rows comparable.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# A tie is a gap under this share of the spread of the row's router logits. The usual gap between
# the 8th and 9th of 128 experts is about 0.06 of it.
TIE_MARGIN = 1e-3
PROBABILITY_ROUNDING = 1e-6


class TieBreaker:
    def __init__(self) -> None:
        self.followed = 0

    @contextmanager
    def following(self, layers: Sequence[Any], routes: NDArray[np.int32]) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, chosen in zip(layers, torch.from_numpy(routes).long(), strict=True):
                hooks.enter_context(
                    layer.router.register_forward_hook(partial(self._follow, chosen))
                )
            yield

    def _follow(
        self, recorded: torch.Tensor, router: Any, _inputs: Any, outputs: Sequence[torch.Tensor]
    ) -> None:
        probabilities, weights, chosen = outputs
        logits = probabilities.log()
        passed_over = logits.scatter(1, recorded, -torch.inf).amax(1)
        gap = passed_over - logits.gather(1, recorded).amin(1)
        differs = (chosen.sort().values != recorded.sort().values).any(1)
        tied = differs & (gap <= TIE_MARGIN * logits.std(1, correction=0) + PROBABILITY_ROUNDING)
        self.followed += int(tied.sum())
        shares = probabilities.gather(1, recorded)
        shares = shares / shares.sum(1, keepdim=True) * router.per_expert_scale[recorded]
        weights[tied], chosen[tied] = shares[tied], recorded[tied]
