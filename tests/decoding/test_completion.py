"""Raw prompts, and the log probabilities of their tokens."""

import numpy as np
import pytest
import torch

from gemkiln import Appliance, ContextError, Delta, RawPrompt, RequestError
from gemkiln_export.generated.tokenizer import MARKER_IDS
from tests.support.scripted import tokens
from tests.support.small_models import oracle

START, END = MARKER_IDS["<bos>"], MARKER_IDS["<eos>"]
TEXT = "The night tram to the harbour leaves at ten past each hour, except on Sundays."


@pytest.fixture(scope="module")
def app(bundles):
    with Appliance(bundles("gemma4-plain"), context=128, chunk_tokens=30) as appliance:
        yield appliance


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_log_probabilities_are_transformers_even_after_the_same_prompt(
    app, checkpoints, max_tokens
):
    app.chat(RawPrompt(TEXT), max_tokens=1)
    reply = app.chat(
        RawPrompt(TEXT, scored=True), max_tokens=max_tokens, logprobs=True, top_logprobs=2, seed=1
    )
    assert (len(reply.token_ids), reply.finish_reason) == (max_tokens, "length")
    ids = torch.tensor([reply.prompt_ids + reply.token_ids])
    with torch.no_grad():
        logs = oracle(checkpoints("gemma4-plain"))(ids).logits[0, :-1].log_softmax(-1)
    entries = reply.prompt_logprobs + reply.logprobs
    np.testing.assert_allclose(
        [e.logprob for e in entries], logs.gather(1, ids.T[1:])[:, 0], atol=5e-3
    )
    best = [[other.logprob for other in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(best, logs.topk(2).values, atol=5e-3)


def test_text_and_its_ids_give_one_reply_with_no_template(bundles):
    with Appliance(bundles()) as app:
        reply = app.chat(RawPrompt("Once"), max_tokens=8, seed=1)
        again = app.chat(RawPrompt(reply.prompt_ids), max_tokens=8, seed=1)
    assert reply.prompt_ids == [START, *tokens("Once")]
    assert (again.token_ids, reply.stats.steps, reply.prompt_logprobs) == (reply.token_ids, 0, None)


def test_tokenize_gives_what_the_model_would_read(app):
    assert app.tokenize(RawPrompt("<bos>a<eos>")) == [START, *tokens("a"), END]
    assert app.tokenize(RawPrompt("a", add_start=False)) == tokens("a")
    assert app.tokenize("Hello") == app.chat("Hello", max_tokens=1).prompt_ids


def test_the_end_token_has_its_entry_streamed_and_whole(app):
    *events, reply = app.stream(RawPrompt(""), logprobs=True, logit_bias={END: 100})
    streamed = [entry for e in events if isinstance(e, Delta) for entry in e.logprobs]
    assert [entry.token for entry in streamed] == ["<eos>"]
    assert (reply.text, reply.logprobs, reply.finish_reason) == ("", streamed, "stop")


def test_many_prompts_are_scored_at_once_as_each_is_alone(app):
    prompts = [RawPrompt(TEXT[:end], scored=True) for end in (70, 70, 40)]
    together = app.chat_many(prompts, progress=False, max_tokens=0)
    alone = app.chat(prompts[0], max_tokens=0).prompt_logprobs
    assert [reply.prompt_logprobs for reply in together] == [alone, alone, alone[:40]]


def test_a_schema_holds(app):
    assert app.chat(RawPrompt("It is"), schema={"type": "boolean"}).text in ("true", "false")


def test_a_prompt_may_fill_the_context_if_it_is_only_scored(app):
    prompt = RawPrompt([30] * 128, scored=True)
    assert len(app.chat(prompt, max_tokens=0).prompt_logprobs) == 127
    with pytest.raises(ContextError):
        app.chat(prompt, max_tokens=1)


@pytest.mark.parametrize(
    "content, options, param",
    [
        ([], {}, "prompt"),
        ([10**6], {}, "prompt"),
        (None, {}, "prompt"),
        ("a", {"thinking": True}, "thinking"),
        ("a", {"mode": "diffusion"}, "mode"),
        ("a", {"images": [b"x"]}, "images"),
    ],
)
def test_what_a_raw_prompt_cannot_have_is_refused(app, content, options, param):
    with pytest.raises(RequestError) as refusal:
        app.chat(RawPrompt(content), **options)
    assert refusal.value.param == param
