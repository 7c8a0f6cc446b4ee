"""Muon for the matrices and Adam for the rest, on one schedule.

torch's own Muon takes no stacks of experts, and computes in bf16, which many CPUs only emulate.
"""

from typing import Any

import torch
from torch import Tensor

from gemkiln_export.starter.team import Member, trained

MATRIX_RATE, ADAM_RATE, MOMENTUM, DECAY = 0.012, 0.003, 0.93, 0.03
WARM_UP_UPDATES, COOL_DOWN_SHARE = 100, 0.5
# A polynomial whose repetition sends every singular value close to 1.
FLATTENING, REPETITIONS = (3.4445, -4.7750, 2.0315), 4


class Optimiser:
    """Each member of a team moves its own share of the weights, by the gradients of all."""

    def __init__(self, model: Any, updates: int, member: Member, peak: float = 1) -> None:
        self._peak = peak
        self._updates = updates
        self._member = member
        named = trained(model)
        self._weights = list(named.values())
        by_size = sorted(zip(named, member.gradients, strict=True), key=lambda p: p[1].numel())
        own = dict(by_size[member.rank :: member.size])
        self._own = [(named[name], gradients) for name, gradients in own.items()]
        matrices = [name for name in own if "_proj" in name and "input_proj" not in name]
        self._momenta = [(named[name], torch.zeros_like(named[name])) for name in matrices]
        others = [named[name] for name in own if name not in matrices]
        self._adam = torch.optim.Adam(others, betas=(0.9, 0.98), fused=True)

    def step(self, loss: Tensor, update: int) -> None:
        gradients = torch.autograd.grad(loss, self._weights, materialize_grads=True)
        clipping = 1 / torch.nn.utils.get_total_norm(gradients).clamp(min=1)
        for gradient, pooled in zip(gradients, self._member.gradients, strict=True):
            torch.mul(gradient, clipping, out=pooled[self._member.rank])
        self._member.barrier.wait()
        for weight, pooled in self._own:
            weight.grad = pooled.mean(0)
        warm = (update + 1) / WARM_UP_UPDATES
        cool = (1 - update / self._updates) / COOL_DOWN_SHARE
        pace = self._peak * min(warm, cool, 1)
        self._adam.param_groups[0]["lr"] = pace * ADAM_RATE
        self._adam.step()
        self._move_matrices(pace * MATRIX_RATE)
        self._member.barrier.wait()

    @torch.no_grad()
    def _move_matrices(self, rate: float) -> None:
        for weight, momentum in self._momenta:
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 1 - MOMENTUM)
            direction = _orthogonal(weight.grad.lerp_(momentum, MOMENTUM))
            length = rate * max(1, weight.shape[-2] / weight.shape[-1]) ** 0.5
            weight.mul_(1 - rate * DECAY).sub_(direction, alpha=length)


def _orthogonal(matrices: Tensor) -> Tensor:
    if matrices.shape[-2] > matrices.shape[-1]:
        return _orthogonal(matrices.mT).mT
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    linear, cubic, quintic = FLATTENING
    for _ in range(REPETITIONS):
        gram = x @ x.mT
        curved = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, curved, x, beta=linear)
    return x.reshape(matrices.shape)
