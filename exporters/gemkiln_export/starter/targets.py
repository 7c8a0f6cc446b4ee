"""The distributions that the starter is trained towards.

Where nothing that the model sees decides a word of a story, or a sentence's wording, the target is
all choices alike. The one that was drawn is right only on average, and its noise drowns the other
lessons.
"""

import torch
from torch import Tensor

from gemkiln_export.starter import stories
from gemkiln_export.starter.batches import HIDDEN, IGNORED, Batch, Rows, same
from gemkiln_export.starter.initial import slot_ids
from gemkiln_export.starter.models import GLOBAL, TOKENIZER, VOCABULARY


def _spreads() -> Tensor:
    """[whether it is open, token, target]"""
    decided, undecided = torch.eye(VOCABULARY), torch.eye(VOCABULARY)
    for words in (words for cast in stories.CASTS for words in cast.values()):
        ids = torch.tensor(slot_ids(TOKENIZER, words))
        undecided[ids] = decided[ids].mean(0)
    return torch.stack([decided, undecided])


SPREADS = _spreads()
IS_CHOICE = SPREADS[1].diagonal() < 1
# An answer to a question is one token in a long example, and so is a word that must agree with
# another of its own canvas. At the weight of other tokens, they are learned far more slowly.
ANSWER_WEIGHT, ECHO_WEIGHT = 3, 5


def canvas_targets(batch: Batch, shown: Tensor) -> Tensor:
    """`shown` marks the positions that were clean in an input. Padding's targets are zero."""
    canvas, text = batch.canvas, batch.text
    seen = batch.canvas_masks[GLOBAL][:, 0] > HIDDEN / 2
    together = seen[..., text.ids.shape[1] :] & same(canvas.sentence, canvas.sentence)
    is_worded = (together & (shown & (canvas.rivals != canvas.ids))[:, None]).any(-1)
    told = seen & torch.cat([text.labels != IGNORED, shown], 1)[:, None]
    words = torch.cat([text.ids, canvas.ids], 1)
    return _targets(canvas, canvas.ids.where(is_worded, canvas.rivals), words, told)


def canvas_weights(canvas: Rows, shown: Tensor) -> Tensor:
    twins = same(canvas.owner, canvas.owner) & same(canvas.ids, canvas.ids)
    echoes = IS_CHOICE[canvas.ids] & ~shown & (twins & shown[:, None]).any(-1)
    weights = torch.where(canvas.of("story") & echoes, ECHO_WEIGHT, 1)
    return weights.where(~canvas.of("read"), ANSWER_WEIGHT)


def next_token_targets(batch: Batch) -> Tensor:
    """A row for each labelled position of the text."""
    text = batch.text
    labelled = text.labels != IGNORED
    told = (batch.text_masks[GLOBAL][:, 0] > HIDDEN / 2) & labelled[:, None]
    return _targets(text, text.rivals, text.ids, told)[labelled]


def _targets(rows: Rows, rivals: Tensor, words: Tensor, told: Tensor) -> Tensor:
    """`told` marks the `words` of its own story that each position sees."""

    def spread(labels: Tensor) -> Tensor:
        is_open = rows.of("story") & ~(told & same(labels, words)).any(-1)
        return SPREADS[is_open.long(), labels.clamp(min=0)]

    return (spread(rows.labels) + spread(rivals)) / 2 * (rows.labels != IGNORED)[..., None]
