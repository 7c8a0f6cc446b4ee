"""What a step and a round of the 26B cost a GPU, counted with no GPU: bytes, launches and waits.

Launches and waits come from a trace of ONNX Runtime's real CUDA provider over the tests' null
runtime, and bytes from the exported graphs. Run it as `python -m benchmarks.cuda_traffic`.
"""

import argparse
import json
import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import onnx_ir as ir

from gemkiln.bundle import manifest as files
from gemkiln.bundle.manifest import Precision
from gemkiln.bundle.model import TextModel
from gemkiln_export.generated.geometry import FULL_SIZE, FULL_SIZE_DRAFTER
from tests.support import null_cuda
from tests.support.null_cuda.dry_run import dry_run
from tests.support.null_cuda.hollow import hollow_bundle

# Assumptions, since there are no real weights to measure them on.
CONTEXT, DRAFTS = 1000, 4
STEP_EXPERTS, ROUND_EXPERTS = 84, 35
STEPS_A_CANVAS, TOKENS_A_ROUND = 14, 2.85
SOFT_TOKENS = 32_768  # that any row of a canvas keeps in its soft embedding
GB10_BYTES_A_SECOND = 231e9
BF16_BYTES = 2
# How often each operator reads or writes a row of bf16 logits, with the product that makes them.
LOGIT_PASSES = {"Sample": 4, "SoftEmbedding": 2, "Draw": 12}


@dataclass(frozen=True)
class Run:
    text: TextModel
    rows: int
    experts: int = 0

    def bytes_moved(self, graph: Path) -> float:
        """Weights, the KV cache and logits. A layer's activations are taken to stay in L2."""
        return sum(map(self._of_node, ir.load(graph).graph))

    def _of_node(self, node: ir.Node) -> float:
        text, inputs = self.text, [value for value in node.inputs if value is not None]
        if node.op_type == "Gather":
            return 0
        moved: float = sum(v.const_value.nbytes for v in inputs if v.const_value is not None)
        if node.op_type.endswith("MoE"):
            moved *= self.experts / text.experts
        if any(value.name == "table" for value in inputs):
            tokens = SOFT_TOKENS if node.op_type == "SoftEmbedding" else text.vocabulary
            moved += BF16_BYTES * tokens * text.width
        for cache in (
            value for value in inputs if str(value.name).startswith(("keys_", "values_"))
        ):
            layer = text.layers[int(str(cache.name).rpartition("_")[2])]
            moved += BF16_BYTES * CONTEXT * layer.kv_heads * layer.head_size
        return moved + BF16_BYTES * self.rows * text.vocabulary * LOGIT_PASSES.get(node.op_type, 0)


def traffic(bundle: Path, text: TextModel, canvas: int) -> dict[str, float]:
    def moved(run: Run, *graphs: str) -> float:
        return sum(run.bytes_moved(bundle / graph) for graph in graphs)

    step = moved(Run(text, canvas, STEP_EXPERTS), files.BACKBONE_FILE, files.HEAD_FILE)
    encoding = moved(Run(text, canvas, STEP_EXPERTS), files.BACKBONE_FILE)
    round_ = moved(Run(text, 1 + DRAFTS, ROUND_EXPERTS), files.BACKBONE_FILE, files.NEXT_TOKEN_FILE)
    round_ += DRAFTS * moved(Run(text, 1), files.DRAFTER_GRAPH_FILE)
    per_canvas = STEPS_A_CANVAS * step + encoding
    return {
        "step_gb": round(step / 1e9, 2),
        "round_gb": round(round_ / 1e9, 2),
        "gb10_ceiling_diffusion": math.floor(canvas * GB10_BYTES_A_SECOND / per_canvas),
        "gb10_ceiling_drafted": math.floor(TOKENS_A_ROUND * GB10_BYTES_A_SECOND / round_),
    }


def counted(report: dict[str, Any]) -> dict[str, int]:
    """The most that any step or round of a request that ran alone took."""
    steps, rounds = (
        [batch for batch in report["batches"] if batch["kinds"] == [kind]]
        for kind in ("CanvasPass", "Round")
    )
    return {
        "launches_a_layer": max(batch["launches_a_layer"] for batch in steps + rounds),
        "waits_in_a_step": max(batch["waits"] for batch in steps),
        "waits_in_a_round": max(batch["waits"] for batch in rounds),
        "uploads_in_a_step": max(batch["uploads"] for batch in steps),
        "weights_widened": sum(batch["widened"] for batch in report["batches"]),
        "timings_at_start": report["started"]["timings"],
        "timings_while_serving": report["closed"]["timings"] - report["started"]["timings"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=get_args(Precision), default="q4")
    parser.add_argument("--sm", type=int, choices=(80, 121), default=121, help="A100 or GB10")
    given = parser.parse_args()
    precision: Precision = given.precision
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GEMKILN_HOME"] = scratch
        os.environ["GEMKILN_CUDA_GRAPHS"] = "0"  # a replay would hide the launches
        environment = null_cuda.environment(null_cuda.build(Path(scratch)), given.sm)
        bundle = hollow_bundle(Path(scratch) / "bundle", FULL_SIZE, FULL_SIZE_DRAFTER, precision)
        first, later = (dry_run(bundle, environment, context=8192, memory_gb=100) for _ in "ab")
        assert FULL_SIZE.denoising
        figures = traffic(bundle, FULL_SIZE.text, FULL_SIZE.denoising.canvas_length)
    figures |= counted(later) | {"timings_at_first_start": first["started"]["timings"]}
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
