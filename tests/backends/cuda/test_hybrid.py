"""Llama and Qwen3.5 through the real CUDA provider, over the null runtime."""

import pytest

from gemkiln.backends.cuda.selftest import built_kernels
from gemkiln.bundle.blocks import BlockModel, Markov
from gemkiln_export.export import export
from gemkiln_export.generated.geometry import block_layer
from gemkiln_export.generated.hybrid import qwen_27b
from tests.support import null_cuda, small_llamas
from tests.support.null_cuda.dry_run import dry_run
from tests.support.null_cuda.hollow import hollow_bundle
from tests.support.tools import lacking

HYBRID = qwen_27b(layers=4, vocabulary=32_000)
DSPARK = BlockModel(
    vocabulary=HYBRID.text.vocabulary,
    width=HYBRID.text.width,
    mlp_width=2048,
    layers=(block_layer("global", 24, 4, 256),),
    epsilon=1e-6,
    taps=(0, 2),
    target_layers=4,
    block_size=7,
    first_row=0,
    mask_token=4,
    own_embedding=True,
    head_tokens=HYBRID.text.vocabulary,
    markov=Markov(rank=256, gated=False),
    confidence="state and token",
)


def run_on_the_gpu(bundle, null_libraries, sm):
    if not built_kernels():
        lacking("nvcc")
    report = dry_run(bundle, null_cuda.environment(null_libraries, sm), context=4096, slots=4)
    providers, operators = zip(*map(str.split, report["placed"]), strict=True)
    assert set(providers) == {"CUDAExecutionProvider"}
    assert not [name for name in operators if name.startswith("Memcpy")]
    plan, closed = report["plan"], report["closed"]
    assert closed["peak"] <= plan["weights"] + plan["cache"] + plan["buffers"]
    assert (closed["held"], closed["capture_faults"], report["tokens"][0]) == (0, 0, 60)
    assert closed["replays"]
    return report


@pytest.mark.parametrize("sm", [80, pytest.param(121, marks=pytest.mark.slow)])
def test_a_hybrid_with_dspark_runs_within_the_plan(null_libraries, tmp_path, sm):
    report = run_on_the_gpu(
        hollow_bundle(tmp_path / "q4", HYBRID, DSPARK, "q4"), null_libraries, sm
    )
    assert "delta_heads" in report["own_kernels"]
    assert report["drafted"] > 0


def test_a_llama_runs_within_the_plan(null_libraries, tmp_path):
    export(
        str(small_llamas.save("untied", tmp_path / "in")), tmp_path / "out", "full", target="cuda"
    )
    report = run_on_the_gpu(tmp_path / "out", null_libraries, 80)
    assert "CUDAExecutionProvider RotaryEmbedding" in report["placed"]
