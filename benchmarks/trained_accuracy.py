"""Perplexity and divergence of a trained chat model, through gemkiln's own runtime on the CPU.

    python benchmarks/trained_accuracy.py

The text is the language reference that comes with Python. The reference is transformers in fp32.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemkiln import Appliance, RawPrompt
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import Precision
from gemkiln.runner.next_token_head import GREEDY
from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import Rows, States
from gemkiln.scheduler.memory.plan import MemoryPlan
from gemkiln_export.export import export
from gemkiln_export.hub.locate import locate

TOPICS = ("assignment", "execmodel", "function", "exceptions", "objects", "lists")
# Each precision, and the bits of each cache to try with it.
RUNS: dict[Precision, tuple[int | None, ...]] = {
    "full": (None, 8),
    "q8": (None, 8),
    "q4": (None, 8),
    "q4-small": (None,),
}


class KeepingRunner(Runner):
    skips_unread_rows = False
    states: list[Any]

    def run_backbone(self, segments: Sequence[Rows]) -> States:
        states = super().run_backbone(segments)
        self.states.append(states.hidden)
        return states


class Scorer(Appliance):
    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        self._runner = KeepingRunner(bundle, plan, threads)
        return self._runner

    def predict(self, ids: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """After each token: exact log probabilities, and the greedy token of the screened head."""
        self._runner.states = []
        assert not self.chat(RawPrompt(ids), max_tokens=0, draft_tokens=0).stats.cached_tokens
        hidden, head = np.concatenate(self._runner.states), self._runner.next_token
        logits = torch.from_numpy(np.stack(list(head.logits(hidden))))
        parts = np.array_split(hidden, len(hidden) // 16)
        drawn = [head.draw([part], [(GREEDY, range(len(part)))])[0] for part in parts]
        return logits.log_softmax(1), torch.from_numpy(np.concatenate(drawn))


def figures(ids: list[int], logs: torch.Tensor, drawn: torch.Tensor, due: torch.Tensor) -> Any:
    loss = -logs[range(len(ids) - 1), ids[1:]].mean()
    divergence = (due.exp() * (due - logs)).sum(1).mean()
    same, missed = logs.argmax(1) == due.argmax(1), drawn != logs.argmax(1)
    return [float(x) for x in (loss, divergence, same.float().mean(), missed.float().mean())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--texts", type=int, default=4, choices=range(1, len(TOPICS) + 1))
    parser.add_argument("--tokens", type=int, default=512, help="the most of each text")
    given = parser.parse_args()
    folder, _ = locate(given.source)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer.encode(topics[name])[: given.tokens] for name in TOPICS[: given.texts]]
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        due = [oracle(torch.tensor([ids])).logits[0].log_softmax(1) for ids in texts]
    del oracle

    def show(name: str, predictions: Any) -> None:
        rows = zip(texts, predictions, due, strict=True)
        each = [figures(ids, logs, drawn, wanted) for ids, (logs, drawn), wanted in rows]
        loss, divergence, same, missed = np.average(each, 0, [len(ids) for ids in texts])
        cells = f"{np.exp(loss):.2f} | {abs(divergence):.4f} | {same:.1%} | {missed:.2%}"
        print(f"| {name} | {cells} |", flush=True)

    print(f"{sum(map(len, texts)):,} tokens")
    print("| Run | Perplexity | KL divergence, nats | Same best token | Missed by the screen |")
    show("transformers", ((logs, logs.argmax(1)) for logs in due))
    for precision, caches in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            export(str(folder), bundle := Path(scratch, "bundle"), precision)
            for bits in caches:
                with Scorer(bundle, "cpu", context=2 * given.tokens, cache_bits=bits) as model:
                    show(f"`{precision}`" + ", 8-bit cache" * bool(bits), map(model.predict, texts))


if __name__ == "__main__":
    main()
