"""AdaptedMlp and AdaptedExperts give what the plain operators give on merged weights."""

import numpy as np
import pytest

from gemkiln_export.weights.packing import Format, pack, pack_gated
from tests.support.operators import BF16, run_operator

ROWS, WIDTH, INNER, EXPERTS = 150, 70, 45, 5


class Adapted:
    """Even rows take the first half of each rank, and odd rows the second."""

    def __init__(self, experts, ranks, form=Format.FLOAT):
        random = np.random.default_rng(0)

        def normal(*shape):
            values = random.standard_normal(shape) / shape[-1] ** 0.5
            return values.astype(BF16).astype(np.float32)

        self.x, self.logits = normal(ROWS, WIDTH) * 8, normal(ROWS, experts)
        self.form, sizes = form, [(2 * INNER, WIDTH), (WIDTH, INNER)]
        self.weights = [normal(experts, *size) for size in sizes]
        self.factors = [
            (normal(experts, rank, inputs), normal(experts, outputs, rank))
            for rank, (outputs, inputs) in zip(ranks, sizes, strict=True)
        ]
        self.scales = [
            np.float32(1.5) * (np.arange(ROWS)[:, None] % 2 == (np.arange(rank) >= rank / 2))
            for rank in ranks
        ]

    def adapted(self, rows=slice(None), base=Format.FLOAT, threads=2):
        inputs = []
        for gated, (a, b), scales in zip((True, False), self.factors, self.scales, strict=True):
            inputs += [packed(a, self.form), scales[rows], packed(b, self.form, gated)]
        return self._run(
            ("AdaptedMlp", "AdaptedExperts"), self.weights, base, inputs, rows, threads
        )

    def merged(self, side):
        weights = [
            weight + b * scales[side] @ a
            for weight, (a, b), scales in zip(self.weights, self.factors, self.scales, strict=True)
        ]
        return self._run(("GatedMlp", "Experts"), weights, Format.FLOAT, [], slice(side, None, 2))

    def _run(self, names, weights, base, adapter, rows, threads=2):
        inputs = [self.x[rows], packed(weights[0], base, True), packed(weights[1], base)]
        if (experts := self.logits.shape[1]) == 1:
            return run_operator(names[0], [*inputs, *adapter], [np.float32], threads=threads)[0]
        inputs += [self.logits[rows], np.ones(experts, np.float32), *adapter]
        return run_operator(names[1], inputs, [np.float32, np.int32], top_k=2, threads=threads)[0]


def packed(stack, form, gated=False):
    if not stack.size:
        return stack
    return np.stack([pack_gated(*np.split(m, 2), form) if gated else pack(m, form) for m in stack])


@pytest.mark.parametrize("experts", [1, EXPERTS])
@pytest.mark.parametrize(
    "ranks, form", [((6, 40), Format.FLOAT), ((70, 0), Format.BF16), ((0, 3), Format.BF16)]
)
def test_each_row_gets_its_own_ranks(instruction_set, experts, ranks, form):
    case = Adapted(experts, ranks, form)
    for side in (0, 1):
        np.testing.assert_allclose(case.adapted()[side::2], case.merged(side), atol=1e-4)


@pytest.mark.parametrize("experts", [1, EXPERTS])
def test_a_row_does_not_depend_on_its_batch(instruction_set, experts):
    case = Adapted(experts, (6, 40), Format.BF16)
    together = case.adapted(base=Format.INT4, threads=3)
    for rows in (slice(0, 1), slice(5, 12), slice(100, 150)):
        np.testing.assert_array_equal(case.adapted(rows, Format.INT4, threads=1), together[rows])


def test_quantised_factors_are_refused():
    with pytest.raises(Exception, match="must be in fp32 or bf16"):
        Adapted(1, (6, 6), Format.INT8).adapted()
