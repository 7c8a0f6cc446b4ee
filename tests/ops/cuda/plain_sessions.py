"""Uses the CUDA operators as a caller other than gemkiln might, and prints what it saw as JSON.

It needs a process of its own, over the null runtime with the shim as its driver.
"""

import ctypes
import json

import numpy as np
from ml_dtypes import bfloat16
from onnx import helper

from gemkiln.backends.library import library_path
from gemkiln.backends.sessions import onnxruntime
from gemkiln.bundle.contract import DOMAIN, IR_VERSION, PAGE_TOKENS
from tests.support.null_cuda import counts


def element(array):
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def prepare(operator, inputs, outputs, chosen):
    """A function that runs the operator with no output bound. `outputs` give only types."""
    given, made = (
        [helper.make_tensor_value_info(f"{side}{i}", element(a), None) for i, a in enumerate(each)]
        for side, each in (("in", inputs), ("out", outputs))
    )
    node = helper.make_node(
        operator, [v.name for v in given], [v.name for v in made], domain=DOMAIN
    )
    model = helper.make_model(
        helper.make_graph([node], operator, given, made),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid(DOMAIN, 1)],
    )
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("gemkiln.cuda_operators", chosen)
    options.register_custom_ops_library(library_path())
    provider = "CUDAExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"}
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, [provider])
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    feeds = {f"in{i}": wrap(array, element(array)) for i, array in enumerate(inputs)}

    def run():
        results = session.run_with_ort_values(None, feeds)
        return [
            np.frombuffer(ctypes.string_at(v.data_ptr(), v.tensor_size_in_bytes()), like.dtype)
            .astype(float)
            .reshape(v.shape())
            for v, like in zip(results, outputs, strict=True)
        ]

    return run


def error_of(*arguments):
    try:
        prepare(*arguments)()
    except Exception as error:
        return str(error)
    return None


def main():
    # A query of zeros weighs alike three cached values of 1 and its own, which is 5.
    query, key, value = (np.full((1, 1, 8), x, bfloat16) for x in (0, 2, 5))
    caches = [np.ones((1, 1, 8, PAGE_TOKENS), bfloat16), np.ones((1, 1, PAGE_TOKENS, 8), bfloat16)]
    rows = [np.array(data, np.int32) for data in ([[0]], [3], [0], [1], [[0, 4, 0, 0]])]
    inputs, outputs = [query, key, value, *caches, *rows], [query] * 3
    run = prepare("MaskedAttention", inputs, outputs, "Draw,MaskedAttention")
    mixed, keys, values = run()
    held = [(run(), counts().held)[1] for _ in range(8)]
    floats = [np.ones((1, 8), np.float32), np.ones(8, np.float32)]
    seen = {
        "mixed": mixed.tolist(),
        "keys": keys[0, 0, 7, :5].tolist(),
        "values": values[0, 0, :5, 7].tolist(),
        "held": held,
        "left out": error_of("MaskedAttention", inputs, outputs, "Draw,Sample"),
        "none": error_of("MaskedAttention", inputs, outputs, ""),
        "cpu": error_of("RmsNorm", floats, floats[:1], "Draw"),
        "unknown": error_of("MaskedAttention", inputs, outputs, "RmsNorm"),
        "shape": error_of("MaskedAttention", [*inputs[:-1], rows[0]], outputs, "MaskedAttention"),
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
