"""What a LoRA adapter costs on the CPU, in layers of the published widths with generated weights.

The vocabulary is small, so nearly all of the time is the layers'. Bundles take turns, and each
figure is the best of its rounds.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gemkiln import Appliance
from gemkiln.bundle.manifest import GENERATED, Source
from gemkiln.bundle.model import Model
from gemkiln_export.adapters.checkpoint import Adapter, Update
from gemkiln_export.adapters.config import LoraConfig
from gemkiln_export.add_adapter import adapter_size, add_adapter
from gemkiln_export.checkpoint.inventory import Tensor
from gemkiln_export.export import write_bundle
from gemkiln_export.families.gemma.family import DIFFUSION_NAMES
from gemkiln_export.generated.checkpoint import GeneratedTensors, generated_checkpoint
from gemkiln_export.generated.geometry import FULL_SIZE
from gemkiln_export.plan import plan_bundle

LINEARS = (".self_attn.", ".mlp.")
ADAPTERS = {"Attention and dense MLPs": LINEARS, "Those and the experts": (*LINEARS, ".experts.")}
REQUESTS: list[dict[str, Any]] = [
    {"max_steps": 4, "max_tokens": 1, "confidence_threshold": 0},
    {"mode": "autoregressive", "max_tokens": 32, "draft_tokens": 0, "ignore_eos": True},
]


def generated_adapter(model: Model, parts: tuple[str, ...], rank: int) -> Adapter:
    """For both the encoder and the decoder."""
    tensors, names = GeneratedTensors(), DIFFUSION_NAMES
    regions = plan_bundle(generated_checkpoint(model), "q4").regions
    shapes = {tensor.name: tensor.shape for region in regions for tensor in region.sources}

    def factor(name: str, *shape: int) -> Tensor:
        return Tensor(tensors, name, tensors.find(name, shape).shape, is_bf16=True)

    def updates() -> Iterator[Update]:
        for name, shape in shapes.items():
            if len(shape) > 1 and name.startswith(names.text) and any(p in name for p in parts):
                ranks = rank * math.prod(shape[:-2])
                for target in (name, name.replace(names.text, names.encoder)):
                    a, b = (
                        factor(f"{target}.A", ranks, shape[-1]),
                        factor(f"{target}.B", shape[-2], ranks),
                    )
                    yield Update(target, a, b, rank, scale=0.1)

    return Adapter(Source(name=GENERATED), Path(), LoraConfig(), tuple(updates()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder for the bundles, to use them again")
    given = parser.parse_args()
    text = FULL_SIZE.text.model_copy(
        update={"layers": FULL_SIZE.text.layers[-2:], "vocabulary": 512}
    )
    model = FULL_SIZE.model_copy(update={"text": text, "vision": None})
    with ExitStack() as stack:
        folder = given.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not (base := folder / "base").exists():
            write_bundle(generated_checkpoint(model), base, "q4")
        for name, parts in ADAPTERS.items():
            if not (folder / name).exists():
                add_adapter(base, generated_adapter(model, parts, given.rank), None, folder / name)
        apps = {
            name: stack.enter_context(Appliance(folder / name, context=1024, slots=1))
            for name in ("base", *ADAPTERS)
        }
        best = {name: [math.inf] * len(REQUESTS) for name in apps}
        for _ in range(given.rounds):
            for index, request in enumerate(REQUESTS):
                for name, app in apps.items():
                    start = time.perf_counter()
                    app.chat("Hello", seed=0, **request)
                    best[name][index] = min(best[name][index], time.perf_counter() - start)
    print(
        "| Adapter on | Denoising | Left to right | Added to the 26B's bundle |\n|---|---|---|---|"
    )
    for name, parts in ADAPTERS.items():
        ratios = [
            f"{ours / plain:.2f}×" for ours, plain in zip(best[name], best["base"], strict=True)
        ]
        whole = generated_adapter(FULL_SIZE, parts, given.rank)
        size = adapter_size(whole, FULL_SIZE, "q4", "cpu")
        print(f"| {name} | {' | '.join(ratios)} | {size / 1e9:.2f} GB |")


if __name__ == "__main__":
    main()
