"""All of a block drafter's graphs."""

import onnx_ir as ir

from gemkiln.bundle import blocks, contract
from gemkiln.bundle.blocks import BlockModel
from gemkiln.bundle.manifest import (
    BLOCK_CONTEXT_FILE,
    BLOCK_GRAPH_FILE,
    BLOCK_HEAD_FILE,
    Precision,
    Target,
)
from gemkiln.bundle.model import TextModel
from gemkiln_export.checkpoint.inventory import Inventory
from gemkiln_export.drafters.blocks.head import build_block_head
from gemkiln_export.drafters.blocks.layers import build_block, build_context
from gemkiln_export.drafters.blocks.tensors import SPARE
from gemkiln_export.graphs.builder import ModelBuilder
from gemkiln_export.graphs.components import Components
from gemkiln_export.graphs.targets import COMPONENTS
from gemkiln_export.weights.file import WeightFile
from gemkiln_export.weights.packing import Format


def build_blocks(
    drafter: BlockModel,
    text: TextModel,
    precision: Precision,
    target: Target,
    inventory: Inventory,
    file: WeightFile,
    embedding: ir.ExternalTensor,
) -> dict[str, bytes]:
    """By file name. A draft cannot change the text, so q4 is int4 all over."""

    def components(name: str, signature: contract.Signature) -> Components:
        dense = Format.INT4 if precision in ("q4", "q4-small") else Format.INT8
        b = ModelBuilder(name, signature)
        return COMPONENTS[target](b, inventory, file, precision, text.width, drafter.epsilon, dense)

    cache = contract.cache_element(precision, target)
    context = components("drafter_context", blocks.context(drafter, cache, target))
    block = components("drafter_block", blocks.block(drafter, text, cache, target))
    graphs = {
        BLOCK_CONTEXT_FILE: build_context(context, drafter),
        BLOCK_GRAPH_FILE: build_block(
            block, drafter, embedding, text.width**0.5 if text.scaled_embedding else 1
        ),
    }
    if drafter.has_head_graph:
        head = components("drafter_head", blocks.head(drafter, target))
        graphs[BLOCK_HEAD_FILE] = build_block_head(head, drafter, text.soft_cap)
    inventory.pass_over(SPARE)
    return graphs
