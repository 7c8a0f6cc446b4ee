"""A hybrid with a DSpark drafter in DeepSpec's layout: 24 and 4 heads of 256, and blocks of 7."""

import json
import shutil

import pytest
from safetensors.numpy import save_file

from gemkiln import Appliance
from gemkiln_export.add_drafter import add_drafter, find_drafter
from tests.support import block_drafters
from tests.support.scripted import Watched

BLOCK, TOKENS = 7, 48
OPTIONS = {"seed": 5, "max_tokens": TOKENS, "ignore_eos": True, "logprobs": True}
SETTINGS = {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 320}
SETTINGS |= {"block_size": BLOCK, "num_target_layers": 4, "target_layer_ids": [0, 2]}
# From the sizes in the recorded layout to those above: queries, keys, a head and the vocabulary.
SIZES = {144: 24 * 256, 72: 4 * 256, 24: 256, 384: 320}


def with_dspark(bundle, folder):
    layout, source = block_drafters.cases()["deepspec"], folder / "dspark"
    source.mkdir()
    (source / "config.json").write_text(json.dumps(layout["config"] | SETTINGS))
    tensors = {
        name: block_drafters.weight(name, [SIZES.get(size, size) for size in shape])
        for name, shape in layout["tensors"].items()
    }
    save_file(tensors, source / "model.safetensors")
    add_drafter(shutil.copytree(bundle, folder / "bundle"), find_drafter(str(source)))
    return folder / "bundle"


def steered(model, due, right):
    """The drafter runs. Its first `right(position)` drafts are made true, and the rest wrong."""
    speculation, ids = model.runner.speculation, [*due.prompt_ids, *due.token_ids]
    speculation.free_drafters.clear()
    guess = speculation.drafter.guess

    def replaced(rounds):
        [own], start = guess(rounds), rounds[0][0].start
        true = ids[start + 1 :][: len(own.tokens)]
        own.tokens = [token ^ (n >= right(start)) for n, token in enumerate(true)]
        return [own]

    speculation.drafter.guess = replaced
    return model.chat("Go on", draft_tokens=BLOCK, **OPTIONS)


@pytest.mark.parametrize("precision", ["full", "q4"])
def test_the_reply_is_that_of_no_drafter(precision, llama_bundle, tmp_path):
    with Appliance(plain := llama_bundle("hybrid", precision), context=512) as model:
        due = model.chat("Go on", draft_tokens=0, **OPTIONS)
    bundle, rounds = with_dspark(plain, tmp_path), []
    for right in (lambda _: 0, lambda at: at * 5 % 8, lambda _: BLOCK):
        with Watched(bundle, context=512) as model:
            reply = steered(model, due, right)
        assert (reply.token_ids, reply.logprobs) == (due.token_ids, due.logprobs)
        rounds.append(reply.stats.drafts.rounds)
    assert TOKENS == rounds[0] > rounds[1] > rounds[2] == TOKENS // (BLOCK + 1)


def test_rejected_drafts_change_nothing_on_a_gpu(llama_bundle, tmp_path, either_gpu):
    """There a row's last bits depend on its batch's size, so every run drafts whole blocks."""
    bundle = with_dspark(llama_bundle("hybrid", "full", "cuda"), tmp_path)
    with Watched(bundle, "cuda", context=256, slots=1) as model:
        model.runner.speculation.free_drafters.clear()
        due = model.chat("Go on", draft_tokens=BLOCK, **OPTIONS)
        mixed = steered(model, due, lambda at: at * 5 % 8)
        unrejected = steered(model, due, lambda _: BLOCK)
    rounds = [reply.stats.drafts.rounds for reply in (due, mixed, unrejected)]
    assert rounds[0] > rounds[1] > rounds[2] == TOKENS // (BLOCK + 1)
    assert due.token_ids == mixed.token_ids == unrejected.token_ids
