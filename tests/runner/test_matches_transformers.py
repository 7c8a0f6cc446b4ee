"""At `full`, runs replayed through transformers in fp32 agree in entropy and argmax."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gemkiln.diagnostics.recording import Recorder
from gemkiln.runner import rows
from gemkiln_export.export import export
from gemkiln_export.generated.tokenizer import MARKER_IDS
from gemkiln_export.reference.replay import recorded_outputs, replay
from gemkiln_export.reference.verdict import distance
from tests.support.small_models import (
    GEOMETRIES,
    canvas_length,
    oracle,
    picture,
    prompt_of,
    window,
)

geometries = pytest.mark.parametrize("geometry", GEOMETRIES)
PICTURES = [picture(64, 48), picture(20, 90, seed=1), picture(400, 3, seed=2)]


@pytest.fixture
def record(bundles):
    def run(geometry, prompt, images=(), chunk_tokens=512, **options):
        options = {"max_steps": 4, "max_tokens": 3 * canvas_length(geometry), "seed": 3} | options
        with Recorder(bundles(geometry), chunk_tokens=chunk_tokens) as recorder:
            recording = recorder.record(prompt, images, **{"image_tokens": 70} | options)
        assert len(recording.steps) == 12
        return recording

    return run


@pytest.fixture
def assert_matches(checkpoints):
    def check(geometry, run):
        assert_near(distance(recorded_outputs(run), replay(oracle(checkpoints(geometry)), run)))

    return check


def assert_near(error):
    assert error.entropy_error.max() <= 0.01, "entropy"
    assert error.same_argmax.mean() >= 0.99, "argmax"
    assert error.state_error.max() <= 1e-3, "states"


@geometries
@pytest.mark.parametrize("past_window", [-7, -1, 0, 1, 1500])
def test_prompts_below_at_and_far_past_the_window(record, assert_matches, geometry, past_window):
    length = window(geometry) + past_window
    run = record(geometry, prompt_of(length))
    assert len(run.prompt_ids) == length
    assert 0.3 < np.mean([step.entropy for step in run.steps]) < 5  # neither flat nor certain
    assert_matches(geometry, run)


@geometries
@pytest.mark.parametrize("chunk_tokens", [1, 7, 64, 100, 4096])
def test_several_pictures_in_any_chunk_size(record, assert_matches, geometry, chunk_tokens):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": prompt_of(90)},
    ]
    assert_matches(geometry, record(geometry, messages, PICTURES, chunk_tokens))


@pytest.mark.parametrize("budget", [140, 280, 560, 1120])
def test_every_image_budget(record, assert_matches, budget):
    assert_matches("ragged", record("ragged", "What?", PICTURES[:1], image_tokens=budget))


def test_a_picture_just_before_a_chunk_edge_and_late_in_a_long_prompt(record, assert_matches):
    lead = prompt_of(16 + 8 * 512 - 10 - 8)
    parts = [{"type": "text", "text": lead}, {"type": "text", "text": "What?"}]
    run = record("plain", [{"role": "user", "content": parts}], PICTURES[:1])
    assert run.prompt_ids.index(MARKER_IDS["<|image|>"]) % 512 == 502
    assert_matches("plain", run)


def test_a_shorter_canvas_and_a_shaped_draw(record, assert_matches):
    options = {"canvas_length": 5, "max_tokens": 15, "temperature": 1.7, "top_k": 9, "top_p": 0.9}
    assert_matches("plain", record("plain", prompt_of(40), entropy_bound=3, **options))


@pytest.mark.parametrize("geometry", ["plain", "ragged", "wide"])
@pytest.mark.parametrize("rule", ["_seen_by_chunk", "_seen_by_canvas"])
@pytest.mark.parametrize("off_by", [-1, 1])
def test_a_window_off_by_one_is_caught(record, assert_matches, monkeypatch, geometry, rule, off_by):
    right = getattr(rows, rule)

    def wrong(*arguments):
        *rest, text = arguments
        return right(*rest, text.model_copy(update={"window": text.window + off_by}))

    monkeypatch.setattr(rows, rule, wrong)
    run = record(geometry, prompt_of(window(geometry) + 1))
    with pytest.raises(AssertionError, match="entropy"):
        assert_matches(geometry, run)


@pytest.mark.parametrize("geometry", ["plain", "ragged", "wide"])
def test_a_causal_image_mask_is_caught(record, assert_matches, monkeypatch, geometry):
    right = rows._seen_by_chunk
    monkeypatch.setattr(
        rows, "_seen_by_chunk", lambda chunk, *rest: right(replace(chunk, images=()), *rest)
    )
    run = record(geometry, "What?", PICTURES[:1])
    with pytest.raises(AssertionError, match="entropy"):
        assert_matches(geometry, run)


def test_router_ties_are_followed_and_other_differences_are_not(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints("plain"), tmp_path / "tied")
    tensors = load_file(source / "model.safetensors")
    for name, weight in tensors.items():
        if name.endswith("router.proj.weight"):
            weight[1:4] = weight[0]
    save_file(tensors, source / "model.safetensors")
    export(str(source), tmp_path / "bundle", "full")
    with Recorder(tmp_path / "bundle") as recorder:
        run = recorder.record(prompt_of(50), max_steps=3, max_tokens=16, seed=0)
    reference = replay(oracle(source), run)
    assert reference.ties_followed > 0
    assert_near(distance(recorded_outputs(run), reference))
    elsewhere = replace(run, encoded_routes=np.full_like(run.encoded_routes, [0, 7]))
    taken = []
    router = oracle(source).model.encoder.language_model.layers[0].experts
    with router.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[1])):
        replay(oracle(source), elsewhere)
    assert (taken[0] != torch.tensor([0, 7])).any(1).float().mean() > 0.5
