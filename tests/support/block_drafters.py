"""Small block drafters, as their makers' packages saved and ran them.

tests/runner/drafters/makers/record.py made the record. It imports this module in the makers'
environment, so it imports nothing of gemkiln.
"""

import functools
import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORD = Path(__file__).parents[1] / "runner/drafters/makers"
# The target, and the lengths of its prompt and its greedy reply.
TARGET, PROMPT_TOKENS, REPLY_TOKENS = "gemma4-plain", 20, 130
# Rounds start at these positions: within the drafters' window, past it, and on later pages.
ANCHORS = (19, 22, 41, 64, 133)
# Of the vocabulary, every so many logits are kept.
STRIDE = 6


def weight(name, shape, vocabulary=384):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    if name in ("d2t", "t2d"):
        is_kept = np.arange(vocabulary) % 4 != 1
        return is_kept if name == "t2d" else np.flatnonzero(is_kept) - np.arange(shape[0])
    if len(shape) == 1:
        return random.uniform(0.5, 1.5, shape).astype(np.float32)
    spread = 1 if "markov_w1" in name else shape[-1] ** -0.5
    return (spread * random.standard_normal(shape)).astype(np.float32)


@functools.cache
def cases():
    return json.loads((RECORD / "checkpoints.json").read_text())


def save(case, folder, **changes):
    """`changes` replace settings, wherever the layout keeps them."""
    config = json.loads(json.dumps(cases()[case]["config"]))
    for name, value in changes.items():
        nested = (config.get(part) or {} for part in ("dflash_config", "transformer_layer_config"))
        next((part for part in nested if name in part), config)[name] = value
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: weight(name, shape) for name, shape in cases()[case]["tensors"].items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
