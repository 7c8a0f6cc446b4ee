"""What our quantiser costs a trained model, beside plain rounding and after each release format.

Every MLP matrix of a Llama-style model is quantised and decoded again. All else stays in fp32.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemkiln_export.reference.rounding import round_to_nearest
from gemkiln_export.weights.packing import BLOCK
from gemkiln_export.weights.quantize import Floats, importance_after, quantize, quantize_int4

WINDOW = 512

# From a matrix, and the weight of the norm before it if there is one, to what it decodes as.
RoundTrip = Callable[[Tensor, Tensor | None], Tensor]


def ours(bits: int, weight: Tensor, norm: Tensor | None, steps: Tensor | None = None) -> Tensor:
    stated = None if steps is None else steps.float().flatten().numpy()
    codes, scales = quantize(_blocks(weight), bits, _importance(weight, norm), stated)
    return torch.from_numpy(codes * scales).T.reshape(weight.shape)


our_int4, our_int8 = partial(ours, 4), partial(ours, 8)


def searched_int4(weight: Tensor, norm: Tensor | None) -> Tensor:
    """Our search for scales, with no regard for a grid that the weights already lie on."""
    codes, scales = quantize_int4(_blocks(weight), _importance(weight, norm))
    return torch.from_numpy(codes * scales).T.reshape(weight.shape)


def _blocks(weight: Tensor) -> Floats:
    return weight.reshape(-1, BLOCK).T.contiguous().numpy()


def _importance(weight: Tensor, norm: Tensor | None) -> Floats | None:
    if norm is None:
        return None
    return _blocks(torch.from_numpy(importance_after(norm.numpy())).expand_as(weight))


def nearest_of_16(weight: Tensor, norm: Tensor | None) -> Tensor:
    """Better plain rounding: a block's largest weight becomes -8, so all codes serve."""
    blocks = weight.reshape(-1, BLOCK)
    scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    return ((blocks / scales).nan_to_num().round().clamp(-8, 7) * scales).reshape(weight.shape)


def released(preset: str, then: RoundTrip = lambda weight, _: weight) -> RoundTrip:
    settings = preset_name_to_scheme(preset, ["Linear"]).weights

    def round_trip(weight: Tensor, norm: Tensor | None) -> Tensor:
        groups = weight.unflatten(1, (-1, settings.group_size or weight.shape[1]))
        overall = generate_gparam(weight.min(), weight.max()) if settings.group_size else None
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), settings, overall)
        decoded = fake_quantize(weight, scale, zero, settings, global_scale=overall)
        return then(decoded.bfloat16().float(), norm)

    return round_trip


def int4_release(weight: Tensor) -> tuple[Tensor, Tensor]:
    """What compressed-tensors decodes it as, and its scales. Both are in bf16, like the model."""
    settings = preset_name_to_scheme("W4A16", ["Linear"]).weights
    settings.group_size, weight = BLOCK, weight.bfloat16()
    groups = weight.unflatten(1, (-1, BLOCK))
    scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), settings)
    return fake_quantize(weight, scale, zero, settings).float(), scale


def with_its_scales(weight: Tensor, norm: Tensor | None) -> Tensor:
    decoded, scales = int4_release(weight)
    return our_int4(decoded, norm, scales)


ROUND_TRIPS: dict[str, RoundTrip] = {
    "Unquantised": lambda weight, _: weight,
    "int4, nearest of 15 levels": lambda weight, _: round_to_nearest(weight, 4),
    "int4, nearest of 16 levels": nearest_of_16,
    "int4, gemkiln": our_int4,
    "int8, gemkiln": our_int8,
    "int4 release": lambda weight, _: int4_release(weight)[0],
    "int4 release, codes kept": with_its_scales,
    "int4 release in bf16, grid recognised": lambda w, norm: our_int4(int4_release(w)[0], norm),
    "int4 release, searched again": lambda w, norm: searched_int4(int4_release(w)[0], norm),
    "FP8": released("FP8_DYNAMIC"),
    "FP8, then int4": released("FP8_DYNAMIC", our_int4),
    "NVFP4": released("NVFP4"),
    "NVFP4, then int4": released("NVFP4", our_int4),
    "NVFP4, then int8": released("NVFP4", our_int8),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument(
        "--windows", type=int, default=12, help=f"of {WINDOW} tokens, evenly spread"
    )
    given = parser.parse_args()
    text = given.text.read_text() if given.text else "\n".join(dict.fromkeys(topics.values()))
    tokenizer: Any = AutoTokenizer.from_pretrained(given.model)
    windows = torch.tensor(tokenizer.encode(text, verbose=False)).unfold(0, WINDOW, WINDOW)
    windows = windows[:: max(1, len(windows) // given.windows)][: given.windows]
    model: Any = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    matrices = [
        (linear.weight, linear.weight.clone(), norm)
        for layer in model.model.layers
        for linear, norm in (
            (layer.mlp.gate_proj, layer.post_attention_layernorm.weight.data),
            (layer.mlp.up_proj, layer.post_attention_layernorm.weight.data),
            (layer.mlp.down_proj, None),
        )
    ]
    print("| Weights | Weight error | Perplexity | Divergence, nats |\n|---|---|---|---|")
    references: dict[int, Tensor] = {}
    for name, round_trip in ROUND_TRIPS.items():
        error = size = loss = divergence = 0.0
        for weight, original, norm in matrices:
            weight.copy_(round_trip(original, norm))
            error += float((weight - original).square().sum())
            size += float(original.square().sum())
        for index, ids in enumerate(windows):
            logs = model(ids[None, :-1]).logits[0].log_softmax(-1)
            reference = references.setdefault(index, logs)
            loss += float(torch.nn.functional.nll_loss(logs, ids[1:])) / len(windows)
            divergence += float((reference.exp() * (reference - logs)).sum(-1).mean()) / len(
                windows
            )
        figures = f"{math.sqrt(error / size):.2%} | {math.exp(loss):.2f} | {divergence:.4f}"
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
