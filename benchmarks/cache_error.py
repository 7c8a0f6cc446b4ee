"""How far the 8-bit cache moves a first denoising step, from the bundle's own cache."""

import argparse

import numpy as np

from gemkiln.diagnostics.recording import Recorder
from gemkiln_export.reference.replay import recorded_outputs
from gemkiln_export.reference.verdict import distance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--tokens", type=int, default=1000)
    given = parser.parse_args()
    prompt = "".join(map(str, np.random.default_rng(0).integers(10, size=given.tokens)))
    outputs = []
    for bits in (8, None):
        with Recorder(given.bundle, cache_bits=bits, slots=1) as recorder:
            run = recorder.record(prompt, seed=0, max_steps=1, max_tokens=1)
        outputs.append(recorded_outputs(run))
    error = distance(*outputs)
    print(error.summary() | {"median_state_error": float(np.median(error.state_error))})


if __name__ == "__main__":
    main()
