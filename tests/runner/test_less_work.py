"""What the runner leaves out on the CPU changes no reply."""

import numpy as np
import pytest

from gemkiln import Appliance
from gemkiln.runner.runner import Runner
from tests.support.scripted import Watched

PROMPT = "A prompt that is long enough to have many rows. " * 2


def test_a_prefill_skips_the_last_layer_for_all_rows_but_the_last(bundles, monkeypatch):
    def run():
        with Watched(bundles("plain", "q4")) as app:
            states, backbone = [], app.runner.run_backbone
            app.runner.run_backbone = lambda rows: (states.append(s := backbone(rows)), s)[1]
            reply = app.chat(PROMPT, seed=1, max_steps=2, max_tokens=8, logprobs=True)
        return states[0].hidden, reply.logprobs

    skipped, logprobs = run()
    monkeypatch.setattr(Runner, "skips_unread_rows", False)
    whole, due = run()
    assert logprobs == due
    assert np.flatnonzero((skipped == whole).all(axis=1)).tolist() == [len(whole) - 1]


@pytest.mark.parametrize(
    "options",
    [{}, {"schema": {"type": "string"}}, {"repetition_penalty": 1.5}, {"top_k": 0, "top_p": 0.7}],
    ids=str,
)
def test_screening_keeps_the_reply_and_its_logprobs(bundles, monkeypatch, options):
    def reply():
        with Appliance(bundles("plain", "q4")) as app:
            given = {"mode": "autoregressive", "seed": 3, "max_tokens": 24, "logprobs": True}
            return app.chat(PROMPT, top_logprobs=3, **given, **options)

    screened = reply()
    monkeypatch.setenv("GEMKILN_SHORTCUTS", "none")
    exact = reply()
    assert (screened.token_ids, screened.logprobs) == (exact.token_ids, exact.logprobs)
