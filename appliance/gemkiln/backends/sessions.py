"""Opens graphs in ONNX Runtime, with our operators and without its telemetry."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib import resources
from itertools import count, takewhile
from pathlib import Path
from typing import Any

# Official builds report usage over the network unless this is set before they start.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as onnxruntime  # others take it from here, with that set

from gemkiln.backends.machine import usable_cores
from gemkiln.bundle.contract import IR_VERSION, OPSETS, STOCK_DOMAIN, Port, Signature
from gemkiln.bundle.manifest import damaged
from gemkiln.errors import GemkilnError

# For a program that imported ONNX Runtime before gemkiln.
onnxruntime.disable_telemetry_events()

Session = Any
RUNTIME_VERSION: str = onnxruntime.__version__
LIBRARY = "libgemkiln_ops.so"
FATAL_ONLY = 4


@cache
def library_path() -> str:
    library = resources.files("gemkiln.backends") / LIBRARY
    if not library.is_file():
        raise GemkilnError(f"{LIBRARY} was not built. Install gemkiln again with pip.")
    return str(library)


@cache
def instruction_sets() -> tuple[str, ...]:
    """The kernels that this processor can run, fastest first."""
    return listed_by_library("gemkiln_instruction_set")


def listed_by_library(function: str) -> tuple[str, ...]:
    name_at = getattr(ctypes.CDLL(library_path()), function)
    name_at.argtypes, name_at.restype = [ctypes.c_size_t], ctypes.c_char_p
    return tuple(name.decode() for name in takewhile(bool, map(name_at, count())))


def instruction_set() -> str:
    wanted = os.environ.get("GEMKILN_ISA") or instruction_sets()[0]
    if wanted not in instruction_sets():
        raise GemkilnError(
            f"This processor cannot run GEMKILN_ISA={wanted}. "
            f"Unset it, or choose one of {', '.join(instruction_sets())}."
        )
    return wanted


def shortcuts() -> str:
    """The setting that the operators will read."""
    wanted, known = os.environ.get("GEMKILN_SHORTCUTS"), listed_by_library("gemkiln_shortcut")
    if wanted and wanted not in ("all", "none") and not set(wanted.split(",")) <= set(known):
        raise GemkilnError(
            f"GEMKILN_SHORTCUTS={wanted} is not understood. "
            f"Unset it, or give all, none, or a list from {','.join(known)}."
        )
    return wanted or "default"


def default_threads() -> int:
    """Left to choose, ONNX Runtime ignores our affinity and our cgroup."""
    return usable_cores()


def run_options() -> Any:
    options = onnxruntime.RunOptions()
    options.log_severity_level = FATAL_ONLY
    return options


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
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
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(folder)
        )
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


def small_graph(nodes: Sequence[Any], signature: Signature, weights: Sequence[Any] = ()) -> bytes:
    """One that is made at run time, from onnx's nodes and tensors."""
    from onnx import helper  # slow, and a server on the CPU may never need it

    inputs, outputs = (
        [helper.make_tensor_value_info(port.name, port.element, port.shape) for port in ports]
        for ports in (signature.inputs, signature.outputs)
    )
    model = helper.make_model(
        helper.make_graph(nodes, "small", inputs, outputs, weights),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid(*o) for o in (*OPSETS.items(), (STOCK_DOMAIN, 1))],
    )
    return bytes(model.SerializeToString())


def retyped_graph(path: Path, signature: Signature) -> bytes:
    import onnx  # slow

    model = onnx.load_model(path, load_external_data=False)
    due = {port.name: port for port in (*signature.inputs, *signature.outputs)}
    for declared in (*model.graph.input, *model.graph.output):
        if port := due.get(declared.name):
            declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(port.element, port.shape))
    return bytes(model.SerializeToString())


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
