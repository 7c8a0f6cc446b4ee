"""Block drafters are told by their configs, refused by name, and added to stored models."""

import shutil
import tarfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gemkiln import Appliance
from gemkiln.bundle.blocks import Markov
from gemkiln.bundle.manifest import ANY_DRAFTER_FILES
from gemkiln.cli.main import app as cli
from gemkiln.errors import ExportError
from gemkiln.store.opening import open_bundle
from gemkiln_export.add_adapter import add_adapter, find_adapter
from gemkiln_export.add_drafter import add_drafter, find_drafter
from gemkiln_export.generated.checkpoint import generated_drafter
from gemkiln_export.generated.geometry import FULL_SIZE_DFLASH, block_layer
from tests.support import block_drafters as makers
from tests.support import emulated_gpu
from tests.support.adapters import save_adapter

AR = {"mode": "autoregressive", "seed": 1, "max_tokens": 12}


@pytest.fixture
def bundle(bundles, tmp_path):
    return shutil.copytree(bundles("plain", "q4"), tmp_path / "bundle")


@pytest.mark.parametrize(
    "case, changes, words",
    [
        ("z-lab", {"architectures": ["DFlash2DraftModel"]}, "kind DFlash 2"),
        ("speculators", {"speculators_model_type": "dflash2"}, "kind DFlash 2"),
        ("speculators", {"speculators_model_type": "eagle3"}, "kind EAGLE"),
        ("deepspec", {"architectures": ["Qwen3Eagle3Model"]}, "kind EAGLE"),
        ("specforge", {"projector_type": "domino"}, "kind 'domino'"),
        ("deepspec", {"markov_head_type": "rnn"}, "markov_head_type to 'rnn'"),
        ("specforge", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type to 'yarn'"),
        ("z-lab", {"hidden_size": 5120}, "width is 5120, and this model's is 64"),
        ("z-lab", {"vocab_size": 999}, "vocabulary is 999, and this model's is 384"),
        ("deepspec", {"num_target_layers": 64}, "layers is 64, and this model's is 3"),
        ("speculators", {"aux_hidden_state_layer_ids": [1, 3]}, "layer 2, .* up to 1"),
        ("z-lab", {"target_layer_ids": [1]}, r"fc.weight has shape \[64, 128\]"),
        ("deepspec", {"markov_rank": 0, "enable_confidence_head": False}, "no use for: confid"),
        ("speculators", {"mask_token_id": None}, "None is no valid mask_token"),
        ("z-lab", {"mask_token_id": 384}, "mask token is outside"),
        ("z-lab", {"dflash_config": {}}, "lacks 'target_layer_ids'"),
        ("z-lab", {"num_key_value_heads": 4}, "no multiple"),
    ],
)
def test_what_cannot_run_is_refused_by_name_and_changes_nothing(
    bundle, tmp_path, case, changes, words
):
    before = sorted(bundle.iterdir())
    with pytest.raises(ExportError, match=words):
        add_drafter(bundle, find_drafter(str(makers.save(case, tmp_path / "d", **changes))))
    assert sorted(bundle.iterdir()) == before


def test_a_deepspec_drafter_that_was_patched_for_another_server_is_still_deepspecs(tmp_path):
    patch = {
        "architectures": ["DFlashDraftModel"],
        "dflash_config": {"mask_token_id": 4, "target_layer_ids": [-1, 1]},
        "partial_rotary_factor": 0.25,
        "attn_output_gate": True,
    }
    patched = find_drafter(str(makers.save("deepspec-dflash", tmp_path / "a", **patch)))
    assert patched.model == find_drafter(str(makers.save("deepspec-dflash", tmp_path / "b"))).model
    assert (patched.model.first_row, patched.entry.architecture) == (0, "dflash")


def test_an_adapted_backbone_is_tapped(bundle, checkpoints, tmp_path):
    add_drafter(bundle, find_drafter(str(makers.save("z-lab", tmp_path / "d"))))
    adapter = save_adapter(checkpoints("plain"), tmp_path / "adapter", "both")
    with Appliance(bundle) as app:
        base = app.chat("Hi", draft_tokens=3, **AR)
    add_adapter(bundle, find_adapter(str(adapter)))
    with Appliance(bundle) as app:
        drafted, plain = (app.chat("Hi", draft_tokens=n, **AR) for n in (3, 0))
    assert drafted.token_ids == plain.token_ids != base.token_ids
    assert drafted.stats.drafts.drafted > 20


def test_a_drafter_is_added_replaced_and_removed_and_the_target_stays(bundle, drafters, tmp_path):
    def export(*words):
        result = CliRunner().invoke(cli, ["export", str(bundle), *map(str, words)])
        assert result.exit_code == 0, result.output
        manifest = open_bundle(bundle, trust_stamps=False).manifest
        there = {name for name in ANY_DRAFTER_FILES if (bundle / name).exists()}
        assert there == manifest.files.keys() - own.keys()
        assert {name: (bundle / name).stat().st_mtime_ns for name in own} == own
        with Appliance(bundle) as app:
            assert app.chat("Hi", draft_tokens=3, **AR).token_ids == plain
        return manifest.drafter and manifest.drafter.architecture

    own = {name: (bundle / name).stat().st_mtime_ns for name in open_bundle(bundle).manifest.files}
    with Appliance(bundle) as app:
        plain = app.chat("Hi", draft_tokens=0, **AR).token_ids
    assert export("--drafter", makers.save("speculators", tmp_path / "a")) == "dspark"
    assert export("--drafter", makers.save("z-lab", tmp_path / "b")) == "dflash"
    assert export("--drafter", drafters()) == "gemma4_assistant"
    assert export("--drafter", tmp_path / "a") == "dspark"
    assert export("--no-drafter") is None


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_released_bundle_gets_taps(tmp_path, monkeypatch, version):
    with tarfile.open(Path(__file__).parents[1] / f"bundle/format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    bundle = min(tmp_path.glob("*/manifest.json")).parent
    if version == 3:
        emulated_gpu.install(monkeypatch)
    with Appliance(bundle, context=256) as app:
        plain = app.chat("Hi", draft_tokens=0, **AR)
    text = open_bundle(bundle).model.text
    sizes = {"vocabulary": text.vocabulary, "width": text.width, "mlp_width": 32, "taps": (-1, 0)}
    sizes |= {"layers": (block_layer("global", 2, 1, 8),), "markov": Markov(rank=8)}
    drafter = FULL_SIZE_DFLASH.model_copy(update=sizes | {"target_layers": None})
    add_drafter(bundle, generated_drafter(drafter))
    with Appliance(bundle, context=256) as app:
        reply = app.chat("Hi", draft_tokens=3, **AR)
    assert reply.token_ids == plain.token_ids
    assert reply.stats.drafts.rounds_with_drafts >= reply.stats.drafts.rounds - 1
