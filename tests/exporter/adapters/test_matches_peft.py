"""A bundle with an adapter computes what PEFT computes with that adapter unmerged."""

import json

import numpy as np
import onnx_ir as ir
import pytest
import torch

from gemkiln import Appliance
from gemkiln.diagnostics.recording import Recorder
from gemkiln_export.reference.replay import recorded_outputs, replay
from gemkiln_export.reference.verdict import distance
from tests.support import emulated_gpu
from tests.support.adapters import save_adapter, unmerged
from tests.support.small_models import oracle, picture, prompt_of
from tests.support.tools import in_process


def record(bundle, **options):
    with Recorder(bundle, chunk_tokens=32) as recorder:
        pictures = [picture(20, 14)] if recorder.has_vision else []
        return recorder.record(
            prompt_of(40), pictures, image_tokens=70, max_tokens=24, seed=3, **options
        )


@pytest.mark.parametrize(
    "kind, geometry, options",
    [
        *(
            (kind, "plain", {"max_steps": 2})
            for kind in ("encoder", "decoder", "both", "some", "tower", "experts", "one stack each")
        ),
        ("everything", "ragged", {"max_steps": 2}),
        ("both", "plain", {"mode": "autoregressive"}),
        ("everything", "gemma4-plain", {}),
        ("linears", "gemma4-text", {}),
    ],
)
def test_at_full_a_run_is_pefts(adapted, adapters, checkpoints, kind, geometry, options):
    run, base = record(adapted(kind, geometry), **options), checkpoints(geometry)
    error, untuned = (
        distance(recorded_outputs(run), replay(model, run))
        for model in (unmerged(base, adapters(kind, geometry)), oracle(base))
    )
    assert error.entropy_error.max() <= 0.01
    assert error.same_argmax.mean() >= 0.99
    assert error.state_error.max() <= 1e-3
    assert untuned.state_error.mean() > 0.02


def verify(bundle, checkpoint, adapter, expect=0):
    command = ["verify", bundle, "--against", checkpoint, "--adapter", adapter, "--json"]
    done = in_process(*command, "--steps", 2, "--tokens", 24, expect=expect)
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "kind, geometry, precision, any_target",
    [
        ("everything", "plain", "full", "cpu"),
        ("everything", "plain", "q8", "emulated"),
        pytest.param("everything", "plain", "q4", "cpu", marks=pytest.mark.slow),
        pytest.param("one stack each", "ragged", "full", "emulated", marks=pytest.mark.slow),
        pytest.param("everything", "gemma4-plain", "q4", "emulated", marks=pytest.mark.slow),
        pytest.param("everything", "plain", "q8", "real_gpu", marks=pytest.mark.gpu),
        pytest.param("everything", "gemma4-plain", "q4", "real_gpu", marks=pytest.mark.gpu),
    ],
    indirect=["any_target"],
)
def test_verify_passes_the_right_adapter_and_fails_another(
    adapted, adapters, checkpoints, tmp_path, kind, geometry, precision, any_target
):
    bundle, base = adapted(kind, geometry, precision, any_target), checkpoints(geometry)
    assert verify(bundle, base, adapters(kind, geometry))["faults"] == []
    other = save_adapter(base, tmp_path / "other", kind, seed=1)
    assert verify(bundle, base, other, expect=1)["faults"]


@pytest.mark.parametrize("precision", ["q4", "full"])
def test_cuda_experts_are_the_bundles_own_plus_pefts_update(
    adapted, adapters, checkpoints, precision
):
    """A replay at q4 is too noisy to show a small update, so the matrices are compared."""
    bundle = adapted("one stack each", "plain", precision, "cuda")
    before, after = (
        [node for node in ir.load(bundle / name).graph if node.op_type.endswith("MoE")]
        for name in ("backbone.onnx", "adapted_backbone.onnx")
    )
    model = unmerged(checkpoints("plain"), adapters("one stack each")).model
    with torch.no_grad():
        layer = model.decoder.layers[0]
        down = (
            layer.experts.get_delta_weight("default") * layer.router.per_expert_scale[:, None, None]
        )
        gate_up = model.encoder.language_model.layers[1].experts.get_delta_weight("default")
    changed = [node for node in after if "coder.gate_up" in str(node) or "coder.down" in str(node)]
    assert len(changed) == len(after) - len(before) == 2
    for base, node, side, update in zip(before, changed, (1, 0), (down, gate_up), strict=False):
        old, new = (emulated_gpu.expert_matrices(n) for n in (base, node))
        np.testing.assert_array_equal(new[1 - side], old[1 - side])
        added = new[side] - old[side]
        found = added[..., :32] if side else np.concatenate([added[:, :64:2], added[:, 1:64:2]], 1)
        assert np.linalg.norm(found - update.numpy()) < 0.05 * update.norm()


def test_a_reply_does_not_depend_on_its_neighbours_or_on_chunks(adapted):
    bundle = adapted("everything", precision="q4")
    requests = [
        (prompt_of(40), {"max_steps": 3}),
        (prompt_of(90, seed=1), {"max_steps": 2}),
        (prompt_of(30, seed=2), {"mode": "autoregressive"}),
    ]

    def events(streams):
        """Each step's entropies, and at last the reply's tokens."""
        return [
            [getattr(e, "entropy", None) or getattr(e, "token_ids", None) for e in stream]
            for stream in streams
        ]

    def start(app):
        return (app.stream(prompt, seed=1, max_tokens=40, **more) for prompt, more in requests)

    with Appliance(bundle, slots=1, threads=1) as app:
        alone = events(start(app))
    with Appliance(bundle, slots=3, chunk_tokens=16, threads=2) as app:
        together = events(list(start(app)))
    assert [[*filter(None, one)] for one in together] == [[*filter(None, one)] for one in alone]
