import numpy as np
import pytest
import torch
from scipy import stats
from transformers.models.diffusion_gemma import generation_diffusion_gemma as reference

from gemkiln import Appliance, Delta, GemkilnError, Progress, Reply, RequestError, Step
from gemkiln.decoding.canvas import accept
from gemkiln.runner import noise
from gemkiln.runner.segments import CanvasPass, Chunk, Samples
from tests.support.scripted import Scripted, certain, saying, tokens
from tests.support.small_models import picture, prompt_of

A, B = tokens("a" * 16), tokens("b" * 16)


def steps_of(events):
    return [event for event in events if isinstance(event, Step)]


@pytest.mark.parametrize("bound", [0.01, 0.1, 2.0])
def test_acceptance_is_the_references(bound):
    torch.manual_seed(0)
    logits = torch.randn(1, 256, 20) * torch.rand(1, 256, 1) * 60
    sampler = reference.EntropyBoundSampler(reference.EntropyBoundSamplerConfig(bound), 256, 20, 48)
    sampler.accept_canvas(torch.zeros(1, 256), torch.ones(1, 256), logits, 1)
    accepted = accept(torch.distributions.Categorical(logits=logits).entropy()[0].numpy(), bound)
    assert 1 < accepted.sum() < 256
    assert accepted.tolist() == sampler.accepted_token_mask[0].tolist()


@pytest.mark.parametrize("max_steps", [None, 5])
def test_the_schedule_is_the_references_and_an_unsettled_canvas_is_flagged(bundles, max_steps):
    with Scripted(bundles(), lambda _: certain(A, entropy=0.0051)) as appliance:
        *events, reply = appliance.stream("Hi", max_tokens=16, max_steps=max_steps, temperature=0.5)
    total = max_steps or 48
    schedule = reference.LinearTemperatureScheduleLogitsProcessor(0.4, 0.8, total)
    expected = [1 / schedule(None, 1.0, cur_step=left) for left in range(total, 0, -1)]
    assert [step.temperature for step in steps_of(events)] == pytest.approx(expected)
    draws = [s.wanted.draw_temperature for s in appliance.segments if isinstance(s, CanvasPass)]
    assert draws == pytest.approx([temperature / 2 for temperature in expected])
    assert [(canvas.steps, canvas.settled) for canvas in reply.stats.canvases] == [(total, False)]
    assert "did not settle" in reply.describe()


def test_a_model_that_changes_its_mind_gives_its_later_canvas_after_step_3(bundles):
    answers = iter([A, B, B, A])
    with Scripted(bundles(), lambda _: certain(next(answers))) as appliance:
        reply = appliance.chat("Hi", max_tokens=16)
    assert reply.text == "b" * 16
    assert [(canvas.steps, canvas.settled) for canvas in reply.stats.canvases] == [(3, True)]


def test_accepted_positions_take_the_draw_and_all_others_are_renoised(bundles):
    sure = iter([slice(0, 8), slice(8, 16), slice(0, 8), slice(0, 8)])

    def script(_):
        entropy = np.full(16, 3, np.float32)
        entropy[next(sure)] = 0.0142  # seven of these stay within the bound of 0.1
        return Samples(np.array(A, np.int32), np.array(B, np.int32), entropy, np.zeros((16, 1)))

    with Scripted(bundles(), script) as appliance:
        *events, reply = appliance.stream("Hi", max_tokens=16, max_steps=4, seed=0)
    first, second, third, fourth = steps_of(events)
    assert first.accepted == [True] * 8 + [False] * 8
    assert second.canvas[:8] == third.canvas[8:] == B[:8]
    assert len({*first.canvas, *second.canvas[8:], *third.canvas[:8], *fourth.canvas[8:]}) > 32
    assert reply.token_ids == A


def test_noise_is_uniform_and_unrelated_across_positions_steps_and_seeds():
    base = noise.random_tokens(7, 1, range(40_000), 10)
    for other in (
        noise.random_tokens(7, 1, range(1, 40_001), 10),
        noise.random_tokens(7, 2, range(40_000), 10),
        noise.random_tokens(8, 1, range(40_000), 10),
    ):
        assert stats.chisquare(np.bincount(10 * base + other, minlength=100)).pvalue > 1e-3


def test_a_long_reply_runs_to_its_end_and_commits_each_canvas(bundles):
    text = "0123456789" * 70
    with saying(bundles(), text) as appliance:
        events = list(appliance.stream("Hi", canvas_length=256))
    reply = events[-1]
    assert (reply.text, reply.finish_reason) == (text, "stop")
    assert reply.token_ids == tokens(text + "<turn|>")
    assert [step.canvas_index for step in steps_of(events)] == [0, 0, 1, 1, 2, 2]
    encoded = [s.ids for s in appliance.segments if isinstance(s, Chunk)]
    assert np.concatenate(encoded).tolist() == reply.prompt_ids + reply.token_ids[:512]


@pytest.mark.parametrize("limit", [1, 255, 256, 257])
def test_max_tokens_is_exact_and_never_splits_a_character(bundles, limit):
    with saying(bundles(), "答" * 200) as appliance:
        *events, reply = appliance.stream("Hi", canvas_length=256, max_tokens=limit)
    assert (len(reply.token_ids), reply.finish_reason) == (limit, "length")
    assert reply.text == "答" * (limit // 3)
    assert "".join(event.text for event in events if isinstance(event, Delta)) == reply.text


def test_a_reply_is_bounded_by_the_context(bundles):
    with Appliance(bundles(), context=2048) as appliance:
        for length in (1793, 2047):
            reply = appliance.chat(prompt_of(length), max_steps=1, canvas_length=256)
            assert (len(reply.token_ids), reply.finish_reason) == (2048 - length, "length")
        with pytest.raises(RequestError, match=r"2,049 tokens.*2,048"):
            appliance.chat(prompt_of(2049))
        assert len(appliance.chat("Hi", max_tokens=3).token_ids) == 3


def test_a_stream_is_progress_then_steps_and_deltas_then_the_reply(bundles):
    with Appliance(bundles(), chunk_tokens=50) as appliance:
        options = {"image_tokens": 70, "max_tokens": 20, "max_steps": 2, "seed": 1}
        events = list(appliance.stream(prompt_of(60), [picture(9, 9)], **options))
        whole = appliance.chat(prompt_of(60), [picture(9, 9)], **options)
    assert [type(event) for event in events[-7:]] == [Step, Step, Delta] * 2 + [Reply]
    assert events[:-7] == [
        Progress(stage="prefill", done=0, total=126),
        Progress(stage="images", done=0, total=1),
        Progress(stage="prefill", done=72, total=126),
        Progress(stage="prefill", done=122, total=126),
        Progress(stage="prefill", done=126, total=126),
    ]
    assert (events[-1].text, events[-1].token_ids) == (whole.text, whole.token_ids)


def test_nan_fails_that_request_and_the_next_is_clean(bundles):
    answers = iter([certain(A, entropy=np.nan), certain(B), certain(B)])
    with Scripted(bundles(), lambda _: next(answers)) as appliance:
        with pytest.raises(GemkilnError, match="not numbers"):
            appliance.chat("Hi")
        assert appliance.chat("Hi", max_tokens=2).text == "bb"


@pytest.mark.parametrize("blank", ["<turn|>", "<|channel>thought\n<channel|> <eos>"])
@pytest.mark.parametrize("second, text", [("Hello<turn|>", "Hello"), ("<turn|>", "")])
def test_a_blank_reply_is_tried_once_more_with_other_noise(bundles, caplog, blank, second, text):
    def attempt():
        answers = iter([blank, blank, second, second])
        with Scripted(bundles(), lambda _: certain((tokens(next(answers)) + A)[:16])) as appliance:
            return list(appliance.stream("Hi", seed=4)), appliance.segments[1:]

    (*events, reply), passes = attempt()
    steps = steps_of(events)
    assert [(step.step, step.retry) for step in steps] == [
        (1, False),
        (2, False),
        (1, True),
        (2, True),
    ]
    assert steps[0].canvas != steps[2].canvas
    assert not set(passes[0].wanted.counters) & set(passes[2].wanted.counters)
    assert steps_of(attempt()[0]) == steps
    assert (reply.text, reply.stats.retries, reply.stats.steps) == (text, 1, 4)
    assert "".join(event.text for event in events if isinstance(event, Delta)) == text
    assert ("said nothing" in reply.describe()) == ("reply is empty" in caplog.text) == (not text)


def test_a_later_canvas_may_begin_with_the_end(bundles):
    with saying(bundles(), "a" * 16) as appliance:
        reply = appliance.chat("Hi")
    assert (reply.text, reply.stats.retries, len(reply.stats.canvases)) == ("a" * 16, 0, 2)
