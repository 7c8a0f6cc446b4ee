"""Makes the reference's routers choose the experts that the recorded run chose.

Two nearly equal experts change places on rounding alone, and the difference then spreads through
attention to every row. Following the run keeps all rows comparable.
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


class RouteFollower:
    """Follows the run at ties, or everywhere."""

    def __init__(self, *, everywhere: bool) -> None:
        self._everywhere = everywhere
        self.ties = 0

    @contextmanager
    def following(
        self, layers: Sequence[Any], routes: NDArray[np.int32]
    ) -> Iterator[NDArray[np.int32]]:
        """Yields an array like `routes`, which fills with the routers' own choices."""
        own = np.empty_like(routes)
        with ExitStack() as hooks:
            for index, layer in enumerate(layers if routes.size else ()):  # a dense model has none
                follow = partial(self._follow, torch.from_numpy(routes[index]).long(), own[index])
                hooks.enter_context(layer.router.register_forward_hook(follow))
            yield own

    def _follow(
        self,
        recorded: torch.Tensor,
        own: NDArray[np.int32],
        router: Any,
        _inputs: Any,
        outputs: Sequence[torch.Tensor],
    ) -> None:
        probabilities, weights, chosen = outputs
        own[:] = chosen.numpy()
        logits = probabilities.log()
        passed_over = logits.scatter(1, recorded, -torch.inf).amax(1)
        gap = passed_over - logits.gather(1, recorded).amin(1)
        differs = (chosen.sort().values != recorded.sort().values).any(1)
        tied = differs & (gap <= TIE_MARGIN * logits.std(1, correction=0) + PROBABILITY_ROUNDING)
        self.ties += int(tied.sum())
        rows = differs if self._everywhere else tied
        shares = probabilities.gather(1, recorded)
        shares = shares / shares.sum(1, keepdim=True) * router.per_expert_scale[recorded]
        weights[rows], chosen[rows] = shares[rows].to(weights.dtype), recorded[rows]
