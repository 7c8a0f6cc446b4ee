"""Runs one of our operators in ONNX Runtime."""

import ctypes
import os
from unittest import mock

import ml_dtypes
import numpy as np
import onnx_ir as ir

from gemkiln.backends.sessions import create_session, onnxruntime
from gemkiln.bundle.contract import IR_VERSION
from gemkiln_export.graphs.attention_body import attention_body
from gemkiln_export.graphs.builder import Builder
from gemkiln_export.graphs.sample_body import sample_body
from gemkiln_export.weights.packing import BLOCK, PANEL, Format

BF16 = ml_dtypes.bfloat16


def run_operator(
    name, inputs, output_types, *, kernels=True, threads=2, shortcuts="none", **attributes
):
    inputs = [np.ascontiguousarray(array) for array in inputs]
    types = [ir.DataType.from_numpy(array.dtype) for array in inputs]
    values = [ir.val(f"in{i}", types[i], array.shape) for i, array in enumerate(inputs)]
    builder = Builder(name, values)
    outputs = builder.custom(name, *values, outputs=len(output_types), **attributes)
    for output, dtype in zip(outputs, output_types, strict=True):
        output.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
    builder.graph.outputs.extend(outputs)
    bodies = [attention_body(), sample_body(screened=name == "Sample" and len(inputs) > 8)]
    model = ir.Model(builder.graph, ir_version=IR_VERSION, functions=bodies)
    with mock.patch.dict(os.environ, GEMKILN_SHORTCUTS=shortcuts):
        session = create_session(
            ir.to_proto(model).SerializeToString(), threads=threads, kernels=kernels
        )
    feeds = {
        f"in{i}": onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, int(types[i]))
        for i, array in enumerate(inputs)
    }
    results = session.run_with_ort_values(None, feeds)
    return [_to_numpy(results[i], dtype) for i, dtype in enumerate(output_types)]


def _to_numpy(value, dtype):
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(content, dtype).reshape(value.shape())


def unpack(packed, form, outputs, inputs):
    """The matrix that packed weights stand for, read by the layout in docs/operators.md."""
    panels, blocks, _ = packed.shape
    if form in (Format.FLOAT, Format.BF16):
        tiles = (
            packed.astype(np.float64).reshape(panels, blocks, BLOCK, PANEL).transpose(0, 3, 1, 2)
        )
    else:
        scales = packed[..., -2 * PANEL :].copy().view(BF16).astype(np.float64)
        codes = packed[..., : -2 * PANEL].astype(int).reshape(panels, blocks, BLOCK // 4, -1, 4)
        codes = (
            codes - 128 if form is Format.INT8 else np.concatenate([codes & 15, codes >> 4], 3) - 8
        )
        tiles = (codes * scales[:, :, None, :, None]).transpose(0, 3, 1, 2, 4)
    return tiles.reshape(panels * PANEL, blocks * BLOCK)[:outputs, :inputs]


def as_multiplied(x, form):
    """Activations as the kernel for this format sees them: in int8 blocks, if it is quantised."""
    if form in (Format.FLOAT, Format.BF16):
        return x.astype(np.float64)
    padded = np.pad(x.astype(np.float32), ((0, 0), (0, -x.shape[1] % BLOCK)))
    blocks = padded.reshape(len(x), -1, BLOCK)
    peaks = np.abs(blocks).max(axis=2, keepdims=True)
    codes = np.rint(blocks * (np.float32(127) / peaks))
    return (codes * peaks.astype(np.float64) / 127).reshape(padded.shape)[:, : x.shape[1]]
