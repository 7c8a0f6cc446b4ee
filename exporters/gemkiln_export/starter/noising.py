"""The canvases that the starter is shown in training: clean tokens among uniform noise."""

import torch
from torch import Tensor

from gemkiln.chat.prompt.questions import LETTERS
from gemkiln_export.starter.batches import Rows, same
from gemkiln_export.starter.models import TOKENIZER, VOCABULARY

PURE_NOISE_SHARE = 0.25
LETTER_IDS = torch.tensor([TOKENIZER.encode(f" {letter}").ids[0] for letter in LETTERS])


def per_canvas(canvas: Rows) -> Tensor:
    """One uniform number for all positions of each canvas."""
    return torch.rand(canvas.owner.shape).gather(1, canvas.owner)


def first_input(canvas: Rows) -> Tensor:
    """Noise anywhere, or mostly to the right, since a reply tends to settle from its beginning."""
    level = per_canvas(canvas) / (1 - PURE_NOISE_SHARE)
    together = same(canvas.owner, canvas.owner)
    along = together.tril().sum(-1) / together.sum(-1)
    chance = torch.rand(level.shape)
    noisy = chance.where(per_canvas(canvas) < 0.5, 0.85 * (1 - along) + 0.15 * chance) < level
    return _noised(canvas.ids, torch.isin(canvas.ids, LETTER_IDS).where(canvas.of("read"), noisy))


def next_input(canvas: Rows, first: Tensor, logits: Tensor) -> Tensor:
    """What the sampler might make of a step on `first`."""
    shares = logits.softmax(-1)
    entropy = -(shares * logits.log_softmax(-1)).sum(-1)
    unchanged = (per_canvas(canvas) < 0.3) | canvas.of("read")
    others = first.where(unchanged, _own_draws(canvas, shares, entropy))
    return _right_draws(canvas, entropy).where(canvas.of("story"), others)


def _own_draws(canvas: Rows, shares: Tensor, entropy: Tensor) -> Tensor:
    """The model's surer draws among new noise, so that it learns to mend its mistakes."""
    drawn = (shares.cumsum(-1) < torch.rand(*entropy.shape, 1)).sum(-1).clamp(max=VOCABULARY - 1)
    return _noised(drawn, entropy > 10 ** (2.5 * per_canvas(canvas) - 2))


def _right_draws(canvas: Rows, entropy: Tensor) -> Tensor:
    """The target's own tokens, where an entropy bound would accept a draw.

    Another name than the target's is no mistake. If it were marked as one, the model would learn to
    doubt each choice that it had made, and a story would never settle.
    """
    surer = same(canvas.owner, canvas.owner) & (entropy[:, None] < entropy[:, :, None])
    spent = (surer * entropy[:, None]).sum(-1)
    return _noised(canvas.ids, spent > 10 ** (2.5 * per_canvas(canvas) - 1.3))


def _noised(ids: Tensor, where: Tensor) -> Tensor:
    return torch.randint_like(ids, VOCABULARY).where(where, ids)
