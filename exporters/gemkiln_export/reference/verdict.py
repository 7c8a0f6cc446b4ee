"""How far a run is from the reference, and whether that is near enough."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle.manifest import Precision, Target
from gemkiln_export.reference.replay import Outputs

FULL_ENTROPY_ERROR = 0.01
FULL_ARGMAX_SHARE = 0.99
# The yardstick rounds weights only. Beside int4 weights our int8 activations are negligible;
# beside int8 weights they are a second error, and larger than the first where there are outliers.
YARDSTICK_FACTOR = {"q4": 1.0, "q4-small": 1.0, "q8": 2.0}
# For CUDA the yardstick also computes in bf16. It rounds in other places than we do, so the two
# errors are alike in size, and either may be the larger.
CUDA_FACTOR = 1.5


@dataclass(frozen=True)
class Distance:
    """One entry for each position of each step."""

    entropy_error: NDArray[np.float64]
    same_argmax: NDArray[np.bool_]
    state_error: NDArray[np.float32]
    route_error: NDArray[np.float64]  # the share of layers that chose other experts
    first_step: NDArray[np.bool_]

    def summary(self) -> dict[str, float]:
        return {
            "largest_entropy_error": float(self.entropy_error.max()),
            "mean_entropy_error": float(self.entropy_error.mean()),
            "same_argmax": float(self.same_argmax.mean()),
            "same_experts": float(1 - self.route_error.mean()),
            "mean_state_error": float(self.state_error.mean()),
            "first_step_state_error": float(self.state_error[self.first_step].mean()),
        }


def distance(outputs: Outputs, reference: Outputs) -> Distance:
    apart = np.linalg.norm(outputs.hidden - reference.hidden, axis=1)
    return Distance(
        np.abs(outputs.entropy - reference.entropy),
        outputs.draft == reference.draft,
        apart / np.linalg.norm(reference.hidden, axis=1),
        (np.sort(outputs.routes) != np.sort(reference.routes)).any(axis=2).mean(axis=0),
        reference.first_step,
    )


def faults_at_full(ours: Distance) -> list[str]:
    faults = []
    if not ours.entropy_error.max() <= FULL_ENTROPY_ERROR:
        faults.append(f"an entropy is off by more than {FULL_ENTROPY_ERROR} nats")
    if ours.same_argmax.mean() < FULL_ARGMAX_SHARE:
        faults.append(f"under {FULL_ARGMAX_SHARE:.0%} of the argmax tokens agree")
    return faults


def faults_when_quantised(
    ours: Distance, yardstick: Distance, precision: Precision, target: Target = "cpu"
) -> list[str]:
    """The states of first steps are a steady measure, and must be within the yardstick. The rest
    are noisy, being single numbers or magnified by self-conditioning, so they fail only by three
    standard errors. They cover the head, the soft embedding and the routers.
    """
    factor = CUDA_FACTOR if target == "cuda" else YARDSTICK_FACTOR[precision]
    excesses = {
        "states": ours.state_error - factor * yardstick.state_error,
        "entropies": ours.entropy_error - factor * yardstick.entropy_error,
        "argmax tokens": 1.0 * ~ours.same_argmax - factor * ~yardstick.same_argmax,
        # In later steps the yardstick can drift so far that it would excuse a wrong router.
        "routes": (ours.route_error - factor * yardstick.route_error)[ours.first_step],
    }
    beyond = [name for name, x in excesses.items() if not x.mean() <= 3 * x.std() / np.sqrt(x.size)]
    if not excesses["states"][ours.first_step].mean() <= 0:
        beyond.insert(0, "first steps")
    return [
        f"its {name} are further from the reference than the yardstick allows" for name in beyond
    ]
