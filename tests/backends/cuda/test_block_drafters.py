"""Block drafters at the published widths, through the real CUDA provider over the null runtime."""

import pytest

from gemkiln.backends.cuda.selftest import built_kernels
from gemkiln.bundle.blocks import Markov
from gemkiln_export.generated.geometry import FULL_SIZE_DFLASH, block_layer
from tests.backends.cuda.test_dry_run import TWO_LAYERS, assert_on_the_gpu_and_within_the_plan
from tests.support import null_cuda
from tests.support.null_cuda.dry_run import dry_run
from tests.support.null_cuda.hollow import hollow_bundle
from tests.support.tools import lacking

DSPARK = {
    "markov": Markov(rank=256, gated=True),
    "confidence": "state and token",
    "block_size": 7,
    "first_row": 0,
    "soft_cap": 0,
}
OWN_TABLES = DSPARK | {"head_tokens": 262_144, "own_embedding": True, "formulas": "gemma4"}


@pytest.mark.parametrize(
    "heads, changes",
    [
        ((32, 8, 128), {}),
        ((24, 4, 256), DSPARK),
        pytest.param((24, 4, 256), DSPARK | {"head_tokens": 32_000}, marks=pytest.mark.slow),
        pytest.param((24, 4, 256), OWN_TABLES, marks=pytest.mark.slow),
    ],
    ids=["dflash", "dspark", "reduced", "own tables"],
)
@pytest.mark.parametrize("sm", [80, pytest.param(121, marks=pytest.mark.slow)])
def test_any_heads_run_on_cuda_within_the_plan(null_libraries, tmp_path, heads, changes, sm):
    if not built_kernels():
        lacking("nvcc")
    layers = block_layer("sliding", *heads), block_layer("global", *heads)
    sizes = {"layers": layers, "taps": (-1, 0), "target_layers": 2}
    drafter = FULL_SIZE_DFLASH.model_copy(update=sizes | changes)
    bundle = hollow_bundle(tmp_path / "q4", TWO_LAYERS, drafter, "q4")
    report = dry_run(bundle, null_cuda.environment(null_libraries, sm), context=8192)
    assert_on_the_gpu_and_within_the_plan(report)
    assert report["closed"]["replays"]
