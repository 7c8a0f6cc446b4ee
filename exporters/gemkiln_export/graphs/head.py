"""The tied head with its sampler, on chosen rows."""

import onnx_ir as ir

from gemkiln.bundle import contract
from gemkiln.bundle.manifest import Precision
from gemkiln.bundle.model import TextModel
from gemkiln_export.graphs.builder import ModelBuilder
from gemkiln_export.graphs.sample_body import SETTINGS, sample_body


def build_head(text: TextModel, precision: Precision, embedding: ir.ExternalTensor) -> bytes:
    b = ModelBuilder("head", contract.head(text))
    outputs = b.custom(
        "Sample",
        b.op("Gather", b.inputs["hidden"], b.inputs["chosen_rows"]),
        b.initializer(embedding),
        *(b.inputs[name] for name in SETTINGS),
        outputs=4,
        soft_cap=float(text.soft_cap),
        allow_bf16=int(precision != "full"),
    )
    return b.finish(outputs, [sample_body()])
