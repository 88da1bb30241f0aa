"""A moving average of the weights and of batch normalisation's statistics."""

import torch
from torch import nn


class Average:
    """Between epochs the network holds the average, and `other` the weights that are trained.

    So whatever evaluates, saves or exports the network gets the average.
    """

    def __init__(self, network: nn.Module) -> None:
        statistics = [b for b in network.buffers() if b.is_floating_point()]
        self._own = [p.detach() for p in network.parameters() if p.requires_grad] + statistics
        self.other: list[torch.Tensor] = []  # empty until the first epoch of the optimiser

    def swap(self) -> None:
        held = [tensor.clone() for tensor in self._own]
        for own, other in zip(self._own, self.other, strict=False):
            own.copy_(other)
        self.other = held

    def update(self, decay: float) -> None:
        torch._foreach_lerp_(self.other, self._own, 1 - decay)
