import numpy as np
import pytest
import torch

from gemkiln import Appliance, Delta, Step
from tests.support.scripted import Dictated
from tests.support.small_models import oracle


def assert_agree(reply, logits, vocabulary):
    logs = logits.log_softmax(1)
    said = [
        (t, row) for t, row in zip(reply.token_ids, logs, strict=True) if vocabulary.token_bytes(t)
    ]
    assert len(reply.logprobs) >= len(said) - 3 > 8  # the end may be part of a character
    for entry, (token, row) in zip(reply.logprobs, said, strict=False):
        assert bytes(entry.bytes) == vocabulary.token_bytes(token)
        assert entry.logprob == pytest.approx(float(row[token]), abs=2e-3)
        np.testing.assert_allclose(
            [top.logprob for top in entry.top_logprobs], row.topk(3).values, atol=2e-3
        )


def test_left_to_right_they_are_transformers_own_with_or_without_drafts(bundles, checkpoints):
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 20, "seed": 1, "temperature": 2}
    with Appliance(bundles("gemma4-plain", drafter="plain")) as app:
        reply, drafted = (app.chat("Hello", draft_tokens=n, **options) for n in (0, 3))
        assert app.chat("Hello", max_tokens=1).logprobs is None
    assert drafted.logprobs == reply.logprobs
    with torch.no_grad():
        model = oracle(checkpoints("gemma4-plain"))
        states = model.model.language_model(torch.tensor([reply.prompt_ids + reply.token_ids[:-1]]))
        logits = model.lm_head(states[0][0, -20:])
    assert_agree(reply, 30 * torch.tanh(logits / 30), app._prompts.vocabulary)


def test_in_diffusion_they_are_those_of_the_last_step(bundles, checkpoints):
    with Appliance(bundles()) as app:
        *events, reply = app.stream(
            "Hello", logprobs=True, top_logprobs=3, max_tokens=16, max_steps=1, seed=1
        )
    [step] = [event for event in events if isinstance(event, Step)]
    with torch.no_grad():
        inputs = {"input_ids": reply.prompt_ids, "decoder_input_ids": step.canvas}
        logits = oracle(checkpoints())(**{k: torch.tensor([v]) for k, v in inputs.items()}).logits[
            0
        ]
    assert_agree(reply, logits, app._prompts.vocabulary)


@pytest.mark.parametrize("canvas_length", [1, 3, 64])
@pytest.mark.parametrize(
    "said, options, text",
    [
        ("<|channel>thought\nHm<channel|>答案是🦉", {"thinking": True}, "答案是🦉"),
        ("<|channel>thought\n<channel|>a<pad>b", {}, "ab"),
        ("<|channel>thought\nOslo.", {}, "Oslo."),
        ("one EN two END three", {"stop": "END"}, "one EN two "),
        (
            "a<|tool_call>call:f{}<tool_call|>b",
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
            "ab",
        ),
    ],
)
def test_they_spell_the_text_and_come_with_it(bundles, said, options, text, canvas_length):
    with Dictated(bundles(), said) as app:
        *events, reply = app.stream("Hi", logprobs=True, canvas_length=canvas_length, **options)
    deltas = [event for event in events if isinstance(event, Delta)]
    assert reply.text == text
    assert [entry for delta in deltas for entry in delta.logprobs] == reply.logprobs
    for delta in deltas:
        assert (
            bytes(byte for entry in delta.logprobs for byte in entry.bytes).decode() == delta.text
        )
