"""Which device runs what, the memory plan, the self-test, and what the user is told."""

import re
import shlex
import sys
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from gemkiln import Appliance, BundleError, GemkilnError
from gemkiln.backends import choice
from gemkiln.backends.cuda import arrays, checks, engine, gpu, selftest, transfers
from gemkiln.backends.cuda.kernel_choice import OPERATORS
from gemkiln.backends.cuda.selftest import self_test
from gemkiln.backends.machine import Memory, measure_memory
from gemkiln.bundle import manifest
from gemkiln.bundle.contract import Element
from gemkiln.scheduler.memory import fitting
from gemkiln.store.opening import open_bundle
from gemkiln_export.generated.checkpoint import generated_drafter
from gemkiln_export.generated.geometry import FULL_SIZE, FULL_SIZE_DRAFTER
from gemkiln_export.plan import bundle_size, plan_drafter
from tests.support import emulated_gpu, null_cuda
from tests.support.tools import GEMKILN, in_process, run

GB, GIB = 10**9, 2**30
OWN_MEMORY = gpu.Gpu.own_memory


@pytest.fixture
def bundle(bundles):
    return bundles("plain", "q8", "centroids", "cuda")


def test_auto_says_what_it_chose_and_why(bundles, bundle, monkeypatch):
    def reason(model, device="auto"):
        found = open_bundle(model, starter_target=choice.target_for(device))
        why = choice.device_reason(found, device, made_for_device=model == "starter")
        return found.manifest.target, why

    assert re.match("Running on the CPU, because .*driver", reason(bundles())[1])
    assert (
        "Running on the CPU, because"
        in in_process("chat", bundles(), "-p", "Hi", "--max-tokens", 1, "--max-steps", 1).stderr
    )
    emulated_gpu.install(monkeypatch)
    assert reason(bundles(), "cpu") == ("cpu", "Running on the CPU, as asked.")
    assert re.search(r"to use the Emulated GPU \(sm_80\), run: gemkiln pull", reason(bundles())[1])
    on_gpu = "Running on the Emulated GPU (sm_80), because"
    assert reason(bundle) == ("cuda", f"{on_gpu} this bundle is for a GPU.")
    assert reason("starter") == ("cuda", f"{on_gpu} it can be used.")


def test_a_bundle_for_the_other_target_gets_a_command_that_works(bundle, own_home, monkeypatch):
    def follow(model, device, target):
        with pytest.raises(BundleError, match="was exported for") as refusal:
            Appliance(model, device)
        _, *words = shlex.split(str(refusal.value).rpartition("with: ")[2])
        in_process(*words)
        name = words[words.index("--name") + 1]
        with Appliance(name, device, context=128) as app:
            assert (app.device, app.has_drafter) == (target, True)
        return name

    name = follow(bundle, "auto", "cpu")
    emulated_gpu.install(monkeypatch)
    assert follow(name, "cuda", "cuda") == "plain-q8-cuda"
    with pytest.raises(BundleError, match="the device cpu cannot run it"):
        Appliance(bundle, "cpu")


def test_pull_takes_this_machines_target_and_keeps_targets_apart(
    emulated, checkpoints, drafters, own_home
):
    pull = ["pull", checkpoints(), "--name", "mine"]
    assert "at q4 for an NVIDIA GPU" in in_process(*pull).stderr
    assert "It is for an NVIDIA GPU" in in_process(*pull, "--target", "cpu", expect=1).stderr
    add = ["export", "mine", "--drafter", drafters()]
    assert "keeps its own precision, target" in in_process(*add, "--target", "cpu", expect=1).stderr
    in_process(*add)
    with Appliance("mine", context=128) as app:
        assert app.chat(
            "Hi", mode="autoregressive", draft_tokens=2, max_tokens=6
        ).stats.drafts.drafted


def test_an_older_reader_refuses_new_bundles_for_either_target(bundles, bundle, monkeypatch):
    folders = bundles(), bundle
    monkeypatch.setattr(manifest, "FORMAT_VERSION", 3)
    for folder in folders:
        with pytest.raises(BundleError, match=r"format version 4.*Upgrade"):
            manifest.read_manifest(folder)


def test_a_missing_library_is_named(null_libraries, bundle, tmp_path):
    for library in set(null_cuda.LIBRARIES) - {"libcublas.so.13"}:
        (tmp_path / library).symlink_to(null_libraries / library)
    if (
        gpu._loads("libcublas.so.13")
        or (Path(np.__path__[0]).parent / "nvidia/cu13/lib/libcublas.so.13").exists()
    ):
        pytest.skip("the real cuBLAS is installed")
    command = [*GEMKILN, "chat", bundle, "-p", "Hi", "--device", "cuda"]
    said = run(*command, env=null_cuda.environment(tmp_path), expect=1)
    assert "libcublas.so.13 cannot be loaded. Install gemkiln's `cuda` extra" in said.stderr
    assert not said.stdout


def failing(monkeypatch, *names):
    def verdicts(_, asked):
        return {name: "it is wrong" if name in names else None for name in asked}

    monkeypatch.setattr(selftest, "self_test", verdicts)
    monkeypatch.setattr(selftest, "built_kernels", lambda: OPERATORS)


@pytest.mark.parametrize(
    "failed, switch, graphs, fused",
    [
        ((), "", True, True),
        ((), "0", False, True),
        (("cuda-graphs",), "", False, True),
        (("cuda-graphs",), "1", True, True),
        (("Route",), "", False, True),
        (("fused-products",), "", True, False),
    ],
)
def test_the_self_test_decides_cuda_graphs_and_fused_products(
    emulated, bundle, monkeypatch, failed, switch, graphs, fused
):
    failing(monkeypatch, *failed)
    monkeypatch.setenv("GEMKILN_CUDA_GRAPHS", switch)
    with Appliance(bundle, context=128, memory_gb=4) as app:
        assert (app._plan.cuda_graphs, app._plan.fused_products) == (graphs, fused)


@pytest.mark.parametrize(
    "failed, message",
    [
        (["experts-q8"], "experts at q8 failed the self-test .*: it is wrong"),
        (["fused-products", "plain-products"], "quantised products failed the self-test"),
        (["8-bit-cache"], "8-bit cache needs .* Leave out cache_bits"),
        (["SharedAttention"], "8-bit cache needs .* Leave out cache_bits"),
    ],
)
def test_what_has_no_stand_in_stops_the_start(emulated, bundle, monkeypatch, failed, message):
    failing(monkeypatch, *failed)
    with pytest.raises(GemkilnError, match=message):
        Appliance(bundle, cache_bits=8)


def test_a_switch_that_is_not_understood_is_refused(emulated, bundle, monkeypatch):
    monkeypatch.setenv("GEMKILN_CUDA_GRAPHS", "yes")
    with pytest.raises(GemkilnError, match="Set it to 1 or 0"):
        Appliance(bundle)


@pytest.mark.parametrize("integrated, status", [(True, 0), (False, 801), (False, 0)])
def test_without_gpu_totals_it_plans_by_available_memory_and_refuses_before_allocating(
    emulated, bundle, monkeypatch, tmp_path, integrated, status
):
    silent = SimpleNamespace(cudaMemGetInfo=lambda *_: status, cudaGetLastError=lambda: 0)
    monkeypatch.setattr(gpu.Gpu, "own_memory", OWN_MEMORY)
    monkeypatch.setattr(gpu, "_runtime", lambda: silent)
    monkeypatch.setattr(gpu, "find_gpu", lambda: replace(emulated_gpu.GPU, integrated=integrated))
    monkeypatch.setattr(fitting, "measure_memory", lambda: measure_memory(tmp_path))
    monkeypatch.setattr(manifest.Manifest, "size", 17 * GB)
    memory = SimpleNamespace(total=120 * GIB, free=2 * GIB, available=100 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with Appliance(bundle, context=128) as app:
        assert app._plan.unified
    memory.available = 10 * GIB
    monkeypatch.setattr(gpu, "call", lambda *_: pytest.fail("it allocated"))
    monkeypatch.setattr(selftest, "self_test", lambda *_: pytest.fail("it ran the self-test"))
    with pytest.raises(GemkilnError, match=r"needs 20\.\d GB.* 10\.7 GB of memory is available"):
        Appliance(bundle)


def test_a_discrete_gpu_is_planned_by_its_own_memory(emulated, bundle, monkeypatch):
    monkeypatch.setattr(manifest.Manifest, "size", 30 * GB)
    own, host = [Memory(40 * GB, 39 * GB)], [Memory(8 * GB, 4 * GB)]
    monkeypatch.setattr(gpu.Gpu, "own_memory", lambda _: own[0])
    monkeypatch.setattr(fitting, "measure_memory", lambda: host[0])
    with Appliance(bundle, context=128) as app:
        assert 30 * GB < app.planned_memory < 32 * GB
    host[0] = Memory(8 * GB, GB)
    with pytest.raises(GemkilnError, match=r"1\.7 GB of the system's, and 1\.0 GB is available"):
        Appliance(bundle)
    own[0] = Memory(40 * GB, 25 * GB)
    with pytest.raises(GemkilnError, match=r"25\.0 GB of GPU memory is available"):
        Appliance(bundle)


@pytest.mark.parametrize("precision, context, slots", [("q4", 262_144, 10), ("q8", 32_768, 1)])
def test_the_26b_and_its_drafter_fit_a_40_gb_a100_and_a_spark(precision, context, slots):
    drafter = generated_drafter(FULL_SIZE_DRAFTER)
    size = bundle_size(FULL_SIZE, precision, "cuda")
    size += plan_drafter(drafter, FULL_SIZE.text, precision, Element.BFLOAT16, "cuda").size
    least = fitting.least_plan(FULL_SIZE, size, precision, "cuda")
    plan = least.fitted(40 * GB, None, None)
    assert plan.context >= context
    assert plan.slots >= slots
    spark = replace(least, unified=True, preparation=4 * GIB).fitted(115 * GB, None, None)
    assert spark.context == 262_144
    assert spark.slots >= (64 if precision == "q4" else 32)
    bodies = replace(least, kernels=()).fitted(40 * GB, None, None)
    assert bodies.context * bodies.slots < plan.context * plan.slots
    with pytest.raises(GemkilnError, match="without its kernel"):
        replace(least, kernels=()).fitted(1000 * GB, 262_144, 4)


def test_the_pages_of_uploaded_weights_are_released(emulated, bundle, monkeypatch):
    released = []
    monkeypatch.setattr(
        "os.posix_fadvise",
        lambda file, *_: released.append(Path(f"/proc/self/fd/{file}").resolve()),
    )
    with Appliance(bundle, context=128):
        assert set(released[-4:]) == set(bundle.glob("*.weights"))
    assert not emulated.blocks


def test_a_failed_start_frees_the_gpu(emulated, bundle, monkeypatch):
    monkeypatch.setattr("gemkiln.runner.runner.open_drafter", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Appliance(bundle, context=128)
    assert not emulated.blocks


@pytest.mark.parametrize("name", [*checks.CHECKS, selftest.GRAPHS_CHECK])
def test_the_self_test_passes_the_bodies_and_the_reference_experts(emulated, name, monkeypatch):
    monkeypatch.setattr(checks.products, "EXPERTS", 13)  # the reference takes a second for each
    assert checks.fault_of(name) is None


def test_a_replay_that_keeps_the_captures_inputs_fails_the_self_test(emulated, monkeypatch):
    fill = arrays.ArrayGroup.fill

    def fill_once(group, tensors):
        vars(group).setdefault("first", tensors)
        fill(group, group.first)

    monkeypatch.setattr(arrays.ArrayGroup, "fill", fill_once)
    assert "is off by" in checks.fault_of(selftest.GRAPHS_CHECK)


@pytest.mark.gpu
def test_this_gpu_passes_the_self_test(real_gpu):
    assert self_test(real_gpu, names := selftest.all_checks(), anew=True) == dict.fromkeys(names)


def test_doctor_shows_that_a_gpu_which_computes_nothing_fails_every_check(null_libraries):
    shown = run(*GEMKILN, "doctor", env=null_cuda.environment(null_libraries), expect=1).stdout
    assert re.search(r"GPU +Null A100 \(sm_80\), 40\.0 GB available", shown)
    assert re.findall(r"Self-test (\S+) +failed: its .* is off by", shown) == selftest.all_checks()
    assert re.findall(r"DiffusionGemma (\S+) +fits", shown) == ["q4", "q4-small", "q8"]


def test_without_built_kernels_the_bodies_run_and_a_warning_says_why(emulated, bundle, monkeypatch):
    monkeypatch.setattr(selftest, "built_kernels", tuple)
    monkeypatch.setattr(selftest, "kernel_build", lambda: "not built: no nvcc was found")
    small = ["--context", 64, "--max-tokens", 2, "--max-steps", 1, "--memory-gb", 4]
    said = in_process("chat", bundle, "-p", "Hi", *small).stderr
    assert "kernels were not built: no nvcc was found. Their standard-ONNX bodies run" in said


def test_a_crash_or_hang_fails_that_check_alone_and_only_passes_are_remembered(
    own_home, monkeypatch, tmp_path
):
    script = f"""
import json, os, sys, time
for name in sys.argv[1:]:
    print(name, file=open({str(tmp_path / "ran")!r}, "a"), flush=True)
    name == "crash" and os._exit(9)
    name == "hang" and time.sleep(60)
    print(json.dumps(dict(name=name, fault="off" if name == "wrong" else None)), flush=True)
"""
    monkeypatch.setattr(selftest, "COMMAND", (sys.executable, "-S", "-c", script))
    monkeypatch.setattr(selftest, "PATIENCE_SECONDS", 1)
    faults = {"a": None, "crash": "it crashed (9)", "wrong": "off", "b": None}
    assert self_test(emulated_gpu.GPU, ["hang", *faults]) == faults | {
        "hang": "it did not end in 1 s"
    }
    (tmp_path / "ran").unlink()
    assert self_test(emulated_gpu.GPU, list(faults)) == faults
    self_test(replace(emulated_gpu.GPU, driver=13_010), ["b"])
    assert (tmp_path / "ran").read_text().split() == ["crash", "wrong", "b"]


@pytest.mark.parametrize(
    "processor, capability, refusal",
    [
        ("x86_64", 80, None),
        ("aarch64", 121, None),
        ("x86_64", 75, "has no bf16 arithmetic. Use a GPU of sm_80, sm_86"),
        ("x86_64", 100, r"wheel for x86_64 has no code for the Card \(sm_100\). Use a GPU of"),
        ("aarch64", 80, "wheel for aarch64 has no code for .* sm_121"),
    ],
)
def test_a_gpu_that_onnx_runtime_has_no_code_for_is_refused(
    processor, capability, refusal, monkeypatch
):
    monkeypatch.setattr(gpu, "machine", lambda: processor)
    with pytest.raises(gpu.NoGpuError, match=refusal) if refusal else nullcontext():
        gpu.check_supported(gpu.Gpu("Card", capability, 13_000, integrated=False))


def test_a_mapped_table_goes_up_in_pieces_through_pinned_memory(emulated, monkeypatch, tmp_path):
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=(100, 25))
    table[:] = np.arange(table.size).reshape(table.shape)
    copies, copy = [], emulated.cudaMemcpyAsync
    monkeypatch.setattr(transfers, "PINNED_BYTES", 3000)
    monkeypatch.setattr(emulated, "cudaMemcpyAsync", lambda *a: (copies.append(a), copy(*a)))
    with closing(engine.CudaEngine([])) as device:
        kept = device.kept(table)
        assert [size for _, _, size, *_ in copies] == [3000, 3000, 3000, 1000]
        assert not any(0 <= source - table.ctypes.data < table.nbytes for _, source, *_ in copies)
        assert np.array_equal(kept, table)
