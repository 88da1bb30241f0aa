"""A moving average of the weights and of batch normalisation's statistics."""

import torch
from torch import nn


class MovingAverage:
    """Holds whichever of two sets of tensors is not in the network: the average or the trained.

    During an epoch the network has the trained weights, and `spare` their average. Between epochs
    they are swapped, so whatever evaluates, saves or exports the network gets the average.
    """

    def __init__(self, network: nn.Module) -> None:
        parameters = [weight.detach() for weight in network.parameters() if weight.requires_grad]
        statistics = [buffer for buffer in network.buffers() if buffer.is_floating_point()]
        self._in_network = parameters + statistics
        self.spare: list[torch.Tensor] = []  # empty until the first swap

    def swap(self) -> None:
        """Exchange the two sets. The first call starts the average from the network's values."""
        previous = [tensor.clone() for tensor in self._in_network]
        for tensor, spare in zip(self._in_network, self.spare, strict=False):
            tensor.copy_(spare)
        self.spare = previous

    def update(self, decay: float) -> None:
        """After a step, move the average towards the trained weights by `1 - decay`."""
        torch._foreach_lerp_(self.spare, self._in_network, 1 - decay)
