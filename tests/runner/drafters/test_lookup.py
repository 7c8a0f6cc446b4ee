"""Drafts with no drafter: from earlier in the conversation, and from a grammar."""

import json
from dataclasses import replace
from random import Random

import pytest

from gemkiln import Appliance
from gemkiln.runner.drafters.lookup import LONGEST_MATCH, Conversation, longest_match
from gemkiln.runner.segments import Round
from tests.support.scripted import Watched, tokens
from tests.support.small_models import picture, prompt_of

AR = {"mode": "autoregressive"}


class Writing(Watched):
    """The real model, except that its rounds draw the tokens of `text`. No clock has a say."""

    def __init__(self, bundle, **settings):
        super().__init__(bundle, **settings)
        self.runner.speculation.planner.note_batch = lambda *_: None
        run = self.runner.run
        self.runner.run = lambda batch: run(
            [replace(s, redraw=self._redraw(s)) if isinstance(s, Round) else s for s in batch]
        )

    def write(self, prompt, text, **options):
        self.tokens = self.tokenize(prompt) + tokens(text)
        reply = self.chat(prompt, max_tokens=len(tokens(text)), **AR, **options)
        assert reply.text == text
        return reply.stats.drafts

    def _redraw(self, round_):
        return lambda drafts, *_: self.tokens[round_.start + 1 : round_.start + 2 + len(drafts)]


def noise(length, seed):
    return "".join(Random(seed).choices([chr(code) for code in range(48, 123)], k=length))


@pytest.mark.parametrize("alphabet", ["a", "ab", "abcdef", "a\ud800\U0003ffff"], ids=ascii)
def test_the_match_is_the_longest_and_of_those_the_latest(alphabet):
    def shared(text, end):
        lengths = range(1, min(end, LONGEST_MATCH) + 1)
        return max((n for n in lengths if text[:end].endswith(text[-n:])), default=0)

    random = Random(0)
    for _ in range(200):
        text = "".join(random.choices(alphabet, k=random.randint(1, 90)))
        text += text[random.randrange(len(text)) :][: random.choice([0, 9, 80])]
        length, end = max((shared(text, end), end) for end in range(len(text)))
        assert longest_match(text) == (end if length else len(text), length)


def test_a_loop_is_taken_to_go_on_and_a_new_token_gives_no_guess():
    known = Conversation()
    known.extend([9, 1, 2, 3, 1, 2, 3, 1])
    assert [*map(ord, known.guess)] == ([2, 3, 1] * 6)[:16]
    known.extend([7])
    assert not known.guess


def test_a_reply_that_copies_its_prompt_with_edits_takes_few_rounds_from_a_warm_cache_too(bundles):
    text = noise(600, 0)
    edited = text[:200] + "changed" + text[230:400] + text[450:]
    with Writing(bundles()) as app:
        assert not app.has_drafter
        cold, warm = (app.write(text, edited) for _ in range(2))
        assert app.write(text, edited, draft_tokens=0).rounds == len(edited)
        fixed = app.write(text, edited, draft_tokens=3)
    assert cold == warm
    assert cold.rounds + cold.accepted == len(edited)
    assert cold.rounds < len(edited) / 7
    assert len(edited) / 4 <= fixed.rounds < len(edited) / 3


def test_chance_matches_are_hardly_drafted(bundles):
    with Writing(bundles()) as app:
        assert app.write(noise(3000, 1), noise(500, 2)).drafted < 10


def test_a_match_that_keeps_misleading_is_given_up_without_a_draft():
    known, chances = Conversation(), []
    for number in range(100, 120):
        for token in [number, *range(8)]:
            known.extend([token])
        chances.append(known.guess and known.after(0).chance)
    assert chances[1] == 0.75
    assert chances[-1] < 0.1


def test_lookup_takes_over_from_the_drafter_where_it_promises_more(bundles):
    text, asked = noise(300, 0), []
    with Writing(bundles("plain", "q4", "plain")) as app:
        drafter = app.runner.speculation.drafter
        propose = drafter.propose
        drafter.propose = lambda rounds: (asked.append(rounds[0][0].start), propose(rounds))[1]
        drafts = app.write(text, noise(40, 5) + text, draft_tokens=8)
    copying = len(app.tokens) - len(text)
    assert len(asked) > 5
    assert max(asked) < copying + 4
    assert drafts.accepted > 250


@pytest.mark.parametrize("geometry", ["plain", "gemma4-text"])
@pytest.mark.parametrize("shaping", [{"temperature": 0}, {"top_k": 2}, {"presence_penalty": 0.1}])
def test_looked_up_drafts_never_change_a_reply(bundles, geometry, shaping):
    options = AR | shaping | {"max_tokens": 150, "seed": 1, "logprobs": True, "ignore_eos": True}
    if geometry == "plain":
        options |= {"images": [picture(9, 9)] * 2, "image_tokens": 70}
    with Appliance(bundles(geometry, "q4"), threads=1) as app:
        plain, *others = (
            app.chat(prompt_of(300), draft_tokens=n, **options) for n in (0, None, 2, 16)
        )
    assert all((r.token_ids, r.logprobs) == (plain.token_ids, plain.logprobs) for r in others)
    assert others[-1].stats.drafts.drafted > others[-1].stats.drafts.accepted


@pytest.mark.parametrize("mode", [AR, {"max_steps": 1}], ids=["autoregressive", "diffusion"])
@pytest.mark.parametrize("kind", ["schema", "call"])
def test_tokens_that_a_grammar_forces_are_drafts(bundles, mode, kind):
    fields = {"verdict_of_the_jury": {"enum": ["guilty as charged", "innocent of all counts"]}}
    fields |= {"n": {"enum": [1, 2]}, "where": {"const": "Zürich, 東京"}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    schema["additionalProperties"] = False
    tool = {"type": "function", "function": {"name": "report", "parameters": schema}}
    options = (
        {"schema": schema} if kind == "schema" else {"tools": [tool], "tool_choice": "required"}
    )
    options |= mode | {"seed": 3, "max_tokens": 200, "parallel_tool_calls": False}
    with Watched(bundles()) as app:
        speculation = app.runner.speculation
        speculation.planner.note_batch = lambda *_: None
        del speculation.free_drafters[1:]  # the prompt spells the schema, so lookup would do too
        plain, reply = (app.chat("Hi", draft_tokens=n, **options) for n in (0, None))
    assert reply.token_ids == plain.token_ids
    assert "Zürich, 東京" in json.dumps([reply.text, reply.tool_calls], ensure_ascii=False)
    drafts = reply.stats.drafts
    assert drafts.accepted == drafts.drafted > 40
    assert drafts.rounds + drafts.accepted == plain.stats.drafts.rounds
