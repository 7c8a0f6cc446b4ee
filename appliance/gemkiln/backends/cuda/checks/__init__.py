"""The self-test's checks: each holds an operator on the GPU against a reference."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice

import numpy as np

from gemkiln.backends.cpu.engine import CpuEngine
from gemkiln.backends.cuda import selftest
from gemkiln.backends.cuda.checks import attention, delta_net, products, rows, sampling
from gemkiln.backends.cuda.checks.running import Comparisons
from gemkiln.backends.cuda.engine import SMALL_GRAPHS, CudaEngine
from gemkiln.backends.engine import Engine

Check = Callable[[Engine, Engine, np.random.Generator], Comparisons]

CHECKS: dict[str, Check] = {
    "MaskedAttention": partial(attention.check_attention, "MaskedAttention"),
    "SharedAttention": partial(attention.check_attention, "SharedAttention"),
    "Sample": sampling.check_sample,
    "Draw": sampling.check_draw,
    "AddNorm": rows.check_add_norm,
    "NormHeads": rows.check_norm_heads,
    "GatedGelu": rows.check_gated_gelu,
    "Route": rows.check_route,
    "SoftEmbedding": sampling.check_soft_embedding,
    selftest.DELTA_NET: delta_net.check_delta_net,
    selftest.CODES_CHECK: attention.check_8_bit_cache,
    selftest.FUSED_PRODUCTS_CHECK: products.check_products,
    selftest.PLAIN_PRODUCTS_CHECK: products.check_products,
    **{name: partial(products.check_experts, p) for p, name in selftest.EXPERT_CHECKS.items()},
}
# The operators of the graphs that are replayed.
REPLAYED = (
    *("MaskedAttention", "SharedAttention", "Draw", "AddNorm", "NormHeads", "GatedGelu", "Route"),
    *(selftest.FUSED_PRODUCTS_CHECK, selftest.EXPERT_CHECKS["q4"]),
)
REPLAYED_COMPARISONS = 2


def fault_of(name: str) -> str | None:
    comparisons = _replays() if name == selftest.GRAPHS_CHECK else _compared(name)
    for what, found, due, tolerance in comparisons:
        error = np.abs(found.astype(np.float64) - due.astype(np.float64)).max()
        allowed = tolerance * np.abs(due.astype(np.float64)).max()
        if not error <= allowed:
            return f"its {what} is off by {error:.3g}, where {allowed:.3g} is allowed"
    return None


def _compared(name: str, *, replayed: bool = False) -> Comparisons:
    engine = CudaEngine(
        [name] if name == selftest.DELTA_NET else selftest.built_kernels(),
        [SMALL_GRAPHS] * replayed,
        fused_products=name != selftest.PLAIN_PRODUCTS_CHECK,
    )
    with closing(engine) as gpu, closing(CpuEngine(1)) as cpu:
        yield from CHECKS[name](gpu, cpu, np.random.default_rng(0))


def _replays() -> Comparisons:
    """A replay must be right, and give the very bits of a plain run."""
    for name in REPLAYED:
        plain, replayed = (
            list(islice(_compared(name, replayed=replayed), REPLAYED_COMPARISONS))
            for replayed in (False, True)
        )
        for (what, unreplayed, due, tolerance), (_, found, _, _) in zip(
            plain, replayed, strict=True
        ):
            yield f"{name} {what}", found, due, tolerance
            yield f"replay of {name} {what}", found, unreplayed, 0
