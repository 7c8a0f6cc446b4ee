"""Whole requests through ONNX Runtime's real CUDA provider, over the null runtime."""

import sys

import pytest

from benchmarks.cuda_traffic import counted, traffic
from gemkiln.backends.cuda.kernel_choice import OPERATORS
from gemkiln.backends.cuda.selftest import built_kernels
from gemkiln_export.generated.geometry import FULL_SIZE, FULL_SIZE_DRAFTER
from gemkiln_installer.data import purge
from tests.support import null_cuda
from tests.support.null_cuda.dry_run import dry_run
from tests.support.null_cuda.hollow import hollow_bundle, with_layers
from tests.support.tools import ROOT, lacking, run

KILOBYTE = 1000
# One layer of each kind at the published widths, so that a stray copy of states or logits is large.
FEW_EXPERTS = FULL_SIZE.text.model_copy(update={"experts": 16})
TWO_LAYERS = with_layers(FULL_SIZE.model_copy(update={"text": FEW_EXPERTS}), 2)


@pytest.fixture(scope="module")
def real_width(tmp_path_factory):
    if not built_kernels():
        lacking("nvcc")
    return hollow_bundle(
        tmp_path_factory.mktemp("hollow") / "q4", TWO_LAYERS, FULL_SIZE_DRAFTER, "q4"
    )


def steps(report, kind):
    """The batches with nothing but canvases, or nothing but rounds."""
    found = [batch for batch in report["batches"] if set(batch["kinds"]) == {kind}]
    assert len(found) > 10
    return found


def assert_on_the_gpu_and_within_the_plan(report):
    providers, operators = zip(*map(str.split, report["placed"]), strict=True)
    assert set(providers) == {"CUDAExecutionProvider"}
    assert not [name for name in operators if name.startswith("Memcpy")]
    plan, peak = report["plan"], report["closed"]["peak"] - report["plan"]["weights"]
    assert 0.6 * plan["buffers"] < peak - plan["cache"] <= plan["buffers"]
    # The plan counts the larger of timing's memory and capturing's, so they must not overlap.
    assert report["started"]["captures"] == 0
    assert report["started"]["timings"] == report["closed"]["timings"]
    assert report["closed"]["held"] == 0
    assert report["tokens"][:2] == [60, 300]
    assert report["drafted"] > 0
    assert any("Picture" in batch["kinds"] for batch in report["batches"])
    for batch in steps(report, "CanvasPass") + steps(report, "Round"):
        assert batch["launches"] or batch["replays"]
        assert batch["to_device"] + batch["to_host"] < 200 * KILOBYTE
    return set(operators)


@pytest.mark.parametrize("sm", [80, 121])
def test_every_node_is_on_cuda_and_a_step_copies_little(null_libraries, real_width, sm):
    environment = null_cuda.environment(null_libraries, sm) | {"GEMKILN_CUDA_GRAPHS": "0"}
    report = dry_run(real_width, environment, context=8192)
    figures = counted(report)
    assert figures["launches_a_layer"] <= 28
    assert (figures["waits_in_a_step"], figures["uploads_in_a_step"]) == (1, 2)
    assert figures["waits_in_a_round"] <= 6
    assert (figures["weights_widened"], figures["timings_while_serving"]) == (0, 0)
    assert {"QMoE", "MatMulNBits", *OPERATORS} <= assert_on_the_gpu_and_within_the_plan(report)
    assert f"(sm_{sm})" in report["reason"]
    assert report["plan"]["unified"] == (sm == 121)
    heads = {"attend_80", "attend_256", "attend_512"}
    assert {*heads, "store_rows", "sample_rows", "draw_rows"} <= set(report["own_kernels"])
    assert not report["closed"]["captures"]
    # Each weight went up once, and the warm-up left little for requests to allocate.
    assert report["started"]["to_device"] < 1.01 * report["plan"]["weights"]
    assert sum(batch["held"] for batch in report["batches"]) < 0.1 * report["plan"]["buffers"]
    # The cache is updated in place: on the device, a canvas moves little but its soft embedding.
    states = 2 * 256 * FULL_SIZE.text.width
    assert all(b["on_device"] < 2 * states * len(b["kinds"]) for b in steps(report, "CanvasPass"))


def test_the_26b_moves_no_more_bytes_than_its_targets(tmp_path):
    bundle = hollow_bundle(tmp_path / "q4", FULL_SIZE, FULL_SIZE_DRAFTER, "q4")
    figures = traffic(bundle, FULL_SIZE.text, 256)
    assert 12 < figures["step_gb"] <= 13
    assert 6.5 < figures["round_gb"] <= 7.5


def test_only_a_first_start_times_tactics_unless_the_experts_are_tuned(
    null_libraries, bundles, own_home
):
    script = f"""
from unittest import mock
from gemkiln import Appliance
from gemkiln.backends.cuda import selftest
from tests.support import null_cuda

with mock.patch.object(selftest, "self_test", lambda _, names: dict.fromkeys(names)):
    Appliance({str(bundles("plain", "q8", "centroids", "cuda"))!r}, "cuda", context=4096)
print(null_cuda.counts().timings)
"""
    first, later, tuned = (
        int(run(sys.executable, "-c", script, env=environment, cwd=ROOT).stdout)
        for tune in "001"
        for environment in [null_cuda.environment(null_libraries) | {"GEMKILN_CUDA_TUNE": tune}]
    )
    assert first > later == 0 < tuned
    purge(own_home)  # the installer must know where they are kept
    assert not own_home.exists()


def test_kernels_that_fail_are_replaced_by_bodies_on_the_gpu(null_libraries, real_width):
    environment = null_cuda.environment(null_libraries) | {"GEMKILN_CUDA_GRAPHS": "1"}
    report = dry_run(real_width, environment, failing=OPERATORS, context=8192, slots=2)
    assert not {*OPERATORS} & assert_on_the_gpu_and_within_the_plan(report)
    assert (report["own_kernels"], report["closed"]["captures"]) == ([], 0)
    warnings = report["warnings"].splitlines()
    assert len(warnings) == len(OPERATORS) + 1
    assert "The Sample kernel failed its self-test on the Null A100 (sm_80): it was" in warnings[2]
    assert warnings[-1].startswith("CUDA graphs are off")


def test_cuda_graphs_are_captured_once_for_a_shape_and_then_replayed(null_libraries, real_width):
    environment = null_cuda.environment(null_libraries, 121)
    report = dry_run(real_width, environment, context=8192, cache_bits=8)
    assert_on_the_gpu_and_within_the_plan(report)
    assert report["closed"]["capture_faults"] == 0
    plain = min(batch["launches"] for batch in report["batches"] if not batch["replays"])
    for kind in ("CanvasPass", "Round"):
        # Large batches, and shapes beyond the first 64, rightly run the plain way.
        alone = [batch for batch in steps(report, kind) if len(batch["kinds"]) == 1]
        replayed = [batch for batch in alone if not batch["captures"]]
        assert len(replayed) > len(alone) / 2
        assert all(batch["replays"] and batch["launches"] < plain / 5 for batch in replayed)


@pytest.mark.parametrize(
    "geometry, precision, drafter, sm, operator, failing",
    [
        ("gemma4-ragged", "full", "untied", 121, "MoE", ["MaskedAttention", "Draw"]),
        ("plain", "q8", "centroids", 80, "QMoE", ["SharedAttention", "Sample"]),
    ],
)
def test_other_models_and_precisions_run_on_cuda_with_any_mix_of_bodies(
    null_libraries, bundles, geometry, precision, drafter, sm, operator, failing
):
    bundle = bundles(geometry, precision, drafter, "cuda")
    report = dry_run(bundle, null_cuda.environment(null_libraries, sm), failing, context=4096)
    placed = {name.removeprefix("CUDAExecutionProvider ") for name in report["placed"]}
    assert not [name for name in placed if " " in name]
    unused = ["SoftEmbedding"] * (precision == "full")
    assert placed & {operator, *OPERATORS} == {operator, *OPERATORS} - {*failing, *unused}
    assert report["drafted"] > 0


def test_a_node_without_a_cuda_kernel_is_refused_and_not_run_on_the_cpu(null_libraries):
    script = """
from onnx import helper
from gemkiln.bundle.contract import Element, Port, Signature
from gemkiln.backends.cuda.engine import CudaEngine
from gemkiln.backends.runtime_graphs import small_graph

ports = Signature(*((Port(name, Element.FLOAT, (2, 2)),) for name in "xy"))
try:
    CudaEngine([]).open(small_graph([helper.make_node("Hardmax", ["x"], ["y"])], ports), ports)
except Exception as error:
    print(error)
"""
    done = run(sys.executable, "-c", script, env=null_cuda.environment(null_libraries))
    assert "fallback to CPU EP has been explicitly disabled" in done.stdout
