"""A moving average of the weights and of batch normalisation's statistics."""

import math

import paddle

from paddle_resnet.modeling.resnet import ResNet


class Average:
    """Between epochs the network holds the average, and `other` the weights that are trained.

    So whatever evaluates, saves or exports the network gets the average.
    """

    def __init__(self, network: ResNet) -> None:
        self._own = [p for p in network.parameters() if not p.stop_gradient] + network.statistics()
        self.other: paddle.Tensor | None = None  # in one vector, from the optimiser's first epoch

    def _joined(self) -> paddle.Tensor:
        return paddle.concat([tensor.detach().flatten() for tensor in self._own])

    def swap(self) -> None:
        held = self._joined()
        if self.other is not None:
            parts = self.other.split([math.prod(tensor.shape) for tensor in self._own])
            for tensor, values in zip(self._own, parts, strict=True):
                tensor.set_value(values.reshape(tensor.shape))
        self.other = held

    def update(self, decay: float) -> None:
        assert self.other is not None
        self.other += (1 - decay) * (self._joined() - self.other)
