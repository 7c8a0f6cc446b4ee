"""What the starter is trained on and towards, and going on from an earlier one."""

import json
import shutil
from random import Random

import torch
from transformers import DiffusionGemmaForBlockDiffusion

from gemkiln.store import starter
from gemkiln_export.starter import models, stories
from gemkiln_export.starter.batches import IGNORED, batches
from gemkiln_export.starter.initial import slot_ids
from gemkiln_export.starter.noising import LETTER_IDS, first_input, next_input
from gemkiln_export.starter.targets import canvas_targets, next_token_targets

ANIMALS = torch.tensor(slot_ids(models.TOKENIZER, stories.WORLD["animal"]))
ARTICLES = torch.tensor(slot_ids(models.TOKENIZER, ["a", "A"]))
BATCHES = list(batches(Random(0), 20, 3))


def test_a_word_is_open_only_until_one_of_its_mentions_is_seen():
    open_places = remembered_places = 0
    for batch in BATCHES:
        canvas = batch.canvas
        own = canvas.of("story") & torch.isin(canvas.ids, ANIMALS)
        for shown, choices in ((own, {1}), (~own, {1, len(ANIMALS)})):
            due = canvas_targets(batch, shown)
            assert torch.allclose(due.sum(-1), 1.0 * (canvas.labels != IGNORED))
            assert (due[~canvas.of("story")] % 1 == 0).all()
            counts = (due[own][:, ANIMALS] > 0).sum(-1)
            assert set(counts.tolist()) <= choices
        open_places += (counts > 1).sum()
        remembered_places += (counts == 1).sum()  # from the canvas before
    assert open_places > 10 < remembered_places


def test_left_to_right_only_a_words_first_mention_is_open():
    mentions = []
    for batch in BATCHES:
        labelled = batch.text.labels != IGNORED
        labels, is_open = batch.text.labels[labelled], next_token_targets(batch).amax(-1) < 1
        own = batch.text.of("story")[labelled] & torch.isin(labels, ANIMALS)
        after_a = torch.isin(batch.text.ids[labelled], ARTICLES)
        assert torch.equal(is_open[own], after_a[own])
        mentions += is_open[own].tolist()
    assert mentions.count(True) > 10 < mentions.count(False)


def test_an_answer_sheet_has_noise_only_in_its_gaps_as_read_gives_it():
    torch.manual_seed(0)
    canvas = next(batch.canvas for batch in BATCHES if batch.canvas.of("read").any())
    first = first_input(canvas)
    second = next_input(canvas, first, torch.randn(*first.shape, models.VOCABULARY))
    sheet = canvas.of("read")
    for ids in (first, second):
        assert torch.equal((ids != canvas.ids)[sheet], torch.isin(canvas.ids, LETTER_IDS)[sheet])


def test_going_on_keeps_each_known_words_embedding_wherever_its_id_moves(tmp_path):
    earlier = shutil.copytree(starter.CHECKPOINT, tmp_path / "earlier")
    saved = json.loads((earlier / "tokenizer.json").read_text())
    ids = saved["model"]["vocab"]
    fox, goat, crow = (ids[f"\N{LOWER ONE EIGHTH BLOCK}{word}"] for word in ("fox", "goat", "crow"))
    moved = {fox: goat, goat: fox}
    saved["model"]["vocab"] = {word: moved.get(n, n) for word, n in ids.items() if n != crow}
    (earlier / "tokenizer.json").write_text(json.dumps(saved))
    old = DiffusionGemmaForBlockDiffusion.from_pretrained(earlier, dtype=torch.float32)
    new = models.resumed_target(earlier)
    assert torch.equal(new.lm_head.weight[[fox, goat, 9]], old.lm_head.weight[[goat, fox, 9]])
    assert not torch.equal(new.lm_head.weight[crow], old.lm_head.weight[crow])
    assert torch.equal(new.model.decoder.norm.weight, old.model.decoder.norm.weight)
