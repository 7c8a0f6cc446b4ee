"""Our Experts and Linear beside ONNX Runtime's QMoE and MatMulNBits, at one layer's shapes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from gemkiln.backends.runtime_graphs import small_graph
from gemkiln.backends.sessions import create_session
from gemkiln.bundle.contract import DOMAIN, STOCK_DOMAIN, Element, Port, Signature
from gemkiln_export.generated.geometry import FULL_SIZE
from gemkiln_export.weights.packing import BLOCK, Format, pack
from speed.turns import Contestant, seconds

ROWS, TEXT = 256, FULL_SIZE.text
WIDTH, INNER, EXPERTS = TEXT.width, TEXT.expert_width, TEXT.experts
PROJECTED = 8192  # a sliding layer's queries, keys and values
RANDOM = np.random.default_rng(0)
FEEDS = {
    "x": RANDOM.standard_normal((ROWS, WIDTH), np.float32),
    "logits": RANDOM.standard_normal((ROWS, EXPERTS), np.float32),
}


def contestants(threads: int) -> dict[str, Contestant]:
    def ours(outputs: int, inputs: int, form: Format, *stack: int) -> NDArray[Any]:
        matrix = RANDOM.standard_normal((outputs, inputs), np.float32) / np.float32(inputs**0.5)
        return np.tile(pack(matrix, form), (*stack, 1, 1, 1))

    def stock(bits: int, *shape: int) -> list[NDArray[Any]]:
        codes = RANDOM.integers(256, size=(*shape[:-1], shape[-1] * bits // 8), dtype=np.uint8)
        return [codes, np.full((*shape[:-1], shape[-1] // BLOCK), 0.05 / 2**bits, np.float32)]

    def node(name: str, domain: str, *inputs: str | NDArray[Any], **attributes: Any) -> Contestant:
        named = {x if isinstance(x, str) else f"w{i}": x for i, x in enumerate(inputs)}
        weights = [
            numpy_helper.from_array(x, n) for n, x in named.items() if not isinstance(x, str)
        ]
        feeds = {key: feed for key, feed in FEEDS.items() if key in named}
        outputs = [Port("y", Element.FLOAT, (ROWS, "columns"))]
        outputs += [Port("routes", Element.INT32, (ROWS, "chosen"))] * (name == "Experts")
        made = helper.make_node(
            name, [*named], [p.name for p in outputs], domain=domain, **attributes
        )
        ports = tuple(Port(key, Element.FLOAT, feed.shape) for key, feed in feeds.items())
        graph = small_graph([made], Signature(ports, tuple(outputs)), weights)
        session = create_session(graph, threads=threads)
        session.run(None, feeds)
        return lambda: {"seconds": [seconds(lambda: session.run(None, feeds)) for _ in range(3)]}

    codes, scales = stock(8, PROJECTED, WIDTH)
    chosen = TEXT.experts_per_token
    return {
        "Experts": node(
            "Experts",
            DOMAIN,
            "x",
            ours(2 * INNER, WIDTH, Format.INT4, EXPERTS),
            ours(WIDTH, INNER, Format.INT4, EXPERTS),
            "logits",
            np.ones(EXPERTS, np.float32),
            top_k=chosen,
        ),
        # On the CPU it has SwiGLU and no GeGLU, which is the same work.
        "QMoE": node(
            "QMoE",
            STOCK_DOMAIN,
            "x",
            "logits",
            *stock(4, EXPERTS, 2 * INNER, WIDTH),
            "",  # no bias
            *stock(4, EXPERTS, WIDTH, INNER),
            k=chosen,
            normalize_routing_weights=1,
            activation_type="swiglu",
            swiglu_fusion=1,
            expert_weight_bits=4,
            block_size=BLOCK,
            accuracy_level=4,
        ),
        "Linear": node(
            "Linear", DOMAIN, "x", ours(PROJECTED, WIDTH, Format.INT8), columns=PROJECTED
        ),
        "MatMulNBits": node(
            "MatMulNBits",
            STOCK_DOMAIN,
            "x",
            codes.reshape(PROJECTED, -1, BLOCK),
            scales,
            K=WIDTH,
            N=PROJECTED,
            bits=8,
            block_size=BLOCK,
            accuracy_level=4,
        ),
    }
