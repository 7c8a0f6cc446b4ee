"""`read` and `fill` against transformers' logits, and their promises about the given text."""

import string

import numpy as np
import pytest
import torch

from gemkiln import Appliance, RequestError
from gemkiln.runner.segments import CanvasPass, Chunk
from gemkiln_export.reference.replay import prompt_inputs
from tests.support.scripted import Scripted, Watched, certain, tokens
from tests.support.small_models import oracle, picture, prompt_of

QUESTIONS = {
    "Is it spam?": ["yes", "no"],
    "About <turn|>?": ["a long label", "答案", "x", "y", "z"],
}
OPENING = "<|channel>thought\n<channel|>"
geometries = pytest.mark.parametrize("geometry", ["plain", "ragged", "wide"])


def segments_of(appliance, kind):
    return [s for batch in appliance.batches for s in batch if isinstance(s, kind)]


@torch.no_grad()
def encoded(model, ids, images):
    return model.model.encoder(**prompt_inputs(model.config, ids, images, 70)).cache


@geometries
@pytest.mark.parametrize("images", [[], [picture(30, 20)]], ids=["text", "picture"])
def test_read_gives_the_references_probabilities_from_one_step(
    bundles, checkpoints, geometry, images
):
    with Watched(bundles(geometry)) as appliance:
        appliance.runner._head._graph = None  # only the labels' rows may be computed
        reading = appliance.read(prompt_of(100), QUESTIONS, images, image_tokens=70, seed=2)
    [canvas] = segments_of(appliance, CanvasPass)
    ids = np.concatenate([chunk.ids for chunk in segments_of(appliance, Chunk)]).tolist()
    assert len(ids) == canvas.start == reading.stats.prompt_tokens
    assert ids.count(*tokens("<turn|>")) == 1
    assert np.delete(canvas.ids, canvas.chosen).tolist() == tokens(f"{OPENING}1. \n2. <turn|>")
    model = oracle(checkpoints(geometry))
    with torch.no_grad():
        logits = model(
            decoder_input_ids=torch.tensor(canvas.ids)[None].long(),
            cache=encoded(model, ids, images),
        ).logits
    for answer, row, (question, labels) in zip(
        reading.answers, canvas.chosen, QUESTIONS.items(), strict=True
    ):
        expected = logits[0, row, tokens(string.ascii_uppercase[: len(labels)])].log_softmax(0)
        assert (answer.question, [*answer.probabilities]) == (question, labels)
        np.testing.assert_allclose(np.log([*answer.probabilities.values()]), expected, atol=2e-3)
        assert answer.label == labels[expected.argmax()]


def test_other_questions_about_a_text_find_it_in_the_cache(bundles):
    with Appliance(bundles("plain", "q4")) as appliance:
        first = appliance.read(prompt_of(1016), QUESTIONS, seed=0)
        assert appliance.read(prompt_of(1016), {"Long?": ["yes", "no"]}).stats.cached_tokens > 1000
        assert appliance.read(prompt_of(1016), QUESTIONS).answers == first.answers


@geometries
def test_fill_matches_the_reference_with_no_signal_at_pinned_positions(
    bundles, checkpoints, geometry
):
    images, model = [picture(30, 20)], oracle(checkpoints(geometry))
    with Appliance(bundles(geometry)) as appliance:
        filling = appliance.fill(
            "One [____] two[_______].", "Go", images, image_tokens=70, max_steps=4, seed=0
        )
    given = np.array(
        [*tokens(f"{OPENING}One"), *[-1] * 4, *tokens(" two"), *[-1] * 7, *tokens(".<turn|>")]
    )
    gaps, cache = given < 0, encoded(model, filling.prompt_ids, images)

    def worst_error(signalled):
        def silence(_module, inputs):
            return inputs[0], inputs[1] * torch.tensor(signalled)[:, None]

        logits, worst = None, 0
        with (
            torch.no_grad(),
            model.model.decoder.self_conditioning.register_forward_pre_hook(silence),
        ):
            for step in filling.steps:
                canvas = torch.tensor([step.canvas])
                logits = model(
                    decoder_input_ids=canvas, cache=cache, self_conditioning_logits=logits
                ).logits
                logits = logits / step.temperature
                entropy = torch.distributions.Categorical(logits=logits[0]).entropy().numpy()
                differing = np.not_equal(logits[0].argmax(1).numpy(), step.draft)
                worst = max(worst, (abs(entropy - step.entropy) + differing)[gaps].max())
        return worst

    assert worst_error(gaps) < 0.01 < worst_error(np.ones_like(gaps))
    assert len(filling.steps) == filling.stats.steps == 4
    for step in filling.steps:
        for field in (step.canvas, step.draft):
            np.testing.assert_array_equal(np.array(field)[~gaps], given[~gaps])
        assert np.array(step.accepted)[~gaps].all()


@pytest.mark.parametrize(
    "text, written, whole, gaps",
    [
        ("It is [____], [__]!", " redab", "It is red, ab!", ["red", "ab"]),
        ("[___] <turn|> [_x]", "答", "答 <turn|> [_x]", ["答"]),
        (["[___] ", "=", 2, 3], "4<turn|> 56", "[___] =4 56", ["4", " 56"]),
    ],
)
def test_the_given_text_comes_back_as_it_was(bundles, text, written, whole, gaps):
    with Scripted(bundles(), lambda _: certain(tokens(written))) as appliance:
        filling = appliance.fill(text)
    assert (filling.text, filling.gaps, filling.stats.steps) == (whole, gaps, 2)
    assert filling.steps[0].canvas.count(*tokens("<turn|>")) == 1


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda a: a.read("x", {}), "as a dict"),
        (lambda a: a.read("x", {"Q": "yes"}), "2 to 26 labels"),
        (lambda a: a.read("x", {"Q": ["yes"]}), "2 to 26 labels"),
        (lambda a: a.read("x", {"Q": ["a", 2]}), "labels in words"),
        (lambda a: a.read("x", {"Q": ["a", "a"]}), "a label twice"),
        (lambda a: a.read("x", {str(n): ["a", "b"] for n in range(300)}), "one canvas holds 1,024"),
        (lambda a: a.read(None, QUESTIONS), "must be a string"),
        (lambda a: a.read("x", QUESTIONS, max_tokens=3), "no option 'max_tokens'"),
        (lambda a: a.fill("whole"), r"no gap.*\[___\]"),
        (lambda a: a.fill(["a", 0]), "holds 0"),
        (lambda a: a.fill(7), "holds 7"),
        (lambda a: a.fill(["a", 10**12]), "one canvas holds 1,024"),
        (lambda a: a.fill("a[_]", stop="x"), "no option 'stop'"),
    ],
)
def test_a_bad_request_is_named(bundles, call, message):
    with Scripted(bundles(), None) as appliance, pytest.raises(RequestError, match=message):
        call(appliance)
