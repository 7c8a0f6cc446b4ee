"""A drafter changes how soon a reply comes, and never the reply."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import DynamicCache, Gemma4AssistantForCausalLM

from gemkiln import Appliance
from gemkiln.runner.segments import CanvasPass, Round
from gemkiln.store import starter
from gemkiln_export.export import export
from gemkiln_export.starter.score import held_out_cases
from tests.support.scripted import Watched
from tests.support.small_models import oracle, picture, prompt_of, window

AR = {"mode": "autoregressive"}


class Alone(Watched):
    """Its drafter has no rival."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.runner.speculation.free_drafters.clear()


class Guesser:
    """Knows the reply, and is wrong wherever `errs(position)`. It has a cache of its own."""

    def __init__(self, reply, errs):
        self.tokens, self.errs, self.seen = reply.prompt_ids + reply.token_ids, errs, []

    def observe(self, sequence, start, states):
        self.seen += range(start, start + len(states))

    def propose(self, rounds):
        return [
            [self.tokens[at] ^ self.errs(at) for at in range(r.start + 1, r.start + 1 + count)]
            for r, count in rounds
        ]

    def close(self):
        pass


@pytest.mark.parametrize(
    "geometry, variant",
    [
        ("gemma4-plain", "plain"),
        ("gemma4-plain", "centroids"),
        ("gemma4-ragged", "untied"),
        ("gemma4-wide", "plain"),
    ],
)
@pytest.mark.parametrize("past_window", [-4, 1, 2, 200])
def test_a_chain_of_drafts_has_the_logits_of_the_assistants_forward(
    bundles, checkpoints, drafters, geometry, variant, past_window
):
    with Alone(bundles(geometry, drafter=variant)) as app:
        drafter, steps = app.runner.speculation.drafter, []
        step = drafter.step
        drafter.step = lambda *given: (steps.append(found := step(*given)), found)[1]
        prompt = prompt_of(window(geometry) + past_window)
        ids = torch.tensor(
            [app.chat(prompt, temperature=0, draft_tokens=3, max_tokens=4).prompt_ids]
        )
    target = oracle(checkpoints(geometry)).model.language_model
    assistant = Gemma4AssistantForCausalLM.from_pretrained(drafters(geometry, variant))
    with torch.no_grad():
        cache = target(ids[:, :-2], use_cache=True).cache
        before = target(ids[:, -2:-1], cache=cache, return_shared_kv_states=True)
        token, state = ids[:, -1:], before.last_hidden_state
        for drawn, logits, _ in steps[:3]:
            theirs = assistant(
                inputs_embeds=torch.cat([target.embed_tokens(token), state], -1),
                position_ids=torch.tensor([[ids.shape[1] - 1]]),
                shared_kv_states=before.shared_kv_states,
            )
            due = theirs.logits[0].numpy()
            if variant == "centroids":  # transformers puts the other tokens just under the least
                due = np.where(due > due.min(), due, -np.inf)
            np.testing.assert_allclose(logits, due, atol=1e-3)
            token, state = theirs.logits.argmax(-1), theirs.last_hidden_state
            assert drawn.tolist() == [token.item()]
    assert len(steps) >= 3


@pytest.mark.parametrize("geometry, precision", [("plain", "q4"), ("gemma4-wide", "full")])
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "errs, rounds",
    [(lambda _: True, [64]), (lambda _: False, [13]), (lambda at: at % 7 in (0, 3), range(14, 30))],
    ids=["always wrong", "always right", "mixed"],
)
def test_the_text_is_that_of_no_drafter_across_the_window(
    bundles, geometry, precision, temperature, errs, rounds
):
    prompt, options = prompt_of(window(geometry) - 1), AR | {"max_tokens": 64, "seed": 1}
    bundle = bundles(geometry, precision, "plain")
    with Appliance(bundle) as app:
        plain = app.chat(prompt, temperature=temperature, draft_tokens=0, **options)
    with Alone(bundle) as app:
        app.runner.speculation.drafter = guesser = Guesser(plain, errs)
        reply = app.chat(prompt, temperature=temperature, draft_tokens=4, **options)
    assert (reply.token_ids, reply.text) == (plain.token_ids, plain.text)
    drafts = reply.stats.drafts
    assert drafts.rounds in rounds
    assert drafts.rounds + drafts.accepted == 64
    assert guesser.seen == list(range(len(guesser.tokens) - 1))


def test_rejected_drafts_are_rolled_back_while_sliding_pages_are_reused(bundles):
    options = AR | {"max_tokens": 700, "seed": 2}
    with Alone(bundles("plain", "q4", "plain"), slots=1) as app:
        plain = app.chat("Hello", draft_tokens=0, **options)
        app.runner.speculation.drafter = Guesser(plain, lambda at: at % 11 == 0)
        held, run = [], app.runner.run
        app.runner.run = lambda batch: (
            held.append(list(batch[0].sequence.pages("sliding"))),
            run(batch),
        )[1]
        assert app.chat("Hello", draft_tokens=16, **options).token_ids == plain.token_ids
    assert len(plain.token_ids) == 700
    assert held[-1][:8] == [-1] * 8


@pytest.mark.parametrize("settings", [{}, {"cache_bits": 8}], ids=str)
@pytest.mark.parametrize("variant", ["plain", "centroids"])
def test_any_number_of_real_drafts_in_any_company_gives_one_reply(bundles, variant, settings):
    request = AR | {"images": [picture(30, 40)], "image_tokens": 70, "max_tokens": 40, "seed": 3}
    with Alone(bundles("plain", "q4", variant), slots=5, **settings) as app:
        alone = app.chat("Hello", draft_tokens=0, **request)
        app.running.clear()
        streams = [app.stream("Hello", draft_tokens=n, **request) for n in (None, 1, 5, 16)]
        streams.append(app.stream("Another", max_tokens=64, seed=1))
        app.running.set()
        *replies, _ = (list(stream)[-1] for stream in streams)
    assert [reply.token_ids for reply in replies] == [alone.token_ids] * 4
    assert all(reply.stats.drafts.drafted for reply in replies)
    assert any(Counter(map(type, batch)) == {Round: 4, CanvasPass: 1} for batch in app.batches)


def test_drafts_stay_within_the_context(bundles):
    with Appliance(bundles("plain", "q4", "plain"), context=64, slots=1) as app:
        reply = app.chat(prompt_of(60), draft_tokens=16, seed=1, **AR)
    assert (len(reply.token_ids), reply.finish_reason) == (4, "length")


def test_by_default_a_drafter_that_is_always_wrong_is_seldom_asked(bundles):
    options = AR | {"max_tokens": 300, "seed": 2}
    with Alone(bundles("plain", "q4", "plain")) as app:
        app.runner.speculation.planner.note_batch = lambda *_: None  # no clock decides a test
        plain = app.chat("Hello", draft_tokens=0, **options)
        app.runner.speculation.planner._times[1].streak = 0
        app.runner.speculation.drafter = Guesser(plain, lambda _: True)
        reply = app.chat("Hello", **options)
    assert reply.token_ids == plain.token_ids
    assert 2 < reply.stats.drafts.drafted < 30


@pytest.mark.slow
def test_sampled_tokens_with_drafts_have_the_targets_own_distribution(tmp_path):
    export(
        str(starter.CHECKPOINT), tmp_path / "full", "full", drafter=str(starter.DRAFTER_CHECKPOINT)
    )
    shaping, draws = {"temperature": 8, "top_k": 3, "top_p": 1}, 1500
    with Appliance(tmp_path / "full", threads=1) as app:
        replies = [
            app.chat("Count from 3 to 9", seed=seed, max_tokens=3, draft_tokens=2, **AR, **shaping)
            for seed in range(draws)
        ]
    accepted = sum(reply.stats.drafts.accepted for reply in replies[1:])
    assert 0.2 < accepted / sum(reply.stats.drafts.drafted for reply in replies[1:]) < 0.9
    model, prompt = oracle(starter.CHECKPOINT), replies[0].prompt_ids
    chances, ends = {(): 1.0}, set(model.generation_config.eos_token_id)
    for _ in range(3):
        for written in [tokens for tokens in chances if not ends & set(tokens)]:
            with torch.no_grad():
                ids = torch.tensor([[*prompt, *written]])
                state = model.model.encoder.language_model(ids, cache=DynamicCache())[0][0, -1]
                best = (30 * torch.tanh(model.lm_head(state) / 30)).topk(3)
            chance, shares = chances.pop(written), (best.values.double() / 8).softmax(0).tolist()
            chances |= {
                (*written, t): chance * s
                for t, s in zip(best.indices.tolist(), shares, strict=True)
            }
    counts = Counter(tuple(reply.token_ids) for reply in replies)
    assert set(counts) <= set(chances)
    assert sum(draws * chance > 10 for chance in chances.values()) >= 10
    observed, expected = zip(*((counts[t], draws * c) for t, c in chances.items()), strict=True)
    assert stats.chisquare(observed, expected).pvalue > 1e-3


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_starters_drafter_has_an_acceptance_length_above_2(temperature):
    cases = [held_out_cases(job, 8) for job in ("count", "sort", "spell", "greet")]
    rounds = accepted = 0
    with Alone("starter") as app:
        for exchange in (case.exchange for case in itertools.chain(*cases)):
            options = AR | {"temperature": temperature, "seed": 1, "max_tokens": 200}
            plain, reply = (app.chat(exchange.messages, draft_tokens=n, **options) for n in (0, 4))
            assert reply.token_ids == plain.token_ids
            drafts = reply.stats.drafts
            assert drafts.rounds + drafts.accepted == len(reply.token_ids)
            rounds, accepted = rounds + drafts.rounds_with_drafts, accepted + drafts.accepted
    assert 1 + accepted / rounds > 2


@pytest.mark.parametrize("prompt, stop", [("Spell cat", None), ("Count from 1 to 30", " 3")])
def test_drafts_beyond_the_replys_end_do_not_count_as_accepted(prompt, stop):
    with Appliance("starter") as app:
        reply = app.chat(prompt, stop=stop, temperature=0, draft_tokens=16, **AR)
    assert reply.stats.acceptance_length == len(reply.token_ids) / reply.stats.drafts.rounds < 16
