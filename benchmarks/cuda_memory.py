"""What the 26B and its drafter allocate on a GPU, held against the memory plan, with no GPU.

ONNX Runtime's real CUDA provider serves requests of every kind over the tests' null runtime. Run
it as `python -m benchmarks.cuda_memory`. It exits with 1 if the plan is exceeded.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import get_args

from gemkiln.backends.cuda.kernel_choice import OPERATORS
from gemkiln.bundle.manifest import Precision
from gemkiln_export.generated.geometry import FULL_SIZE, FULL_SIZE_DRAFTER
from tests.support import null_cuda
from tests.support.null_cuda.dry_run import dry_run
from tests.support.null_cuda.hollow import hollow_bundle, with_layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=get_args(Precision), default="q4")
    parser.add_argument("--sm", type=int, choices=(80, 121), default=80, help="A100 or GB10")
    parser.add_argument("--layers", type=int, default=len(FULL_SIZE.text.layers))
    parser.add_argument("--bodies", action="store_true", help="without our kernels")
    parser.add_argument("--memory-gb", type=float, help="for a GB10, in place of this machine's")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GEMKILN_HOME"] = scratch
        environment = null_cuda.environment(null_cuda.build(Path(scratch)), given.sm)
        model, folder = with_layers(FULL_SIZE, given.layers), Path(scratch) / "bundle"
        hollow_bundle(folder, model, FULL_SIZE_DRAFTER, given.precision)
        report = dry_run(folder, environment, OPERATORS * given.bodies, memory_gb=given.memory_gb)
    plan, peak = report["plan"], report["closed"]["peak"]
    due = plan["weights"] + plan["cache"] + plan["buffers"]
    steps = [b for b in report["batches"] if set(b["kinds"]) <= {"CanvasPass", "Round"}]
    figures = {
        "context": plan["context"],
        "slots": plan["slots"],
        **{f"{part}_gb": round(plan[part] / 1e9, 2) for part in ("weights", "cache", "total")},
        "planned_allocations_gb": round(due / 1e9, 2),
        "allocated_gb": round(peak / 1e9, 2),
        "uploaded_at_start_gb": round(report["started"]["to_device"] / 1e9, 2),
        "most_copied_in_a_step_kb": round(max(b["to_device"] + b["to_host"] for b in steps) / 1e3),
        "nodes_elsewhere": sum(n for at, n in report["placed"].items() if "CUDAExec" not in at),
    }
    print(json.dumps(figures, indent=1))
    sys.exit(peak > due)


if __name__ == "__main__":
    main()
