"""Muon (Jordan et al., 2024) on the convolutions, and AdamW on the other weights.

torch's own Muon takes only matrices, and cannot hold a kernel at a fixed norm.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Jordan's
_NEWTON_SCHULZ_ITERATIONS = 3
_ADAMW_LR_SCALE = 0.2  # AdamW's learning rate over Muon's


def orthogonalise(matrices: torch.Tensor) -> None:
    """Bring the singular values of a stack of wide matrices near 1, in place.

    With G = X @ X.T and P = b G + c G @ G, a Newton-Schulz iteration multiplies X by a + P. G is
    far smaller than X, so the iterations update only G, and X is multiplied once by their product.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    gram = torch.bmm(x, x.mT)
    product = torch.eye(x.shape[1], dtype=x.dtype, device=x.device).expand_as(gram)
    for iteration in range(1, _NEWTON_SCHULZ_ITERATIONS + 1):
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        product = torch.baddbmm(product, polynomial, product, beta=a)
        if iteration < _NEWTON_SCHULZ_ITERATIONS:  # the next G is (a + P) @ G @ (a + P)
            gram = torch.baddbmm(gram, polynomial, gram, beta=a)
            gram = torch.baddbmm(gram, gram, polynomial, beta=a)
    # Not bmm's `out`: for a transposed stack in bfloat16, a CPU would take a hundred times as long.
    matrices.copy_(torch.bmm(product, x))


def open_residual_branches(network: torch.nn.Module) -> None:
    """Give a scale of 1 to each batch normalisation of a new network that starts at 0.

    timm starts the last one of each residual branch at 0, which steadies SGD. Muon's steps have a
    fixed size and need no such help, and a short training would spend its first epochs on it.
    """
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d) and module.affine and not module.weight.any():
            torch.nn.init.ones_(module.weight)


class _Stacks:
    """Room for the kernels' updates, with those of one shape stacked, to be computed together."""

    def __init__(self, kernels: Sequence[torch.Tensor], dtype: torch.dtype) -> None:
        self.matrices: list[torch.Tensor] = []  # a stack for each shape
        slots = {}
        for shape, count in Counter(kernel.shape for kernel in kernels).items():
            outputs, inputs, *window = shape
            # Channels-last memory has the axes in this order, so copying into it is quick.
            stack = kernels[0].new_empty((count, outputs, *window, inputs), dtype=dtype)
            slots[shape] = iter(stack.movedim(4, 2))
            matrices = stack.flatten(2)
            is_tall = outputs > matrices.shape[2]  # then the transpose has the smaller G
            self.matrices.append(matrices.mT if is_tall else matrices)
        # For each kernel, its place in a stack, in the kernel's own shape.
        self.updates = [next(slots[kernel.shape]) for kernel in kernels]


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
        self._stacks: _Stacks | None = None
        super().__init__([{"params": kernels}, *self._adamw.param_groups], self._adamw.defaults)
        self._adamw.state = self.state  # so that one state dict holds both optimisers

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the kernels, and then let AdamW take its step."""
        kernel_group = self.param_groups[0]
        kernels = [kernel for kernel in kernel_group["params"] if kernel.grad is not None]
        if kernels:
            self._update_kernels(kernels, kernel_group["lr"])
        self._adamw.step()

    def _update_kernels(self, kernels: list[Any], lr: float) -> None:
        """Bring each kernel to its fixed norm and update it.

        A `_foreach` operation takes all kernels in one call, since a GPU waits for Python.
        """
        for kernel in kernels:
            if not self.state[kernel]:
                self.state[kernel]["momentum_buffer"] = torch.zeros_like(kernel)
        gradients = [kernel.grad for kernel in kernels]
        velocities = [self.state[kernel]["momentum_buffer"] for kernel in kernels]
        torch._foreach_mul_(velocities, self._momentum)
        torch._foreach_add_(velocities, gradients)
        updates = torch._foreach_add(gradients, velocities, alpha=self._momentum)  # Nesterov's

        # The same kernels have a gradient in each step, so the stacks are made once.
        if self._stacks is None:
            self._stacks = _Stacks(kernels, self._dtype)
        stacks = self._stacks
        torch._foreach_copy_(stacks.updates, updates)
        for matrices in stacks.matrices:
            orthogonalise(matrices)
        torch._foreach_copy_(updates, stacks.updates)

        fixed_norms = [len(kernel) ** 0.5 for kernel in kernels]  # about 1 for each output channel
        excesses = torch._foreach_div(torch._foreach_norm(kernels), fixed_norms)
        torch._foreach_clamp_min_(excesses, 1e-12)
        torch._foreach_div_(kernels, excesses)
        torch._foreach_add_(kernels, updates, alpha=-lr)
