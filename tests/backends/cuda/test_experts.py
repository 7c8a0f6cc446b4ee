"""The exported experts, as ONNX Runtime's own CPU kernels read them. Those have SwiGLU alone."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx import helper, numpy_helper
from safetensors.torch import load_file

from gemkiln.backends.runtime_graphs import small_graph
from gemkiln.backends.sessions import onnxruntime, session_options
from gemkiln.bundle.contract import STOCK_DOMAIN, Element, Port, Signature
from gemkiln_export.weights.stock_packing import quantized
from tests.support.emulated_gpu import expert_matrices

LAYER = "model.decoder.layers.0"
# The relative error of a matrix: that of bf16, and of each quantiser on normal weights.
WEIGHT_ERROR = {"full": 2**-8, "q8": 0.007, "q4": 0.09}


def first_experts(bundle):
    graph = ir.from_proto(onnx.load(bundle / "backbone.onnx")).graph
    return next(node for node in graph if node.op_type.endswith("MoE"))


def on_the_cpu(node, x, logits):
    """The node with its own bytes and attributes, in fp32 and with the other activation."""
    arrays = {v.name: v.const_value.numpy() for v in node.inputs[2:] if v is not None}
    weights = [
        numpy_helper.from_array(a if a.dtype == np.uint8 else a.astype(np.float32), name)
        for name, a in arrays.items()
    ]
    settings = {n: a.value for n, a in node.attributes.items()} | {"activation_type": "swiglu"}
    names = ["x", "logits", *("" if value is None else value.name for value in node.inputs[2:])]
    twin = helper.make_node(node.op_type, names, ["y"], domain=STOCK_DOMAIN, **settings)
    x_port, logits_port, y_port = (
        Port(name, Element.FLOAT, a.shape) for name, a in (("x", x), ("logits", logits), ("y", x))
    )
    graph = small_graph([twin], Signature((x_port, logits_port), (y_port,)), weights)
    options = session_options(threads=1)
    # Once it has repacked int8 weights, it rounds the activations to int8 too.
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return session.run(None, {"x": x, "logits": logits})[0]


def swiglu_experts(x, logits, gate, up, down, chosen):
    x, (best, experts) = torch.from_numpy(x), torch.from_numpy(logits).topk(chosen)
    gated = torch.nn.functional.silu(torch.einsum("rw,rkiw->rki", x, gate[experts]))
    inner = gated * torch.einsum("rw,rkiw->rki", x, up[experts])
    return torch.einsum("rk,rki,rkwi->rw", best.softmax(1), inner, down[experts]).numpy()


@pytest.mark.parametrize(
    "geometry, precision, drafter",
    [("wide", "q4", None), ("plain", "q8", "centroids"), ("ragged", "full", None)],
)
def test_onnx_runtime_reads_the_checkpoints_weights_from_the_packed_ones(
    bundles, checkpoints, geometry, precision, drafter
):
    node = first_experts(bundles(geometry, precision, drafter, "cuda"))
    gate_up, down = map(torch.from_numpy, expert_matrices(node))
    ours = gate_up[:, ::2], gate_up[:, 1::2], down
    random = np.random.default_rng(0)
    x, logits = (random.standard_normal((50, size), np.float32) for size in down.shape[1::-1])
    due = swiglu_experts(x, logits, *ours, node.attributes["k"].value)
    np.testing.assert_allclose(on_the_cpu(node, x, logits), due, atol=1e-4 * np.abs(due).max())

    stored = {}
    for shard in checkpoints(geometry).glob("*.safetensors"):
        stored |= {name: tensor.float() for name, tensor in load_file(shard).items()}
    scales = stored[f"{LAYER}.router.per_expert_scale"][:, None, None]
    gate, up = stored[f"{LAYER}.experts.gate_up_proj"].chunk(2, dim=1)
    for read, original in zip(
        ours, (gate, up, scales * stored[f"{LAYER}.experts.down_proj"]), strict=True
    ):
        padding = (0, read.shape[2] - original.shape[2], 0, read.shape[1] - original.shape[1])
        apart = read - torch.nn.functional.pad(original, padding)
        assert apart.norm() <= WEIGHT_ERROR[precision] * original.norm()


def test_importance_moves_int4_error_away_from_the_inputs_that_have_it():
    random = np.random.default_rng(0)
    matrix = random.standard_normal((900, 128), np.float32)  # more than one pass of the quantiser
    importance = np.where(random.random(128) < 0.1, np.float32(30), np.float32(1))

    def error(codes, scales):
        steps = np.stack([codes & 15, codes >> 4], axis=2).reshape(matrix.shape) - 8.0
        return ((steps * scales.astype(float).repeat(32, 1) - matrix) ** 2 * importance).sum(1)

    plain, weighted = error(*quantized(matrix, 4)), error(*quantized(matrix, 4, importance))
    assert all(
        weighted[rows].sum() < 0.8 * plain[rows].sum() for rows in (slice(99), slice(800, None))
    )
