"""Left-to-right decoding, on DiffusionGemma's encoder and on Gemma 4."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from gemkiln import Appliance, Delta, GemkilnError, Progress, Reply, RequestError
from gemkiln.diagnostics.recording import Recorder
from gemkiln.runner import rows
from gemkiln.runner.segments import CanvasPass, Round
from gemkiln_export.reference.replay import prompt_inputs, recorded_outputs, replay
from gemkiln_export.reference.verdict import distance
from tests.support.scripted import Watched
from tests.support.small_models import GEOMETRIES, oracle, picture, prompt_of, window

GEMMA4S = [f"gemma4-{geometry}" for geometry in GEOMETRIES]
PICTURES = [picture(64, 48), picture(20, 90, seed=1)]
AR = {"mode": "autoregressive"}


@pytest.fixture
def error_of(bundles, checkpoints):
    def measure(geometry, prompt, images=()):
        with Recorder(bundles(geometry), chunk_tokens=50) as recorder:
            run = recorder.record(prompt, images, image_tokens=70, max_tokens=40, seed=1, **AR)
        return distance(recorded_outputs(run), replay(oracle(checkpoints(geometry)), run))

    return measure


@pytest.mark.parametrize("geometry", [*GEOMETRIES, *GEMMA4S])
@pytest.mark.parametrize(
    "past_window, images", [(-3, ()), (150, PICTURES)], ids=["text", "pictures"]
)
def test_each_round_matches_transformers(error_of, geometry, past_window, images):
    error = error_of(geometry, prompt_of(window(geometry) + past_window), images)
    assert len(error.state_error) == 40
    assert error.state_error.max() <= 1e-3
    assert error.entropy_error.max() <= 0.01
    assert error.same_argmax.all()


@pytest.mark.parametrize("geometry", ["plain", "gemma4-plain"])
def test_the_other_models_picture_mask_would_be_noticed(error_of, monkeypatch, geometry):
    seen = rows._seen_by_chunk

    def swapped(chunk, kind, text):
        return seen(
            chunk, kind, text.model_copy(update={"windowed_images": not text.windowed_images})
        )

    monkeypatch.setattr(rows, "_seen_by_chunk", swapped)
    assert error_of(geometry, "Look", PICTURES).state_error.max() > 1e-2


@pytest.mark.parametrize("geometry", GEMMA4S)
@pytest.mark.parametrize("images", [(), PICTURES], ids=["text", "pictures"])
def test_gemma4s_greedy_text_and_logits_are_those_of_generate(
    bundles, checkpoints, geometry, images
):
    with Watched(bundles(geometry)) as app:
        logits, draw = [], app.runner.next_token.draw
        app.runner.next_token.draw = lambda *given: (logits.append(found := draw(*given)), found)[1]
        prompt = prompt_of(window(geometry) - 2)
        greedy = {"temperature": 0, "max_tokens": 48, "draft_tokens": 0}
        reply = app.chat(prompt, images, image_tokens=70, **greedy)
    model = oracle(checkpoints(geometry))
    theirs = model.generate(
        **prompt_inputs(model.config, reply.prompt_ids, images, 70),
        max_new_tokens=48,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert reply.token_ids == theirs.sequences[0, len(reply.prompt_ids) :].tolist()
    assert len(set(reply.token_ids)) > 3
    ours = np.stack([row for found in logits for row in found[1](slice(None))])
    np.testing.assert_allclose(ours, torch.cat(theirs.logits), atol=2e-3)


@pytest.fixture
def app(bundles):
    with Watched(bundles("plain", "q4"), context=128) as appliance:
        yield appliance


def test_the_events_are_progress_deltas_and_the_reply(app):
    *events, reply = app.stream("Hello", max_tokens=30, seed=1, **AR)
    assert {type(event) for event in events} == {Progress, Delta}
    last = [event for event in events if isinstance(event, Progress)][-1]
    assert last.done == last.total == len(reply.prompt_ids)
    assert "".join(event.text for event in events if isinstance(event, Delta)) == reply.text
    stats = reply.stats
    assert (len(reply.token_ids), stats.drafts.rounds, stats.steps) == (30, 30, 0)
    assert (reply.finish_reason, stats.acceptance_length) == ("length", None)
    assert 0 < stats.prefill_seconds < stats.first_text_seconds < stats.seconds
    assert reply.describe().startswith("30 tokens, 30 rounds, ")


def test_the_defaults_are_gemma4s_and_each_can_be_turned_off(app):
    app.chat("Hello", max_tokens=1, seed=5, **AR)
    usual = app.batches[-1][0].draw_settings
    assert (usual.temperature, usual.top_k, usual.top_p) == (1, 64, 0.95)
    app.chat("Hello", max_tokens=1, seed=5, temperature=0, top_k=0, top_p=1, **AR)
    assert app.batches[-1][0].draw_settings == replace(usual, temperature=0, top_k=0, top_p=1)


def test_a_seed_gives_one_reply_with_a_cached_prompt_and_in_company(app):
    alone = app.chat(prompt_of(64), max_tokens=30, seed=1, **AR)
    app.running.clear()
    streams = [
        app.stream(prompt_of(64), max_tokens=30, seed=1, **AR),
        app.stream(prompt_of(64), max_tokens=30, seed=2, **AR),
        app.stream(prompt_of(64), max_tokens=30, seed=1),
    ]
    app.running.set()
    same, other, denoised = (list(stream)[-1] for stream in streams)
    assert same.token_ids == alone.token_ids != other.token_ids
    assert (same.stats.cached_tokens, denoised.stats.cached_tokens) == (63, 64)
    assert any({Round, CanvasPass} <= set(map(type, batch)) for batch in app.batches)


@pytest.mark.parametrize("prompt_tokens", [100, 127])
def test_a_reply_ends_with_the_context(app, prompt_tokens):
    reply = app.chat(prompt_of(prompt_tokens), seed=1, **AR)
    assert (len(reply.token_ids), reply.finish_reason) == (128 - prompt_tokens, "length")


def test_nan_fails_that_request_alone(app):
    run = app.runner.run_backbone

    def poisoned(batch):
        states = run(batch)
        if len(batch[0].ids) == 1:
            states.hidden[0] = np.nan
        return states

    app.runner.run_backbone = poisoned
    with pytest.raises(GemkilnError, match="not numbers"):
        app.chat("Hello", max_tokens=5, **AR)
    app.runner.run_backbone = run
    assert isinstance(app.chat("Hello", max_tokens=5, **AR), Reply)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"mode": "fast"}, "'diffusion' or 'autoregressive'"),
        (AR | {"max_steps": 3}, "max_steps is for denoising"),
        (AR | {"draft_tokens": 17}, "less than or equal to 16"),
        ({"draft_tokens": 2}, "needs mode='autoregressive'"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(app, options, message):
    with pytest.raises(RequestError, match=message):
        app.stream("Hello", **options)


def test_gemma4_refuses_whatever_needs_a_canvas(bundles):
    with Appliance(bundles("gemma4-plain")) as app:
        assert (app.modes, app.has_drafter) == (("autoregressive",), False)
        with pytest.raises(RequestError, match="cannot denoise"):
            app.chat("Hello", mode="diffusion")
        with pytest.raises(RequestError, match="read works on a canvas"):
            app.read("Hello", {"Is it?": ["yes", "no"]})
        with pytest.raises(RequestError, match="fill works on a canvas"):
            app.fill("a [_] c")


def test_a_loaded_model_does_not_go_back_to_its_files(bundles, tmp_path):
    with Appliance(bundles()) as app:
        due = app.chat("Hello", max_tokens=9, seed=1, **AR).token_ids
    with Appliance(shutil.copytree(bundles(), tmp_path / "removed")) as app:
        shutil.rmtree(tmp_path / "removed")
        assert app.chat("Hello", max_tokens=9, seed=1, **AR).token_ids == due
