"""A moving average of the weights and of batch normalisation's statistics."""

import math

import paddle

from paddle_resnet.modeling.resnet import ResNet


class MovingAverage:
    """Keeps a second copy of the network's tensors, joined into the one vector `shadow`.

    During an epoch the network holds the trained values, and `shadow` their average. Between
    epochs the two are swapped, so whatever evaluates or saves the network gets the average.
    """

    def __init__(self, network: ResNet) -> None:
        self._tensors = network.get_trained_parameters() + network.get_bn_statistics()
        self.shadow: paddle.Tensor | None = None  # until the first swap

    def _join_tensors(self) -> paddle.Tensor:
        return paddle.concat([tensor.detach().flatten() for tensor in self._tensors])

    def swap(self) -> None:
        """Exchange the network's values with the shadow. The first call only copies them."""
        network_values = self._join_tensors()
        if self.shadow is not None:
            parts = self.shadow.split([math.prod(tensor.shape) for tensor in self._tensors])
            for tensor, values in zip(self._tensors, parts, strict=True):
                tensor.set_value(values.reshape(tensor.shape))
        self.shadow = network_values

    def update(self, decay: float) -> None:
        """Move the average towards the network's values, after a training step."""
        assert self.shadow is not None
        self.shadow += (1 - decay) * (self._join_tensors() - self.shadow)
