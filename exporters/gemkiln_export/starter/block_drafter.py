"""Trains a tiny DSpark for the starter, and saves it in DeepSpec's layout.

python -m gemkiln_export.starter.block_drafter FOLDER
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import DiffusionGemmaForBlockDiffusion, Qwen3Config
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from gemkiln.store.starter import CHECKPOINT
from gemkiln_export.starter.drafting import exchange_ids
from gemkiln_export.starter.jobs import JOBS, draw_exchange
from gemkiln_export.starter.models import VOCABULARY, WIDTH
from gemkiln_export.starter.optimiser import Optimiser
from gemkiln_export.starter.team import Member, run_team

BLOCK, RANK, TAPS, MASK = 7, 32, (0, 1, 2), 0
SEQUENCES, BLOCKS_A_SEQUENCE = 16, 4
# As in DFlash, a draft counts for less the later it comes, since it needs all before it.
DECAY_DRAFTS = 4
SETTINGS: dict[str, Any] = {
    "architectures": ["Qwen3DSparkModel"],
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "rope_theta": 1000.0,
    "block_size": BLOCK,
    "mask_token_id": MASK,
    "target_layer_ids": TAPS,
    "num_anchors": BLOCKS_A_SEQUENCE,
    "markov_rank": RANK,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}


@dataclass(frozen=True)
class Batch:
    """Padded sequences, whose replies run from `starts` to `ends`."""

    ids: Tensor
    taps: Tensor
    starts: Tensor
    ends: Tensor


class Drafter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = Qwen3Config(**SETTINGS)
        count = config.num_hidden_layers
        self.layers = nn.ModuleList(qwen3.Qwen3DecoderLayer(config, n) for n in range(count))
        self.rotary = qwen3.Qwen3RotaryEmbedding(config)
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.fc = nn.Linear(len(TAPS) * WIDTH, WIDTH, bias=False)
        self.hidden_norm, self.norm = qwen3.Qwen3RMSNorm(WIDTH), qwen3.Qwen3RMSNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.markov_head = nn.ModuleDict(
            {
                "markov_w1": nn.Embedding(VOCABULARY, RANK),
                "markov_w2": nn.Linear(RANK, VOCABULARY, bias=False),
            }
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(WIDTH + RANK, 1)})

    def loss(self, batch: Batch) -> Tensor:
        count, length = batch.ids.shape
        shares = torch.rand(count, BLOCKS_A_SEQUENCE)
        anchors = batch.starts - 1 + (shares * (batch.ends - batch.starts)).long()
        anchors, offsets = anchors.repeat_interleave(BLOCK, 1), torch.arange(BLOCK)
        offsets = offsets.repeat(BLOCKS_A_SEQUENCE)
        places = anchors + offsets
        before, due = (batch.ids.gather(1, (places + n).clamp(max=length - 1)) for n in (0, 1))
        states = self._states(batch.taps.float(), before.where(offsets == 0, MASK), anchors, places)
        previous = self.markov_head["markov_w1"](before)
        logits = self.lm_head(states) + self.markov_head["markov_w2"](previous)
        sureness = self.confidence_head["proj"](torch.cat([states, previous], -1))[..., 0]
        is_right = (logits.argmax(-1) == due).float()
        losses = functional.cross_entropy(logits.mT, due, reduction="none")
        doubts = functional.binary_cross_entropy_with_logits(sureness, is_right, reduction="none")
        weights = (places + 1 < batch.ends) * torch.exp(-offsets / DECAY_DRAFTS)
        return ((losses + 0.2 * doubts) * weights).sum() / weights.sum()

    def _states(self, taps: Tensor, tokens: Tensor, anchors: Tensor, places: Tensor) -> Tensor:
        """A row sees the context before its anchor, and its own block."""
        context, x = self.hidden_norm(self.fc(taps)), self.embed_tokens(tokens)
        count, length, _ = context.shape
        earlier, blocks = torch.arange(length), torch.arange(tokens.shape[1]) // BLOCK
        own_block = (blocks[:, None] == blocks).expand(count, -1, -1)
        seen = torch.cat([earlier < anchors[..., None], own_block], -1)[:, None]
        angles = self.rotary(x, torch.cat([earlier.expand(count, -1), places], 1))
        cosines, sines = (wave[:, None] for wave in angles)

        def heads(rows: Tensor) -> Tensor:
            return rows.reshape(*rows.shape[:-1], -1, SETTINGS["head_dim"]).transpose(1, 2)

        def turned(rows: Tensor, first: int) -> Tensor:
            low, high = rows.chunk(2, -1)
            swapped = torch.cat([-high, low], -1)
            return torch.add(rows * cosines[:, :, first:], swapped * sines[:, :, first:])

        layer: Any
        for layer in self.layers:
            own, normed = layer.self_attn, layer.input_layernorm(x)
            both = torch.cat([context, normed], 1)
            queries = turned(own.q_norm(heads(own.q_proj(normed))), length)
            keys, values = turned(own.k_norm(heads(own.k_proj(both))), 0), heads(own.v_proj(both))
            mixed = functional.scaled_dot_product_attention(queries, keys, values, seen)
            x = x + own.o_proj(mixed.transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        states: Tensor = self.norm(x)
        return states


@torch.no_grad()
def encoded_batches(random: Random, count: int) -> list[Batch]:
    """The target reads each sequence once. Sequences of like length share a batch."""
    target: Any = DiffusionGemmaForBlockDiffusion.from_pretrained(CHECKPOINT, dtype=torch.float32)
    jobs = random.choices([job for job in JOBS if job != "colour"], k=count * SEQUENCES)
    examples = [exchange_ids(draw_exchange(random, job, held_out=False)) for job in jobs]
    examples.sort(key=lambda example: len(example[0]))
    batches = []
    for first in range(0, len(examples), SEQUENCES):
        sequences, starts = zip(*examples[first : first + SEQUENCES], strict=True)
        ids = nn.utils.rnn.pad_sequence([*map(torch.tensor, sequences)], batch_first=True)
        states = target.model.encoder.language_model(ids, output_hidden_states=True).hidden_states
        taps = torch.cat([states[tap + 1] for tap in TAPS], -1).bfloat16()
        bounds = (torch.tensor(places)[:, None] for places in (starts, [*map(len, sequences)]))
        batches.append(Batch(ids, taps, *bounds))
    return batches


def train(folder: Path, updates: int, batch_count: int, seed: int) -> None:
    torch.manual_seed(seed)
    random, drafter = Random(seed), Drafter()
    batches = encoded_batches(random, batch_count)

    def work(member: Member) -> None:
        optimiser, total = Optimiser(drafter, updates, member), 0.0
        for update in range(updates):
            optimiser.step(loss := drafter.loss(random.choice(batches)), update)
            total += loss.item()
            if update % 200 == 199:
                print(f"{update + 1}/{updates}: loss {total / 200:.3f}", flush=True)
                total = 0

    run_team(drafter, 1, work)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SETTINGS, indent=1))
    save_file(drafter.state_dict(), folder / "model.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--updates", type=int, default=1500)
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # attention weights of masked keys are slow otherwise
    train(given.folder, given.updates, given.batches, given.seed)
