"""The tied head with its samplers: for a canvas's chosen rows, and for left-to-right ones."""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln.bundle import contract
from gemkiln.bundle.manifest import Precision
from gemkiln.bundle.model import TextModel
from gemkiln_export.checkpoint.inventory import Tensor
from gemkiln_export.graphs import cuda_sample_bodies as cuda
from gemkiln_export.graphs.builder import ModelBuilder
from gemkiln_export.graphs.components import add_table
from gemkiln_export.graphs.cuda_products import has_fused_kernel, quantised_product
from gemkiln_export.graphs.cuda_row_bodies import soft_embedding_body
from gemkiln_export.graphs.sample_body import SETTINGS, sample_body
from gemkiln_export.weights.file import WeightFile
from gemkiln_export.weights.packing import PANEL, Format, pack


def add_screen(file: WeightFile, table: Tensor) -> ir.ExternalTensor:
    """The embedding table packed in 4 bits. The heads rescore its likely tokens from the table."""

    def piece(rows: slice) -> NDArray[Any]:
        return pack(table.read(rows), Format.INT4)

    pieces = [partial(piece, rows) for rows in table.slices(PANEL)]
    shape = Format.INT4.packed_shape(*table.shape)
    return file.add("screen", Format.INT4.dtype, shape, pieces, [table])


def build_head(
    text: TextModel,
    precision: Precision,
    embedding: ir.ExternalTensor,
    screen: ir.ExternalTensor | None,
) -> bytes:
    b = ModelBuilder("head", contract.head(text))
    outputs = b.call(
        sample_body,
        (screen is not None,),
        b.op("Gather", b.inputs["hidden"], b.inputs["chosen_rows"]),
        b.initializer(embedding),
        *(b.inputs[name] for name in SETTINGS),
        *([b.initializer(screen)] if screen is not None else []),
        soft_cap=float(text.soft_cap),
        allow_bf16=int(precision != "full"),
    )
    return b.finish(outputs)


def build_cuda_head(text: TextModel, precision: Precision) -> bytes:
    b = ModelBuilder("head", contract.head(text, "cuda"))
    table, states = b.inputs["table"], b.op("Gather", b.inputs["hidden"], b.inputs["chosen_rows"])
    *samples, probabilities = b.call(
        cuda.sample_body,
        (text.vocabulary,),
        b.op("Gemm", states, table, transB=1),
        *(b.inputs[name] for name in cuda.SAMPLE_SETTINGS),
        soft_cap=float(text.soft_cap),
    )
    if precision == "full":
        return b.finish([*samples, b.op("MatMul", probabilities, table)])
    soft = b.call(soft_embedding_body, (), probabilities, table, dropped_mass=contract.DROPPED_MASS)
    return b.finish([*samples, *soft])


def build_cuda_next_token(
    text: TextModel, precision: Precision, table: Tensor, file: WeightFile
) -> bytes:
    """The CPU's is made at load. This one carries the body of Draw, and has its own copy of the
    table in 8 bits, which goes into `file`.
    """
    b = ModelBuilder("next_token", contract.next_token(text, contract.Element.BFLOAT16, "cuda"))
    if precision != "full" and has_fused_kernel(table.shape):
        narrow = quantised_product(b, b.inputs["hidden"], table, file, bits=8)
    else:
        own = None if text.tied_head else b.initializer(add_table(file, table, Format.BF16))
        narrow = b.op("Gemm", b.inputs["hidden"], own or b.inputs["table"], transB=1)
    logits = b.cast(narrow, np.float32)
    if cap := float(text.soft_cap):
        logits = b.op("Mul", b.op("Tanh", b.op("Div", logits, cap)), cap)
    return b.finish([cuda.draw(b, logits, text.vocabulary), logits])
