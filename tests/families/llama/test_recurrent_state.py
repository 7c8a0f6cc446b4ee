"""A hybrid's reply is the same whatever has happened to its recurrent state."""

import pytest

from gemkiln import Appliance, Reply
from gemkiln.bundle.contract import LOGGED_ROWS, RECURRENT
from gemkiln.options import MOST_DRAFTS
from gemkiln.runner.drafters.lookup import LookupDrafter
from gemkiln.runner.runner import Runner
from gemkiln.scheduler.memory.pool_sizes import PoolSizes

OPTIONS = {"seed": 3, "max_tokens": 40, "ignore_eos": True, "logprobs": True}
PROMPTS = [f"Question {n}: " + "why? " * 9 * n for n in range(6)]


@pytest.fixture
def model(llama_bundle):
    with Appliance(llama_bundle("ragged"), context=1024, slots=4, chunk_tokens=32) as opened:
        yield opened


@pytest.fixture(scope="module")
def alone(llama_bundle):
    def reply(prompt):
        with Appliance(llama_bundle("ragged"), context=1024) as cold:
            return bits(cold.chat(prompt, draft_tokens=0, **OPTIONS))

    return reply


def bits(reply):
    return reply.token_ids, reply.logprobs


def together(model):
    streams = [model.stream(prompt, **OPTIONS) for prompt in PROMPTS]
    return [bits(event) for stream in streams for event in stream if isinstance(event, Reply)]


def test_the_log_holds_a_whole_round():
    assert LOGGED_ROWS > MOST_DRAFTS


def test_in_company(model, alone):
    assert together(model) == list(map(alone, PROMPTS))


def test_with_the_least_pool(llama_bundle, alone, monkeypatch):
    monkeypatch.setattr(PoolSizes, "within", lambda sizes, _: sizes.fullest | {RECURRENT: 3})
    with Appliance(llama_bundle("ragged"), context=1024, slots=4) as model:
        assert together(model) == list(map(alone, PROMPTS))
        assert model.load.cache_in_use == 0


@pytest.mark.parametrize("length", range(20, 52, 5))
def test_the_next_turn_resumes_where_it_parts_from_the_last_prompt(length, model, alone):
    """The template drops the empty thought. Some of these prompts end in a very short chunk."""
    messages = [{"role": "user", "content": "a" * length}]
    first = model.chat(messages, **OPTIONS)
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More"}]
    second = model.chat(messages, **OPTIONS)
    assert second.stats.cached_tokens == len(first.prompt_ids) - 6
    assert bits(second) == alone(messages)
    assert bits(model.chat(messages[:1], **OPTIONS)) == bits(first)


@pytest.mark.parametrize("right", [0, 3, MOST_DRAFTS])
def test_rejected_drafts_leave_no_trace(right, model, alone, monkeypatch):
    due, start = alone("Go"), len(model.tokenize("Go"))

    def propose(_, asked):
        [(round_, count)] = asked
        ahead = due[0][round_.start + 1 - start :][:count]
        return [[token if n < right else token ^ 1 for n, token in enumerate(ahead)]]

    monkeypatch.setattr(LookupDrafter, "forecast", lambda _, round_: [0.9] * round_.most_drafts)
    monkeypatch.setattr(LookupDrafter, "propose", propose)
    reply = model.chat("Go", draft_tokens=MOST_DRAFTS, **OPTIONS)
    assert bits(reply) == due
    assert reply.stats.drafts.rounds == -(-40 // (right + 1))


def test_a_batch_that_fails_after_writing_is_run_again(model, alone, monkeypatch):
    due, run, failed = list(map(alone, PROMPTS)), Runner.run, []

    def failing_in_company(runner, segments):
        outcomes = run(runner, segments)
        if len(segments) > 1:
            failed.append(len(segments))
            raise RuntimeError("after every layer has written its state")
        return outcomes

    monkeypatch.setattr(Runner, "run", failing_in_company)
    assert together(model) == due
    assert failed


def test_an_interrupted_prompt_can_be_sent_again(model, alone):
    with model.stream(PROMPTS[-1], **OPTIONS) as stream:
        next(event for event in stream if getattr(event, "done", 0) > 64)
    again = model.chat(PROMPTS[-1], **OPTIONS)
    assert again.stats.cached_tokens > 64
    assert bits(again) == alone(PROMPTS[-1])
