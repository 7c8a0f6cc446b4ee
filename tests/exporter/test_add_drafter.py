"""Gemma 4's variants, and exporting a drafter with a target or after it."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from gemkiln import Appliance, ExportError
from gemkiln.bundle.manifest import DRAFTER_FILES, REQUIRED_FILES, VISION_FILES
from gemkiln.store.opening import open_bundle
from gemkiln_export.add_drafter import add_drafter, find_drafter
from gemkiln_export.export import export
from gemkiln_export.generated.checkpoint import generated_drafter
from gemkiln_export.generated.geometry import FULL_SIZE_DRAFTER
from tests.support.small_models import save_drafter
from tests.support.tools import ROOT, in_process

DRAFTING = {"mode": "autoregressive", "draft_tokens": 3, "max_tokens": 8, "seed": 1}


@pytest.fixture
def bundle(bundles, tmp_path):
    return shutil.copytree(bundles("plain", "q4"), tmp_path / "bundle")


@pytest.mark.parametrize(
    "text, fields, cause",
    [
        ({"hidden_size_per_layer_input": 256}, {}, "per-layer embeddings"),
        ({"num_kv_shared_layers": 2}, {}, "layers that share a cache"),
        ({}, {"audio_config": {"hidden_size": 8}}, "an audio tower"),
        ({}, {"model_type": "gemma4_unified"}, "type 'gemma4_unified'"),
        ({}, {"model_type": "gemma4_assistant"}, "give it as --drafter"),
    ],
)
def test_a_variant_that_we_lack_is_refused_by_its_cause(checkpoints, tmp_path, text, fields, cause):
    config = json.loads((checkpoints("gemma4-plain") / "config.json").read_text())
    config["text_config"] |= text
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    with pytest.raises(ExportError, match=cause):
        export(str(tmp_path), tmp_path / "out", "q4")


def test_gemma4s_own_template_brings_no_warning(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints("gemma4-plain"), tmp_path / "source")
    with (source / "chat_template.jinja").open("a") as template:
        template.write("{{- '<|channel>thought\\n<channel|>' -}}")
    assert "Warning" not in in_process("export", source, "-o", tmp_path / "out").stderr
    assert open_bundle(tmp_path / "out").manifest.architecture == "gemma4"


@pytest.mark.parametrize(
    "change, message",
    [
        ({"backbone_hidden_size": 96}, "width is 96, and this model's is 64"),
        ({"text": {"vocab_size": 400}}, "vocabulary is 400, and this model's is 384"),
        ({"text": {"head_dim": 8}}, "head size in sliding layers is 8, and this model's is 16"),
        ({"text": {"global_head_dim": 64}}, "in global layers is 64, and this model's is 32"),
        ({"text": {"num_key_value_heads": 3}}, "key heads in sliding layers is 3, and .* is 2"),
    ],
)
def test_a_drafter_for_another_target_is_refused_with_both_values(
    checkpoints, bundle, tmp_path, change, message
):
    drafter = str(save_drafter("plain", tmp_path / "drafter", **change))
    with pytest.raises(ExportError, match=message):
        export(str(checkpoints()), tmp_path / "new", "q4", drafter=drafter)
    with pytest.raises(ExportError, match=message):
        add_drafter(bundle, find_drafter(drafter))
    assert not (tmp_path / "new").exists()
    assert {path.name for path in bundle.iterdir()} == {
        *REQUIRED_FILES,
        *VISION_FILES,
        "README.md",
        "screen.weights",
        "manifest.json",
    }


def test_a_drafter_needs_each_kind_of_layer_in_its_target(checkpoints, drafters, tmp_path):
    with pytest.raises(ExportError, match="sliding and global, and this model's is global"):
        export(str(checkpoints("global")), tmp_path / "new", "q4", drafter=str(drafters("global")))


def test_a_damaged_token_order_is_refused(bundle, drafters, tmp_path):
    source = shutil.copytree(drafters("plain", "centroids"), tmp_path / "drafter")
    tensors = load_file(source / "model.safetensors")
    tensors["masked_embedding.token_ordering"] = torch.arange(1, 385)
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(ExportError, match="each token once"):
        add_drafter(bundle, find_drafter(str(source)))


def test_adding_a_drafter_rewrites_none_of_the_target(bundle, bundles, drafters):
    before = {name: (bundle / name).stat().st_ctime_ns for name in REQUIRED_FILES}
    told = in_process("export", bundle, "--drafter", drafters()).stderr
    assert "with a drafter" in told
    assert before == {name: (bundle / name).stat().st_ctime_ns for name in REQUIRED_FILES}
    together = open_bundle(bundles("plain", "q4", "plain"))
    assert open_bundle(bundle).manifest.files == together.manifest.files


def test_a_drafter_is_replaced_under_a_running_model_and_when_damaged(bundle, drafters):
    add_drafter(bundle, find_drafter(str(drafters())))
    with Appliance(bundle) as running:
        first = running.chat("Hello", **DRAFTING)
        in_process("export", bundle, "-o", bundle, "--drafter", drafters("plain", "centroids"))
        assert running.chat("Hello", **DRAFTING).token_ids == first.token_ids
    (bundle / DRAFTER_FILES[2]).unlink()
    assert (
        f"gemkiln export {bundle} --drafter"
        in in_process("chat", bundle, "-p", "Hello", expect=1).stderr
    )
    add_drafter(bundle, find_drafter(str(drafters())))
    assert open_bundle(bundle).manifest.drafter.source.name == str(drafters())


@pytest.mark.parametrize("moves", range(5))
def test_a_stop_at_any_move_leaves_a_sound_bundle(bundle, drafters, monkeypatch, moves):
    add_drafter(bundle, find_drafter(str(drafters())))
    allowed = iter(range(moves))

    def move(source, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        os.replace(source, target)  # noqa: PTH105

    monkeypatch.setattr(Path, "replace", move)
    with pytest.raises(KeyboardInterrupt):
        add_drafter(bundle, find_drafter(str(drafters("plain", "centroids"))))
    assert bool(open_bundle(bundle).manifest.drafter) == (moves == 0)


def test_a_bundle_of_format_1_goes_left_to_right_and_takes_a_drafter(tmp_path):
    with tarfile.open(ROOT / "tests/bundle/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with Appliance(tmp_path / "q4") as app:
        plain = app.chat("Hello", **DRAFTING | {"draft_tokens": 0})
    text = open_bundle(tmp_path / "q4").model.text
    sizes = {
        "vocabulary": text.vocabulary,
        "target_width": text.width,
        "width": 32,
        "mlp_width": 32,
    }
    drafter = FULL_SIZE_DRAFTER.model_copy(update=sizes | {"layers": text.layers})
    assert add_drafter(tmp_path / "q4", generated_drafter(drafter)).format_version == 4
    with Appliance(tmp_path / "q4") as app:
        reply = app.chat("Hello", **DRAFTING)
    assert (reply.token_ids, bool(reply.stats.drafts.drafted)) == (plain.token_ids, True)


def test_mistakes_on_the_command_line_name_their_remedy(bundle, checkpoints, drafters, tmp_path):
    def refusal(*arguments, expect=1):
        return in_process("export", *arguments, expect=expect).stderr

    assert f"gemkiln export {bundle} --drafter" in refusal(
        checkpoints(), "-o", bundle, "--drafter", drafters()
    )
    assert "Leave out -o" in refusal(bundle, "-o", tmp_path / "other", "--drafter", drafters())
    assert "must be a 'gemma4_assistant'" in refusal(bundle, "--drafter", checkpoints())
    assert "does not exist" in refusal(bundle, "--drafter", "nowhere")
    assert "has its own drafter" in refusal("starter", "--drafter", drafters())
    assert "neither a folder nor a model" in refusal("mistyped", "--drafter", drafters())
    uneven = save_drafter("plain", tmp_path / "uneven", text={"num_attention_heads": 3})
    assert "no multiple of the key heads" in refusal(bundle, "--drafter", uneven)
    assert "--output" in refusal(checkpoints(), expect=2)
