"""Graphs on the GPU. Their tensors stay there, and the host gets only what it asks for."""

import os
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends import library, sessions
from gemkiln.backends.cuda.arrays import ArrayGroup, DeviceArray, DeviceMemory
from gemkiln.backends.cuda.gpu import PROVIDER
from gemkiln.backends.cuda.replay import ReplayedGraph, configure_run, converted
from gemkiln.backends.cuda.switches import choose_expert_tactics
from gemkiln.backends.engine import Engine, Graph
from gemkiln.backends.runtime_graphs import retyped_graph, small_graph
from gemkiln.backends.sessions import Session
from gemkiln.backends.tensors import DTYPES, DeviceTensor, Tensor, Tensors
from gemkiln.bundle.contract import Element, Port, Signature
from gemkiln.bundle.manifest import ADAPTED_GRAPHS
from gemkiln.errors import GemkilnError
from gemkiln.paths import home

ERRORS_ONLY = 3
RELEASE_SECONDS = 0.5
# Among the names of replayed graphs, it stands for all that are given as bytes.
SMALL_GRAPHS = ""

# For each graph's file, the sizes of its dimensions in each warm-up run.
WarmUps = Mapping[str, Sequence[Mapping[str, int]]]
# An adapter's graphs are warmed up and replayed like those that they replace.
BASE_GRAPHS = {adapted: base for base, adapted in ADAPTED_GRAPHS.items()}


class CudaEngine(Engine):
    """Our operators that are not among `kernels` run as their bodies.

    The other arguments name graphs by file. Those `replayed` become CUDA graphs for the shapes that
    recur, and `warm_ups` has the sizes at which to run each at the start.
    """

    target = "cuda"
    device = "cuda"

    def __init__(
        self,
        kernels: Collection[str],
        replayed: Collection[str] = (),
        warm_ups: WarmUps | None = None,
        *,
        fused_products: bool = True,
    ) -> None:
        super().__init__()
        choose_expert_tactics()
        configure_run(self.run_options)
        self._kernels, self._replayed = kernels, replayed
        self._fused_products = fused_products
        self._warm_ups = warm_ups or {}
        self._cold: list[tuple[Graph, Mapping[str, int]]] = []
        self._memory = DeviceMemory()

    def open(
        self,
        graph: Path | bytes,
        signature: Signature,
        resident: Tensors | None = None,
        *,
        retyped: bool = False,
    ) -> Graph:
        name = BASE_GRAPHS.get(graph.name, graph.name) if isinstance(graph, Path) else SMALL_GRAPHS
        replayed = name in self._replayed

        def create(path: Path) -> Session:
            source = retyped_graph(path, signature) if retyped else path
            return self._session(source, replayed, path.parent)

        if isinstance(graph, Path):
            with _releasing_pages(graph.parent):
                session = sessions.open_graph(graph, signature, create)
        else:
            session = self._session(graph, replayed)
        arguments = self, session, signature, resident or {}
        opened = ReplayedGraph(*arguments, self._memory) if replayed else Graph(*arguments)
        self._graphs.append(opened)
        self._cold += [(opened, sizes) for sizes in self._warm_ups.get(name, ())]
        return opened

    def warm_up(self) -> None:
        """Takes the workspaces, loads the kernels and chooses tactics before the first request."""
        try:
            while self._cold:
                graph, sizes = self._cold.pop(0)
                graph.warm_up(sizes)
            self.finite(self.zeros((1, 1), Element.BFLOAT16))
        except GemkilnError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise GemkilnError(
                f"The model could not be run on the GPU: {error}. If memory is short, choose a "
                "smaller context or fewer slots; otherwise run `gemkiln doctor`."
            ) from error

    def empty(self, shape: tuple[int, ...], element: Element) -> DeviceArray:
        return self._memory.empty(shape, DTYPES[element])

    def zeros(self, shape: tuple[int, ...], element: Element) -> DeviceArray:
        return self._memory.zeros(shape, DTYPES[element])

    def reserve(self, shape: tuple[int, ...], element: Element) -> DeviceArray:
        return self._memory.zeros(shape, DTYPES[element], lasting=True)

    def kept(self, array: NDArray[Any]) -> DeviceArray:
        copy = self._memory.empty(array.shape, array.dtype, lasting=True)
        copy[:] = array
        return copy

    def placed(self, feeds: Tensors, ports: Sequence[Port]) -> Tensors:
        given = {port.name: converted(feeds[port.name], port) for port in ports}
        on_host = {name: t for name, t in given.items() if not isinstance(t, DeviceTensor)}
        group = ArrayGroup(self._memory, on_host)
        group.fill(on_host)
        return given | group.arrays

    def fetched(self, tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
        on_device = [tensor for tensor in tensors if isinstance(tensor, DeviceTensor)]
        read = iter(self._memory.read(on_device) if on_device else ())
        return [next(read) if isinstance(t, DeviceTensor) else t for t in tensors]

    def finite(self, rows: Tensor) -> NDArray[np.bool_]:
        [sums] = self._row_sums.run({"rows": rows})
        return np.asarray(np.isfinite(sums))

    def close(self) -> None:
        super().close()
        with suppress(GemkilnError):  # after a fault, the GPU refuses every call
            self._memory.close()

    @cached_property
    def _row_sums(self) -> Graph:
        from onnx import helper, numpy_helper

        nodes = [
            helper.make_node("Cast", ["rows"], ["wide"], to=int(Element.FLOAT)),
            helper.make_node("ReduceSum", ["wide", "axes"], ["sums"], keepdims=0),
        ]
        signature = Signature(
            inputs=(Port("rows", Element.BFLOAT16, ("count", "width")),),
            outputs=(Port("sums", Element.FLOAT, ("count",)),),
        )
        axes = numpy_helper.from_array(np.array([1]), "axes")
        return self.open(small_graph(nodes, signature, [axes]), signature)

    def _session(self, graph: Path | bytes, replayed: bool, folder: Path | None = None) -> Session:
        options = sessions.session_options(threads=1)
        for key, value in {
            "session.disable_cpu_ep_fallback": "1",
            # Weights that QMoE has repacked are then freed, where an arena would keep their room.
            "session.use_device_allocator_for_initializers": "1",
            "gemkiln.cuda_operators": ",".join(self._kernels),
            # Without this, MatMulNBits widens its whole weight to bf16 for each canvas or prompt.
            "ep.cuda.fpa_intb_gemm": str(int(self._fused_products)),
            # Its tactics are timed once on a GPU, and only for the rows that a graph really gets.
            "ep.cuda.gemm_tactic_cache_dir": str(home() / "tactics"),
            "ep.cuda.fpa_intb_profile_m": "1",
        }.items():
            options.add_session_config_entry(key, value)
        if folder and isinstance(graph, bytes):
            options.add_session_config_entry(sessions.WEIGHTS_FOLDER, str(folder))
        if self._kernels:
            options.register_custom_ops_library(library.library_path())
        if "MaskedAttention" not in self._kernels:
            # Each ScatterND of its body would warn of repeated indices, whose values are equal.
            sessions.onnxruntime.set_default_logger_severity(ERRORS_ONLY)
        settings = {
            "user_compute_stream": str(self._memory.stream),
            "arena_extend_strategy": "kSameAsRequested",
            "use_tf32": "0",  # what the graphs keep in fp32, such as routers, needs all its bits
            "enable_cuda_graph": str(int(replayed)),
        }
        session = sessions.onnxruntime.InferenceSession(
            graph, options, providers=[(PROVIDER, settings)], enable_fallback=False
        )
        if PROVIDER not in session.get_providers():
            raise GemkilnError(
                "ONNX Runtime could not start its CUDA provider. Run `gemkiln doctor`."
            )
        return session


def release_pages(folder: Path) -> None:
    for path in folder.glob("*.weights"):
        with suppress(OSError), path.open("rb") as file:  # it is only advice
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def _releasing_pages(folder: Path) -> Iterator[None]:
    """Keeps weights that have been uploaded out of the system's cache of files. Where the GPU
    shares the system's memory they would be a second copy, and could fail an allocation.
    """

    def keep_releasing() -> None:
        while not loaded.wait(RELEASE_SECONDS):
            release_pages(folder)

    release_pages(folder)
    loaded = threading.Event()
    threading.Thread(target=keep_releasing, name="gemkiln-pages", daemon=True).start()
    try:
        yield
    finally:
        loaded.set()
        release_pages(folder)
