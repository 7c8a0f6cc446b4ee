"""The weights that training starts from, with what an hour is too short to discover.

Numbers start out in order, and each letter like its other spellings. All embeddings share one
direction, which a head needs in order to look at a fixed distance, as these models have no biases.
"""

import math
import string
from collections.abc import Iterable
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from gemkiln_export.starter import stories
from gemkiln_export.starter.phrases import HIGHEST_NUMBER

# Where each head of the first layer looks. Two heads share their keys.
NEIGHBOURS = (-1, -2, 1, -4)
FAST_PAIRS = 8
# A number is its place on each of these dials.
NUMBER_PERIODS = (250, 250, 90, 37, 17, 7.3, 3.1)


@torch.no_grad()
def initialise(model: Any) -> None:
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):
            weight.fill_(0.25)  # attention has no scale of its own, and would start saturated
        elif name.endswith(("post_attention_layernorm.weight", "feedforward_layernorm.weight")):
            weight.fill_(1 if "pre_" in name else 0.3)  # or the layers drown the embedding
        elif weight.ndim > 1 and weight.requires_grad:
            weight.normal_(0, weight.shape[-1] ** -0.5)


@torch.no_grad()
def relate_tokens(table: Tensor, tokenizer: Tokenizer) -> None:
    directions = iter(torch.linalg.qr(torch.randn(table.shape[1], table.shape[1])).Q)

    def relate(text: str, meaning: Tensor, kind: Tensor) -> None:
        [token] = tokenizer.encode(text).ids
        table[token] = 0.75 * meaning + 0.45 * kind + 0.5 * table[token]

    dials = torch.stack([next(directions) for _ in 2 * NUMBER_PERIODS])
    spaced, bare = next(directions), next(directions)
    for number in range(HIGHEST_NUMBER + 1):
        angles = 2 * math.pi * number / torch.tensor(NUMBER_PERIODS)
        meaning = torch.cat([angles.cos(), angles.sin()]) @ dials / len(NUMBER_PERIODS) ** 0.5
        relate(f" {number}", meaning, spaced)
        if number < 10:
            relate(str(number), meaning, bare)
    kinds = [next(directions) for _ in range(3)]
    for letter, meaning in zip(string.ascii_uppercase, directions, strict=False):
        for text, kind in zip((letter, letter.lower(), f" {letter}"), kinds, strict=True):
            relate(text, meaning, kind)


def slot_ids(tokenizer: Tokenizer, words: Iterable[str]) -> list[int]:
    """Each word of a story's slot is one token, with the space before it."""
    return list(tokenizer.encode("".join(f" {word}" for word in words)).ids)


@torch.no_grad()
def relate_story_words(table: Tensor, tokenizer: Tokenizer) -> None:
    """The words of one slot share a direction, and so do those of one kind of hero."""
    size = table.std()
    slots = {slot: torch.randn(table.shape[1]) for cast in stories.CASTS for slot in cast}
    for cast in stories.CASTS:
        kind = torch.randn(table.shape[1]) * (cast in stories.HEROES)
        for slot, words in cast.items():
            ids = slot_ids(tokenizer, words)
            table[ids] = 0.8 * table[ids] + 0.45 * size * (slots[slot] + kind)


@torch.no_grad()
def add_sense_of_place(decoder: Any) -> None:
    table = decoder.embed_tokens.weight
    shared = torch.randn(table.shape[1]).sign() * table.shape[1] ** -0.5
    table.add_(shared).mul_(0.5**0.5)
    attention = decoder.layers[0].self_attn
    frequencies = decoder.rotary_emb.sliding_attention_inv_freq
    keys = [0] * (len(NEIGHBOURS) // attention.num_key_value_groups)
    for projection, distances in ((attention.q_proj, NEIGHBOURS), (attention.k_proj, keys)):
        turned = torch.cat([_turned(frequencies, distance) for distance in distances])
        projection.weight.mul_(0.6).add_(turned[:, None] * shared, alpha=0.5)


def _turned(frequencies: Tensor, distance: int) -> Tensor:
    """A head that lies in the quickly turning pairs, as RoPE leaves it at `distance`."""
    fast = torch.arange(len(frequencies)) < FAST_PAIRS
    angles = frequencies * distance
    return torch.cat([angles.cos() * fast, angles.sin() * fast])
