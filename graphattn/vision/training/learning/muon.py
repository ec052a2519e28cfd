"""Muon (Jordan et al. 2024) for the hidden weight matrices, with AdamW for all else.

torch's own came in 2.9, takes no convolutions, and works in bfloat16, which many CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from graphattn.core.tensors.devices import has_bfloat16

# A quintic that is steep at 0. Five rounds take every singular value to between 0.7 and 1.2.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ROUNDS = 5
# The root mean square of an update. It is about AdamW's (Liu et al. 2025), so one `lr` serves both.
UPDATE_SIZE = 0.2


def orthogonalise(matrices: Tensor) -> Tensor:
    """`(count, rows, columns)` with the same singular vectors, and singular values near 1.

    It is cheapest with no more rows than columns.
    """
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    if x.is_cuda and has_bfloat16(x.device):
        x = x.bfloat16()
    a, b, c = COEFFICIENTS
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    result: Tensor = x.to(matrices.dtype)
    return result


class Muon(Optimizer):
    """Steps `matrices` along their orthogonalised Nesterov momentum, and has `rest` do the others.

    The two are one optimiser, so that a loss scaler skips both or neither.
    """

    def __init__(self, matrices: Sequence[nn.Parameter], rest: AdamW) -> None:
        first = rest.param_groups[0]
        own = {"params": matrices, "momentum": first["betas"][0]}
        shared = {name: first[name] for name in ("lr", "weight_decay")}
        super().__init__([*rest.param_groups, own | shared], rest.defaults)
        self.rest, self.state = rest, rest.state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self.rest.step()
        group = self.param_groups[-1]
        lr, momentum = group["lr"], group["momentum"]
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients = [weight.grad for weight in weights]
        averages = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        updates = [t.contiguous() for t in torch._foreach_lerp(gradients, averages, momentum)]
        alike = defaultdict(list)  # views, which go through in one batch for each shape
        for matrix in (update.flatten(1) for update in updates):
            wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
            alike[wide.shape].append(wide)
        for (_, longer), matrices in alike.items():
            steps = orthogonalise(torch.stack(matrices)).mul_(UPDATE_SIZE * longer**0.5)
            torch._foreach_copy_(matrices, steps.unbind())
        torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        torch._foreach_add_(weights, updates, alpha=-lr)
