"""Penalties, logit_bias, min_p and ignore_eos."""

import json
import shutil
import tarfile
from collections import Counter

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as theirs

from gemkiln import Appliance, RawPrompt, RequestError
from gemkiln.decoding.penalties import Penalties
from gemkiln.options import Options
from gemkiln.runner.segments import DrawSettings
from gemkiln_export.export import export
from gemkiln_export.generated.tokenizer import MARKER_IDS
from tests.support import emulated_gpu
from tests.support.scripted import saying, tokens
from tests.support.small_models import oracle
from tests.support.tools import ROOT

AR = {"mode": "autoregressive", "max_tokens": 24, "seed": 3}
ALL = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.3, "min_p": 0.02}


@pytest.fixture(scope="module")
def app(bundles):
    with Appliance(bundles("plain", "q4", "plain")) as appliance:
        yield appliance


@pytest.mark.parametrize("top_k, top_p, min_p", [(0, 1, 0.05), (40, 0.8, 0), (64, 0.95, 0.2)])
def test_the_distribution_is_that_of_transformers_processors(top_k, top_p, min_p):
    logits = np.random.default_rng(top_k).normal(0, 2, 3000).astype(np.float32)
    order = np.argsort(-logits).tolist()
    prompt, reply, bias = (
        [*order[:9:2], order[-1], order[0]],
        order[1:3] * 2,
        {order[4]: -1.5, 7: 6},
    )
    options = Options(repetition_penalty=1.3, min_p=min_p, logit_bias=bias)
    ours = Penalties(options, DrawSettings(0, 0.7, top_k, top_p), prompt)
    ours.note(reply[:1])
    kept, weights = ours.candidates(ours.adjusted(logits, reply[1:]))
    processors = theirs.LogitsProcessorList(
        [
            theirs.SequenceBiasLogitsProcessor({(t,): float(b) for t, b in bias.items()}),
            theirs.RepetitionPenaltyLogitsProcessor(1.3),
            theirs.TemperatureLogitsWarper(0.7),
            theirs.TopKLogitsWarper(top_k or 3000),
            theirs.TopPLogitsWarper(top_p),
            theirs.MinPLogitsWarper(min_p),
        ]
    )
    due = processors(torch.tensor([prompt + reply]), torch.tensor(logits)[None])[0].softmax(0)
    assert kept.tolist() == due.nonzero()[:, 0].tolist()
    np.testing.assert_allclose(weights / weights.sum(), due[kept], rtol=1e-4)


def test_openais_penalties_count_the_reply_alone():
    options = Options(frequency_penalty=0.5, presence_penalty=0.25)
    penalties = Penalties(options, DrawSettings(0, 1, 0, 1), [0, 1])
    penalties.note([1, 2, 2])
    assert penalties.adjusted(np.zeros(4, np.float32), [2]).tolist() == [0, -0.75, -1.75, 0]


def test_greedy_text_is_that_of_generate(bundles, checkpoints):
    with Appliance(bundles("gemma4-plain")) as app:
        plain = app.chat("Hello", temperature=0, max_tokens=24)
        reply = app.chat("Hello", temperature=0, max_tokens=24, repetition_penalty=3)
    due = oracle(checkpoints("gemma4-plain")).generate(
        torch.tensor([reply.prompt_ids]), max_new_tokens=24, do_sample=False, repetition_penalty=3.0
    )
    assert due[0, len(reply.prompt_ids) :].tolist() == reply.token_ids != plain.token_ids


@pytest.mark.parametrize("more", [{}, {"top_k": 0, "top_p": 0.7}, {"schema": {"type": "array"}}])
def test_a_bias_of_nothing_draws_what_the_graph_draws(app, more):
    plain = app.chat("Hello", **AR, **more)
    assert app.chat("Hello", logit_bias={"30": 0}, **AR, **more).token_ids == plain.token_ids


def test_drafts_never_change_a_reply(app):
    few = dict.fromkeys(tokens("abc"), 40)
    alone = app.chat("Hello", draft_tokens=0, logit_bias=few, **AR, **ALL)
    assert app.chat("Hello", draft_tokens=4, logit_bias=few, **AR, **ALL).text == alone.text
    assert set(alone.text) == set("abc")


def test_an_accepted_draft_is_counted_for_the_next():
    penalties = Penalties(Options(presence_penalty=2), DrawSettings(0, 0, 0, 1), [3])
    rows = [np.array([3, 2.5, 2, 0], np.float32)] * 4
    assert penalties.draw([0, 1, 0], rows, None) == [0, 1, 2]


def test_a_bias_bans_a_token(app):
    commonest = Counter(app.chat("Hello", **AR).token_ids).most_common(1)[0][0]
    assert commonest not in app.chat("Hello", logit_bias={commonest: -100}, **AR).token_ids


@pytest.mark.parametrize("version", [1, 2, 3])
def test_released_bundles_take_a_bias_and_score_a_prompt(tmp_path, monkeypatch, version):
    with tarfile.open(ROOT / f"tests/bundle/format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    if version == 3:
        emulated_gpu.install(monkeypatch)
    with Appliance(next(tmp_path.glob("*/manifest.json")).parent, context=128) as app:
        reply = app.chat(RawPrompt([30, 31, 32], scored=True), max_tokens=2, logit_bias={40: 100})
    assert (reply.token_ids, len(reply.prompt_logprobs)) == ([40, 40], 2)


def test_ignore_eos_goes_on_in_both_modes(app, bundles):
    ending = AR | {"logit_bias": {MARKER_IDS["<eos>"]: 100}}
    assert app.chat("Hello", **ending).token_ids == [MARKER_IDS["<eos>"]]
    assert len(app.chat("Hello", ignore_eos=True, **ending).token_ids) == 24
    with saying(bundles(), "Yes<turn|> and") as scripted:
        reply = scripted.chat("Hello", ignore_eos=True, max_tokens=40)
    assert (reply.text, len(reply.token_ids), reply.finish_reason) == ("Yes and", 40, "length")


@pytest.mark.parametrize(
    "options, param",
    [
        ({"min_p": 0.1}, "min_p"),
        (AR | {"logit_bias": {10**6: 1}}, "logit_bias"),
        (AR | {"logit_bias": {"red": 1}}, "logit_bias"),
        (AR | {"repetition_penalty": 0}, "repetition_penalty"),
        ({"ignore_eos": True, "schema": {}}, "ignore_eos"),
    ],
)
def test_what_cannot_apply_is_refused(app, options, param):
    with pytest.raises(RequestError) as refusal:
        app.stream("Hello", **options)
    assert refusal.value.param == param


def test_values_that_ask_for_nothing_pass_while_denoising(bundles):
    with saying(bundles(), "Yes") as app:
        assert app.chat("Hi", min_p=0, repetition_penalty=1, logit_bias={}).text == "Yes"


def test_a_fine_tune_that_lists_one_end_token_stops_at_the_turns_end(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints(), tmp_path / "tuned")
    for file in (source / "generation_config.json", source / "config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token_id": 1}))
    export(str(source), tmp_path / "bundle", "full")
    for end in ("<turn|>", "<|tool_response>"):
        with saying(tmp_path / "bundle", f"Yes{end}invented") as app:
            reply = app.chat("Hello", max_tokens=40)
        assert (reply.text, reply.finish_reason) == ("Yes", "stop")
