"""A GPU played by the CPU, so that the CUDA runtime and graphs give real numbers without one.

Its memory is the host's. Each node runs in fp32, and has its result rounded to the type that it
would have. Our operators run as their bodies, and the experts as the reference below.
"""

import ctypes
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass

from gemkiln.backends.cuda import engine, gpu, selftest
from gemkiln.backends.machine import Memory
from gemkiln.backends.sessions import create_session
from gemkiln.bundle.contract import DOMAIN, STOCK_DOMAIN
from gemkiln_export.graphs import cuda_attention_bodies, cuda_row_bodies, cuda_sample_bodies
from gemkiln_export.graphs.builder import Builder

GPU = gpu.Gpu("Emulated GPU", capability=80, driver=13_000, integrated=False)
# Little enough that a plan left to choose takes a small cache.
MEMORY = Memory(total=2_000_000_000, available=1_850_000_000)


class HostRuntime:
    """What gpu.call reaches. Fresh memory is all NaN, as it might be."""

    def __init__(self):
        self.blocks = {}

    def __call__(self, function, *arguments):
        getattr(self, function)(*arguments)

    def cudaMalloc(self, address, size):
        block = np.full(size, 0xFF, np.uint8)
        address._obj.value = block.ctypes.data
        self.blocks[block.ctypes.data] = block

    def cudaFree(self, address):
        del self.blocks[address]

    cudaMallocHost, cudaFreeHost = cudaMalloc, cudaFree

    def cudaMemcpyAsync(self, target, source, size, direction, stream):
        ctypes.memmove(target, source, size)

    def cudaMemsetAsync(self, target, value, size, stream):
        ctypes.memset(target, value, size)

    def cudaStreamCreateWithFlags(self, stream, flags):
        stream._obj.value = 1

    def cudaStreamSynchronize(self, stream):
        pass

    cudaStreamDestroy = cudaStreamSynchronize


def install(patch):
    """Warming up is left to the dry runs, since the largest picture takes minutes here."""
    patch.setattr(gpu, "call", runtime := HostRuntime())
    patch.setattr(gpu, "find_gpu", lambda: GPU)
    patch.setattr(gpu.Gpu, "own_memory", lambda _: MEMORY)
    patch.setattr(selftest, "self_test", lambda _, names, **__: dict.fromkeys(names))
    patch.setattr(engine.CudaEngine, "device", "cpu")
    patch.setattr(engine.CudaEngine, "warm_up", lambda _: None)
    patch.setattr(
        engine.CudaEngine,
        "_session",
        lambda _, graph, replayed, folder=None: session(graph, folder),
    )
    return runtime


def session(graph, folder=None):
    proto = onnx.load(graph) if isinstance(graph, Path) else onnx.load_from_string(graph)
    if folder:
        onnx.load_external_data_for_model(proto, str(folder))
    model, on_cpu = ir.from_proto(proto), set()
    for node in list(model.graph):
        if node.op_type == "MatMulNBits":
            _declare_output(node, node.attributes["N"].value)
        elif node.domain == STOCK_DOMAIN:
            _replace_experts(model.graph, node)
        elif node.op_type == selftest.DELTA_NET:  # it has no body, so the CPU's kernel stands in
            on_cpu.add(node.op_type)
            node.outputs[0].dtype = ir.DataType.FLOAT
            node.outputs[0].shape = node.outputs[0].shape or ir.Shape([None, None])
        elif node.domain == DOMAIN and any(v.dtype == ir.DataType.INT8 for v in node.inputs):
            node.overload = ""  # an 8-bit cache has no body, so the CPU's kernel stands in
            on_cpu.add(node.op_type)
            _declare_output(node, None)
        elif node.domain == DOMAIN and not proto.functions:
            _give_body(model, node)
    for name in [name for name in model.functions if name[1] in on_cpu]:
        del model.functions[name]
    InlinePass()(model)
    RemoveUnusedNodesPass()(model)
    typed = onnx.shape_inference.infer_shapes(ir.to_proto(model), strict_mode=True)
    return create_session(_in_fp32(typed).SerializeToString(), threads=1, kernels=bool(on_cpu))


def _declare_output(node, width):
    """ONNX cannot infer the result of an operator that it does not know."""
    if (output := node.outputs[0]).type is None:
        output.dtype, output.shape = ir.DataType.BFLOAT16, ir.Shape([None, width])


def _give_body(model, node):
    """For the self-test's graphs of one node."""
    shapes = [value.shape for value in node.inputs]
    if "Attention" in node.op_type:
        kind = "masked" if node.op_type == "MaskedAttention" else "shared"
        make = getattr(cuda_attention_bodies, f"{kind}_attention_body")
        body = make(shapes[0][1], shapes[1][1], shapes[0][2])
    elif node.op_type in ("Sample", "Draw"):
        body = getattr(cuda_sample_bodies, f"{node.op_type.lower()}_body")(shapes[0][1])
    else:
        body = {
            "AddNorm": cuda_row_bodies.add_norm_body,
            "GatedGelu": cuda_row_bodies.gated_gelu_body,
            "SoftEmbedding": cuda_row_bodies.soft_embedding_body,
            "NormHeads": lambda: cuda_row_bodies.norm_heads_body(shapes[3][0], 2 * shapes[5][2]),
            "Route": lambda: cuda_row_bodies.route_body(node.attributes["chosen"].value),
        }[node.op_type]()
    node.overload = body.overload
    model.functions[body.identifier()] = body


def _in_fp32(model):
    graph = model.graph
    values = [*graph.input, *graph.output, *graph.value_info]
    narrow = {v.name for v in values if v.type.tensor_type.elem_type == TensorProto.BFLOAT16}
    narrow |= {t.name for t in graph.initializer if t.data_type == TensorProto.BFLOAT16}
    nodes, widened = [], set()
    for node in graph.node:
        if node.op_type in ("Cast", "Constant", "Gather", "Identity", "Reshape", "Shape"):
            nodes.append(node)
            continue
        for name in sorted(narrow.intersection(node.input) - widened):
            widened.add(name)
            nodes.append(helper.make_node("Cast", [name], [f"{name}/in"], to=TensorProto.FLOAT))
        rounded = [name for name in node.output if name in narrow]
        node.input[:] = [f"{name}/in" if name in narrow else name for name in node.input]
        node.output[:] = [f"{name}/out" if name in narrow else name for name in node.output]
        nodes.append(node)
        for name in rounded:
            nodes.append(helper.make_node("Cast", [f"{name}/out"], [name], to=TensorProto.BFLOAT16))
    graph.CopyFrom(helper.make_graph(nodes, "fp32", graph.input, graph.output, graph.initializer))
    return model


def expert_matrices(node):
    """Those of a MoE or QMoE node, as [expert, output, input] in fp32."""
    given = [value.const_value.numpy() for value in node.inputs[2:] if value is not None]
    if node.op_type == "MoE":
        return [stack.astype(np.float32) for stack in given]
    bits, block = (node.attributes[name].value for name in ("expert_weight_bits", "block_size"))
    stacks = []
    for codes, scales in (given[:2], given[2:]):
        if bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:2], -1)
        steps = scales.astype(np.float32).repeat(block, axis=2)
        stacks.append((codes.astype(np.float32) - 2 ** (bits - 1)) * steps)
    return stacks


def reference_experts(b, x, logits, gate_up, down, chosen, activation):
    """Every expert on every row, in fp32."""
    gate, up = (b.op("MatMul", x, gate_up[:, side::2].transpose(0, 2, 1).copy()) for side in (0, 1))
    each = b.op("MatMul", b.op("Mul", activation(gate), up), down.transpose(0, 2, 1).copy())
    best, experts = b.node("TopK", [logits, [chosen]], 2, "", {})
    nothing = b.op("Sub", logits, logits)
    shares = b.op("ScatterElements", nothing, experts, b.op("Softmax", best), axis=1)
    return b.op("Einsum", shares, each, equation="re,erw->rw")


def _replace_experts(graph, node):
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    assert (settings["activation_type"], settings["swiglu_fusion"]) == ("geglu", 1)
    assert settings["normalize_routing_weights"] == 1
    b = Builder("experts", [])
    x, logits = (b.cast(value, np.float32) for value in node.inputs[:2])
    mixed = reference_experts(
        b,
        *(x, logits, *expert_matrices(node), settings["k"]),
        lambda gate: b.op("Gelu", gate, approximate="tanh"),
    )
    y, nodes = b.cast(mixed, ml_dtypes.bfloat16), list(b.graph)
    b.graph.remove(nodes)
    for new in nodes:
        new.name = f"{node.name}/{new.name}"
        for value in new.outputs:
            value.name = f"{node.name}/{value.name}"
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, [y])
