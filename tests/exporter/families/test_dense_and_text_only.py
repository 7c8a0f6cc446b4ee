"""Gemma 4 without experts, and checkpoints without a vision tower."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gemkiln import Appliance, ExportError, RequestError
from gemkiln.diagnostics.recording import Recorder
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import export
from gemkiln_export.families.gemma.config import describe
from gemkiln_export.plan import bundle_size
from gemkiln_export.reference.replay import prompt_inputs, recorded_outputs, replay
from gemkiln_export.reference.verdict import distance
from tests.support.real_width import config_of
from tests.support.small_models import DENSE, oracle, picture, prompt_of, window
from tests.support.tools import in_process

GREEDY = {"temperature": 0, "max_tokens": 24, "image_tokens": 70}


def pictures_for(geometry):
    return [] if geometry == "gemma4-text" else [picture(64, 48)]


def state_error(bundle, checkpoint, geometry):
    with Recorder(bundle, chunk_tokens=50, context=512, slots=1) as recorder:
        prompt = prompt_of(window(geometry) + 30)
        run = recorder.record(prompt, pictures_for(geometry), seed=1, **GREEDY)
    return distance(recorded_outputs(run), replay(oracle(checkpoint), run)).state_error


@pytest.mark.parametrize("geometry", DENSE)
def test_the_text_is_that_of_transformers_with_and_without_drafts(bundles, checkpoints, geometry):
    bundle, images = bundles(geometry, drafter="plain"), pictures_for(geometry)
    assert state_error(bundle, checkpoints(geometry), geometry).max() <= 1e-3
    with Appliance(bundle) as app:
        plain, drafted = (app.chat("Hi", images, draft_tokens=n, **GREEDY) for n in (0, 3))
    model = oracle(checkpoints(geometry))
    with torch.no_grad():
        inputs = prompt_inputs(model.config, plain.prompt_ids, images, 70)
        theirs = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    assert plain.token_ids == drafted.token_ids == theirs[0, len(plain.prompt_ids) :].tolist()
    assert drafted.stats.drafts.drafted


@pytest.mark.parametrize("geometry", DENSE)
def test_they_run_on_a_gpu(bundles, checkpoints, either_gpu, geometry):
    bundle = bundles(geometry, "full", "plain", "cuda")
    assert np.mean(state_error(bundle, checkpoints(geometry), geometry)) <= 0.05
    with Appliance(bundle, context=512, slots=1) as app:
        assert app.device == "cuda"
        assert app.chat("Hi", draft_tokens=2, **GREEDY).stats.drafts.drafted


@pytest.mark.parametrize("geometry", DENSE)
def test_they_verify_at_q4(bundles, checkpoints, geometry):
    arguments = (bundles(geometry, "q4"), "--against", checkpoints(geometry), "--tokens", 40)
    assert "Verified" in in_process("verify", *arguments).stderr


def without_tower(source, folder, *, keep_config):
    shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    save_file({n: w for n, w in weights.items() if "vision" not in n}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    if not keep_config:
        (folder / "config.json").write_text(json.dumps(config | {"vision_config": None}))
    return folder


@pytest.mark.parametrize("geometry", ["plain", "gemma4-plain"])
@pytest.mark.parametrize("keep_config", [True, False])
def test_a_checkpoint_without_its_tower_writes_the_same_text_and_refuses_pictures(
    bundles, checkpoints, tmp_path, geometry, keep_config
):
    source = without_tower(checkpoints(geometry), tmp_path / "source", keep_config=keep_config)
    said = in_process("export", source, "-o", tmp_path / "out", "--precision", "full").stderr
    assert "text only" in said or not keep_config
    assert not [name for name in open_bundle(tmp_path / "out").manifest.files if "vision" in name]
    with Appliance(tmp_path / "out") as app, Appliance(bundles(geometry)) as whole:
        assert (app.has_vision, whole.has_vision) == (False, True)
        ours, theirs = (each.chat("Hi", seed=3, max_tokens=16) for each in (app, whole))
        assert ours.token_ids == theirs.token_ids
        with pytest.raises(RequestError, match=r"no vision tower.*picture 1") as refusal:
            app.chat("What is this?", [picture(9, 9)])
        assert refusal.value.code == "no_vision"
        assert app.attach(b"Some notes", "notes.txt").text == "Some notes"
    short = ("--canvases", 1, "--steps", 1, "--tokens", 4)
    assert "Verified" in in_process("verify", tmp_path / "out", "--against", source, *short).stderr


def test_a_tower_with_a_part_missing_is_still_incomplete(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints(), tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    del weights["model.encoder.embed_vision.embedding_projection.weight"]
    save_file(weights, source / "model.safetensors")
    with pytest.raises(ExportError, match=r"lacks the tensor .*embed_vision"):
        export(str(source), tmp_path / "out", "q4")


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_31b_is_planned_whole(target, tmp_path):
    config_of("gemma4-31b").save_pretrained(tmp_path)
    model = describe(tmp_path, {}, {})
    assert (len(model.text.layers), model.text.experts, model.text.mlp_width) == (60, 0, 21504)
    assert bundle_size(model, "full", target) / 1e9 == pytest.approx(62.5, abs=0.1)
