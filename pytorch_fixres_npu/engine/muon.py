"""Muon (Jordan et al., 2024) on the convolutions, and AdamW on the other weights.

torch's own Muon takes only matrices, and cannot hold a kernel at a fixed norm.
"""

from collections.abc import Sequence
from typing import Any

import torch

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Jordan's
_NEWTON_SCHULZ_ITERATIONS = 3
_ADAMW_LR_SCALE = 0.2  # AdamW's learning rate over Muon's


def orthogonalise(matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bring a matrix's singular values near 1, by the Newton-Schulz iteration.

    With G = X @ X.T, each iteration computes X = a X + (b G + c G @ G) @ X.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]  # then the transpose has the smaller G
    x = (matrix.T if is_tall else matrix).to(dtype)
    x = x / (x.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.addmm(x, polynomial, x, beta=a)
    return x.T if is_tall else x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose updates are orthogonalised, for the kernels of convolutions.

    Batch normalisation undoes a kernel's scale, so a fixed norm takes weight decay's place. The
    first parameter group has the kernels. The second has the other weights, for an inner AdamW.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        momentum: float,
        dtype: torch.dtype,
        **adamw_options: Any,
    ) -> None:
        kernels = [parameter for parameter in parameters if parameter.ndim == 4]
        others = [parameter for parameter in parameters if parameter.ndim != 4]
        adamw_group = {"params": others, "lr_scale": _ADAMW_LR_SCALE}
        self._adamw = torch.optim.AdamW([adamw_group], lr=0.0, **adamw_options)
        self._momentum = momentum
        self._dtype = dtype
        super().__init__([{"params": kernels}, *self._adamw.param_groups], self._adamw.defaults)
        self._adamw.state = self.state  # so that one state dict holds both optimisers

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Bring each kernel to its fixed norm and update it, and then let AdamW take its step."""
        kernel_group = self.param_groups[0]
        for kernel in kernel_group["params"]:
            if kernel.grad is None:
                continue
            state = self.state[kernel]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(kernel)
            velocity = state["momentum_buffer"]
            torch.add(kernel.grad, velocity, alpha=self._momentum, out=velocity)
            nesterov = kernel.grad.add(velocity, alpha=self._momentum)
            # Channels-last memory has the axes in this order, so flattening copies nothing.
            nesterov = nesterov.movedim(1, 3)
            update = orthogonalise(nesterov.flatten(1), self._dtype).reshape(nesterov.shape)
            fixed_norm = len(kernel) ** 0.5  # about 1 for each output channel
            kernel.mul_(fixed_norm / kernel.norm().clamp(min=1e-12))
            kernel.add_(update.movedim(3, 1), alpha=-kernel_group["lr"])
        self._adamw.step()
