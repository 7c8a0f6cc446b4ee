"""What reads a GPU's logits on the host: penalties, and a prompt's log probabilities."""

from gemkiln import Appliance, RawPrompt


def test_a_bias_and_a_scored_prompt(any_gpu):
    options = {"mode": "autoregressive", "temperature": 0, "draft_tokens": 3, "logprobs": True}
    with Appliance("starter", context=256) as app:
        assert app.device == "cuda"
        reply = app.chat("Count from 1 to 4", min_p=0.1, **options)
        banned = app.chat(
            "Count from 1 to 4", logit_bias={reply.token_ids[0]: -100}, max_tokens=1, **options
        )
        whole = RawPrompt(reply.prompt_ids + reply.token_ids, scored=True)
        scores = app.chat(whole, max_tokens=0).prompt_logprobs[len(reply.prompt_ids) - 1 :]
    assert reply.text == "Counting: 1 2 3 4" and reply.stats.drafts.accepted
    assert banned.token_ids != reply.token_ids[:1]
    assert len(scores) == len(reply.token_ids)
    assert min(entry.logprob for entry in scores) > -0.5
