"""Muon (Jordan et al., 2024) on the convolutions, and AdamW on the other weights.

torch's own Muon takes only matrices, and cannot hold a kernel at a fixed norm.
"""

from collections.abc import Sequence
from typing import Any

import torch

_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 3
_ADAMW_SHARE = 0.2  # of the learning rate


def orthogonalised(matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bring the singular values near 1, by the Newton-Schulz iteration."""
    a, b, c = _QUINTIC
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix).to(dtype)
    x = x / (x.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


class Muon(torch.optim.Optimizer):
    """Batch normalisation undoes a kernel's scale, so a fixed norm takes weight decay's place."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], momentum: float, dtype: torch.dtype, **adamw: Any
    ) -> None:
        others = {"params": [p for p in parameters if p.ndim != 4], "lr_scale": _ADAMW_SHARE}
        self._adamw = torch.optim.AdamW([others], 0.0, **adamw)
        self._momentum, self._dtype = momentum, dtype
        kernels = {"params": [p for p in parameters if p.ndim == 4]}
        super().__init__([kernels, *self._adamw.param_groups], self._adamw.defaults)
        self._adamw.state = self.state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        kernels = self.param_groups[0]
        for kernel in (own for own in kernels["params"] if own.grad is not None):
            if not (state := self.state[kernel]):
                state["momentum_buffer"] = torch.zeros_like(kernel)
            velocity = state["momentum_buffer"]
            torch.add(kernel.grad, velocity, alpha=self._momentum, out=velocity)
            ahead = kernel.grad.add(velocity, alpha=self._momentum).movedim(1, 3)  # channels last
            update = orthogonalised(ahead.flatten(1), self._dtype).reshape(ahead.shape)
            kernel.mul_(len(kernel) ** 0.5 / kernel.norm().clamp(min=1e-12))
            kernel.add_(update.movedim(3, 1), alpha=-kernels["lr"])
        self._adamw.step()
