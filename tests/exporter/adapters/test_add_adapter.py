"""Adding an adapter to a bundle, changing it and taking it off."""

import errno
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from gemkiln import Appliance, ExportError, Step
from gemkiln.bundle.manifest import ADAPTER_FILES
from gemkiln.scheduler.memory.fitting import fitted_plan
from gemkiln.store.opening import open_bundle
from gemkiln_export.add_adapter import adapter_size, add_adapter, find_adapter
from tests.support import emulated_gpu, null_cuda
from tests.support.adapters import save_adapter
from tests.support.null_cuda.dry_run import dry_run
from tests.support.tools import ROOT, in_process, lacking


@pytest.fixture
def bundle(bundles, tmp_path):
    return shutil.copytree(bundles("plain", "q4"), tmp_path / "bundle")


def entropies(bundle):
    with Appliance(bundle) as app:
        events = app.stream("Hello", seed=1, max_steps=1, max_tokens=1)
        return next(event.entropy for event in events if isinstance(event, Step))


def identities(folder, names):
    return {
        name: ((folder / name).stat().st_ino, (folder / name).stat().st_mtime_ns) for name in names
    }


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_adding_one_rewrites_no_base_file_and_equals_an_export(
    bundles, checkpoints, adapters, tmp_path, target
):
    bundle = shutil.copytree(bundles("plain", "q4", None, target), tmp_path / "bundle")
    base, source = open_bundle(bundle), adapters("everything")
    before = identities(bundle, base.manifest.files)
    assert "with an adapter" in in_process("export", bundle, "--adapter", source).stderr
    assert identities(bundle, before) == before
    together = tmp_path / "together"
    in_process(
        "export", checkpoints("plain"), "-o", together, "--target", target, "--adapter", source
    )
    manifest = open_bundle(bundle).manifest
    assert manifest == open_bundle(together).manifest
    foreseen = adapter_size(find_adapter(str(source)), base.model, "q4", target)
    assert foreseen == pytest.approx(manifest.size - base.manifest.size, rel=0.1)


def test_an_adapter_is_replaced_mended_and_taken_off(bundle, adapted, adapters, drafters):
    untuned = entropies(bundle)
    in_process("export", bundle, "--adapter", adapters("encoder"), "--drafter", drafters())
    (bundle / ADAPTER_FILES[0]).unlink()
    told = in_process("chat", bundle, "-p", "Hello", expect=1).stderr
    assert f"gemkiln export {bundle} --adapter" in told
    in_process("export", bundle, "--adapter", adapters("decoder"))
    assert untuned != entropies(bundle) == entropies(adapted("decoder", precision="q4"))
    in_process("export", bundle, "--no-adapter")
    assert entropies(bundle) == untuned
    assert open_bundle(bundle).manifest.drafter
    assert not any((bundle / name).exists() for name in ADAPTER_FILES)


def test_a_second_bundle_shares_the_files_and_outlives_the_first(
    bundle, adapted, adapters, tmp_path
):
    base = open_bundle(bundle).manifest
    in_process("export", bundle, "--adapter", adapters(), "-o", tuned := tmp_path / "tuned")
    assert open_bundle(bundle).manifest == base
    assert identities(tuned, base.files) == identities(bundle, base.files)
    due = entropies(adapted(precision="q4"))
    assert entropies(bundle) != entropies(tuned) == due
    shutil.rmtree(bundle)
    assert entropies(tuned) == due


def test_a_stored_model_takes_one_by_name_and_is_listed_with_it(bundle, adapters, own_home):
    shutil.move(bundle, own_home / "models/mine")
    in_process("export", "mine", "--adapter", adapters())
    assert f"with the adapter {adapters()}" in in_process("models").stdout


def test_the_memory_plan_counts_an_adapters_work(adapted, bundles, monkeypatch):
    def plan(folder):
        sizes = {"context": 512, "slots": 1, "chunk_tokens": 512, "cache_bits": None}
        return fitted_plan(open_bundle(folder), **sizes, memory_gb=8)

    assert plan(adapted()).workspace > plan(bundles("plain", "full", None, "cpu")).workspace
    emulated_gpu.install(monkeypatch)
    kinds = ("both", "experts")
    assert [plan(adapted(kind, "plain", "q4", "cuda")).precision for kind in kinds] == ["q4", "q8"]


def test_files_that_cannot_be_linked_are_copied(bundle, adapters, tmp_path, monkeypatch, caplog):
    def link(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", link)
    add_adapter(bundle, find_adapter(str(adapters())), destination=tmp_path / "far")
    assert open_bundle(tmp_path / "far").manifest.adapter
    assert "copying the files" in caplog.text


@pytest.mark.parametrize("moves", range(5))
def test_a_stop_at_any_move_leaves_a_sound_bundle(bundle, adapters, monkeypatch, moves):
    add_adapter(bundle, find_adapter(str(adapters("encoder"))))
    allowed = iter(range(moves))

    def move(source, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        os.replace(source, target)  # noqa: PTH105

    monkeypatch.setattr(Path, "replace", move)
    with pytest.raises(KeyboardInterrupt):
        add_adapter(bundle, find_adapter(str(adapters("decoder"))))
    assert bool(open_bundle(bundle).manifest.adapter) == (moves == 0)


def written_adapter(folder, text, experts):
    """For the released bundles, whose checkpoints are gone: a query, an MLP and one stack."""
    attention, random = text.layers[0], np.random.default_rng(0)
    stacks = {"gate_up_proj": (2 * text.expert_width, text.width)}
    stacks["down_proj"] = (text.width, text.expert_width)
    shapes = {
        "self_attn.q_proj": (attention.heads * attention.head_size, text.width, 2),
        "mlp.down_proj": (text.width, text.mlp_width, 2),
        "experts": (*stacks[experts], 2 * text.experts),
    }
    tensors = {
        f"base_model.model.model.decoder.layers.0.{module}.lora_{letter}.weight": random.normal(
            0, 0.1, shape
        ).astype(np.float32)
        for module, (outputs, inputs, rank) in shapes.items()
        for letter, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "target_parameters": [f"experts.{experts}"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return find_adapter(str(folder))


@pytest.mark.parametrize("version", [1, 3])
def test_a_released_bundle_takes_one(tmp_path, monkeypatch, version):
    with tarfile.open(ROOT / f"tests/bundle/format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    bundle = open_bundle(tmp_path / "q4")
    if bundle.manifest.target == "cuda":
        emulated_gpu.install(monkeypatch)
        with pytest.raises(ExportError, match=r"older gemkiln.*Export or pull"):
            add_adapter(
                bundle.folder, written_adapter(tmp_path / "a", bundle.model.text, "down_proj")
            )
    untuned = entropies(bundle.folder)
    adapter = written_adapter(tmp_path / "b", bundle.model.text, "gate_up_proj")
    assert add_adapter(bundle.folder, adapter).format_version == 4
    assert 1e-3 < np.abs(np.subtract(entropies(bundle.folder), untuned)).max() < np.inf


def test_an_untrained_adapter_is_warned_of_and_changes_nothing(bundle, checkpoints, tmp_path):
    untuned = entropies(bundle)
    idle = save_adapter(checkpoints("plain"), tmp_path / "idle", "everything", trained=False)
    assert "changes nothing" in in_process("export", bundle, "--adapter", idle).stderr
    assert entropies(bundle) == untuned


@pytest.mark.slow
@pytest.mark.parametrize("geometry", ["plain", "gemma4-plain"])
def test_every_node_is_on_the_real_cuda_provider(adapted, tmp_path, geometry):
    if not (null_cuda.HEADERS / "cuda_runtime_api.h").exists():
        lacking(f"{null_cuda.HEADERS} (set CUDA_HOME)")
    environment = null_cuda.environment(null_cuda.build(tmp_path)) | {"GEMKILN_CUDA_GRAPHS": "1"}
    report = dry_run(
        adapted("everything", geometry, "q4", "cuda", "plain"), environment, context=4096
    )
    providers, operators = zip(*map(str.split, report["placed"]), strict=True)
    assert set(providers) == {"CUDAExecutionProvider"}
    assert not [name for name in operators if name.startswith("Memcpy")]
    assert report["closed"]["captures"] > 0
    assert report["closed"]["capture_faults"] == 0
