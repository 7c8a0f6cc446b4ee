"""The DeltaNet kernel, against the CPU's."""

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.cuda.checks.running import Arrays, Comparisons, run_operator
from gemkiln.backends.engine import Engine
from gemkiln.bundle.contract import LOGGED_ROWS, NO_PAGE, Passage, updated

TOLERANCE = 1e-4
# Key heads, value heads, their sizes and the taps: the published sizes, and some that fill no warp.
SHAPES = ((1, 3, 128, 128, 4), (2, 2, 10, 37, 3))
# A prompt's start, a round after one with two accepted drafts, and a short chunk on a full log.
PASSAGES = (
    Passage(source=NO_PAGE, kept=0, target=3, logged=LOGGED_ROWS, first_row=0, rows=19),
    Passage(source=0, kept=3, target=1, logged=4, first_row=19, rows=4),
    Passage(source=0, kept=LOGGED_ROWS, target=2, logged=LOGGED_ROWS, first_row=23, rows=2),
)
PAGES, ROWS = 5, sum(passage.rows for passage in PASSAGES)


def check_delta_net(gpu: Engine, cpu: Engine, random: np.random.Generator) -> Comparisons:
    def normal(shape: int | tuple[int, ...]) -> NDArray[np.float32]:
        return random.standard_normal(shape, np.float32)

    for key_heads, heads, key_size, size, taps in SHAPES:
        channels = 2 * key_heads * key_size + heads * size
        inputs: Arrays = {
            "mixed": normal((ROWS, channels)),
            "decays": normal((ROWS, heads)),
            "strengths": normal((ROWS, heads)),
            "gates": normal((ROWS, heads * size)),
            "filter": normal((channels, 1, taps)),
            "log_rates": normal(heads) - 3,
            "biases": normal(heads),
            "weight": normal(size),
            "states": normal((PAGES, heads, key_size, size)),
            "logs": normal((PAGES, taps - 1 + LOGGED_ROWS, channels + 2 * heads)),
            "passages": np.array(PASSAGES, np.int32),
        }
        outputs = {"y": inputs["gates"], **{updated(n): inputs[n] for n in ("states", "logs")}}
        found, due = (
            run_operator(e, "DeltaNet", inputs, outputs, epsilon=1e-6) for e in (gpu, cpu)
        )
        for name in outputs:
            yield name, found[name], due[name], TOLERANCE
