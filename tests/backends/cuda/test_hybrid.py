"""Llama and Qwen3.5 through the real CUDA provider, over the null runtime."""

import pytest

from gemkiln.backends.cuda.selftest import built_kernels
from gemkiln_export.export import export
from gemkiln_export.generated.hybrid import dspark_for, qwen_27b
from tests.support import null_cuda, small_llamas
from tests.support.null_cuda.dry_run import dry_run
from tests.support.null_cuda.hollow import hollow_bundle
from tests.support.tools import lacking

HYBRID = qwen_27b(layers=4, vocabulary=32_000)
DSPARK = dspark_for(HYBRID.text, layers=4)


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
