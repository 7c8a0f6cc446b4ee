"""The CUDA graphs, through the CUDA runtime, are as near to transformers in fp32 as its bf16 is."""

import json

import numpy as np
import pytest
import torch
from transformers import Gemma4AssistantForCausalLM

from gemkiln.runner import rows
from gemkiln_export.export import export
from gemkiln_export.graphs import cuda_components
from gemkiln_export.reference.verdict import CUDA_FACTOR
from tests.support.scripted import Watched
from tests.support.small_models import picture, prompt_of, window
from tests.support.tools import in_process


@pytest.fixture
def verify(checkpoints, tmp_path):
    """A picture and a prompt past the window, then two canvases or 24 tokens."""

    def run(bundle, geometry, expect=0):
        picture(64, 48).save(image := tmp_path / "picture.png")
        command = ["verify", bundle, "--against", checkpoints(geometry), "--image", image, "--json"]
        options = ["-p", prompt_of(window(geometry) + 20), "--steps", 2, "--tokens", 24]
        return json.loads(in_process(*command, *options, expect=expect).stdout)

    return run


@pytest.mark.parametrize(
    "geometry, precision, drafter",
    [
        ("ragged", "full", None),
        ("wide", "q4", None),
        ("plain", "q8", "centroids"),
        ("gemma4-ragged", "full", "untied"),
    ],
)
def test_a_run_matches_transformers_within_bf16_error(
    any_gpu, bundles, verify, geometry, precision, drafter
):
    report = verify(bundles(geometry, precision, drafter, "cuda"), geometry)
    assert (report["target"], report["faults"]) == ("cuda", [])
    assert report["errors"]["gemkiln"]["first_step_state_error"] > 1e-3  # it did run in bf16


def test_a_window_off_by_one_is_caught(emulated, bundles, verify, monkeypatch):
    right = rows._reach
    monkeypatch.setattr(rows, "_reach", lambda kind, text: right(kind, text) - 1)
    assert verify(bundles("plain", "q8", "centroids", "cuda"), "plain", expect=1)["faults"]


def test_gate_and_up_in_the_wrong_order_are_caught(
    emulated, checkpoints, verify, monkeypatch, tmp_path
):
    right = cuda_components.interleaved
    monkeypatch.setattr(cuda_components, "interleaved", lambda gate, up: right(up, gate))
    export(str(checkpoints("plain")), tmp_path / "wrong", "q4", target="cuda")
    assert verify(tmp_path / "wrong", "plain", expect=1)["faults"]


@pytest.mark.parametrize(
    "geometry, precision, variant",
    [("gemma4-ragged", "full", "untied"), ("plain", "q8", "centroids")],
)
def test_drafts_have_the_assistants_logits_within_bf16_error(
    any_gpu, bundles, drafters, geometry, precision, variant
):
    """The assistant gets the keys and states that the drafter got, so no router can flip."""
    steps = []
    with Watched(bundles(geometry, precision, variant, "cuda"), context=256, slots=1) as app:
        drafter, step = app.runner.speculation.drafter, app.runner.speculation.drafter.step

        def watched(rounds, tokens, states, ahead):
            found = step(rounds, tokens, states, ahead)
            given = as_torch(app.runner._head._table[np.asarray(tokens)]), as_torch(states)
            steps.append((*given, rounds[0].start, seen_by(app, rounds[0]), as_torch(found[1])))
            return found

        drafter.step = watched
        app.chat(
            prompt_of(window(geometry) + 70), mode="autoregressive", draft_tokens=3, max_tokens=8
        )

    def logits_in(dtype):
        model = Gemma4AssistantForCausalLM.from_pretrained(drafters(geometry, variant), dtype=dtype)
        for token, state, position, cached, _ in steps:
            with torch.no_grad():
                yield (
                    model(
                        inputs_embeds=torch.cat([token * len(token[0]) ** 0.5, state], 1)[None].to(
                            dtype
                        ),
                        position_ids=torch.tensor([[position]]),
                        shared_kv_states={
                            k: [t.to(dtype) for t in both] for k, both in cached.items()
                        },
                    )
                    .logits[0]
                    .float()
                )

    due, rounded = (torch.cat([*logits_in(dtype)]) for dtype in (torch.float32, torch.bfloat16))
    ours = torch.cat([step[-1] for step in steps])
    # With centroids, transformers puts the other tokens just under the least, and clusters can tie.
    scored = [logits > logits.min(1, keepdim=True).values for logits in (due, rounded, ours)]
    common = scored[0] & scored[1] & scored[2]
    assert len(steps) >= 6
    assert common.sum() > 0.9 * scored[0].sum()
    assert (ours - due)[common].norm() <= CUDA_FACTOR * (rounded - due)[common].norm()


def as_torch(tensor):
    return torch.from_numpy(np.asarray(tensor, np.float32))


def seen_by(app, round_):
    text, cached = app._bundle.model.text, {}
    for kind, name in (("sliding", "sliding_attention"), ("global", "full_attention")):
        first = max(0, round_.start - text.window) if kind == "sliding" else 0
        slots, places = divmod(np.arange(first, round_.start), 64)
        pages = np.array(round_.sequence.pages(kind))[slots]
        keys, values = (
            as_torch(app.runner._cache.buffers[f"{part}_{text.last_layer(kind)}"])
            for part in ("keys", "values")
        )
        by_token = keys[pages, :, :, places], values[pages, :, places]
        cached[name] = [part.transpose(0, 1)[None] for part in by_token]
    return cached
