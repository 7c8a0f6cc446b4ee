"""Opens graphs in ONNX Runtime, with our operators and without its telemetry."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Official builds report usage over the network unless this is set before they start.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as onnxruntime  # others take it from here, with that set

from gemkiln.backends.library import instruction_set, library_path, shortcuts
from gemkiln.bundle.contract import Port, Signature
from gemkiln.bundle.manifest import damaged
from gemkiln.errors import GemkilnError

# For a program that imported ONNX Runtime before gemkiln.
onnxruntime.disable_telemetry_events()

Session = Any
RUNTIME_VERSION: str = onnxruntime.__version__
FATAL_ONLY = 4
# The setting that says where a graph that is given as bytes has its weights.
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def run_options() -> Any:
    options = onnxruntime.RunOptions()
    options.log_severity_level = FATAL_ONLY
    return options


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    # Left to choose, ONNX Runtime would ignore our affinity and our cgroup.
    options.intra_op_num_threads = threads
    options.log_severity_level = FATAL_ONLY  # failures reach us as exceptions
    # The graphs are already in their final form, and a fused stock kernel could make a row's
    # result depend on its place in the batch.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # A pattern is a buffer for each new row count, which would only grow.
    options.enable_mem_pattern = False
    # Each graph has its own pool; an idle one must not spin beside the one that runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def create_session(
    graph: Path | bytes, *, threads: int, kernels: bool = True, folder: Path | None = None
) -> Session:
    """On the CPU. Without `kernels`, our operators run as their standard-ONNX bodies. `folder` has
    the weights of a graph that is given as bytes.
    """
    options = session_options(threads)
    if folder:
        options.add_session_config_entry(WEIGHTS_FOLDER, str(folder))
    if kernels:
        instruction_set()
        shortcuts()
        options.register_custom_ops_library(library_path())
    return onnxruntime.InferenceSession(
        graph, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def open_graph(path: Path, signature: Signature, create: Callable[[Path], Session]) -> Session:
    try:
        session = create(path)
    except GemkilnError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise GemkilnError(
            f"ONNX Runtime could not load {path}: {error}. "
            "Free some memory, or export the bundle again."
        ) from error
    _check_ports(path, signature.inputs, session.get_inputs())
    _check_ports(path, signature.outputs, session.get_outputs())
    return session


def _check_ports(path: Path, due: tuple[Port, ...], declared: list[Any]) -> None:
    def describe(element: str, shape: Any) -> str:
        return f"{element} {[size if isinstance(size, int) else '?' for size in shape]}"

    wanted = {p.name: describe(f"tensor({p.element.name.lower()})", p.shape) for p in due}
    found = {port.name: describe(port.type, port.shape) for port in declared}
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            raise damaged(
                path.parent,
                f"{name} in {path.name} is {found.get(name, 'absent')} "
                f"where {wanted.get(name, 'nothing')} is due",
            )
