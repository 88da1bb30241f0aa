"""Gradient accumulation, so that a few devices take the steps of a recipe's many.

`ms.Model` runs `AccumulateGradients` on each batch, in place of a whole training step. The callback
`AccumulationCallback` runs `ApplyGradients` after a step's last batch.

The *running statistics* are the parameters that each batch updates without gradients: batch
normalisation's means and variances, and the ranges of 8-bit activations.
"""

from typing import Any

import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.train import Callback
from numpy.typing import NDArray

from mindspore_slb.modeling.parameters import assign, find_running_statistics

Statistics = list[NDArray[Any]]  # the values of each running statistic


class AccumulateGradients(nn.TrainOneStepCell):
    """Adds a batch's gradients, divided by `batches_per_step`, to `sums`, and returns its loss."""

    def __init__(
        self, with_loss: nn.Cell, optimizer: nn.Optimizer, loss_scale: float, batches_per_step: int
    ) -> None:
        """`with_loss` is the network joined with its loss.

        MindSpore's `sens` is the gradient with which the backward pass starts, so it scales all
        others.
        """
        super().__init__(with_loss, optimizer, sens=loss_scale / batches_per_step)
        self.batches_per_step = batches_per_step
        self.sums = self.weights.clone(prefix="sum", init="zeros")

    def construct(self, *inputs: Tensor) -> Any:
        """Add one batch's gradients to `sums`, and return its loss. The weights do not change."""
        loss = self.network(*inputs)
        loss_gradient = ops.fill(loss.dtype, loss.shape, self.sens)
        gradients = self.grad(self.network, self.weights)(*inputs, loss_gradient)
        for index in range(len(self.sums)):
            ops.assign_add(self.sums[index], gradients[index])
        return loss


class ApplyGradients(nn.Cell):
    """Averages the accumulated gradients over the ranks, takes a step, and clears them."""

    def __init__(self, accumulate: AccumulateGradients) -> None:
        super().__init__(auto_prefix=False)
        self.optimizer = accumulate.optimizer
        self.grad_reducer = accumulate.grad_reducer
        self.sums = accumulate.sums

    def construct(self) -> Any:
        gradients: tuple[Tensor, ...] = ()
        for gradient_sum in self.sums:
            gradients += (gradient_sum * 1,)  # a copy, since the sum is cleared below
        result = self.optimizer(self.grad_reducer(gradients))
        for gradient_sum in self.sums:
            ops.assign(gradient_sum, ops.zeros_like(gradient_sum))
        return result


class AccumulationCallback(Callback):
    """Applies the gradients after a step's last batch, and handles the running statistics.

    As if each batch had a device of its own, they all start from the same statistics, which then
    become the mean of what the batches made of them. MindSpore calls each batch a step.
    """

    def __init__(self, accumulate: AccumulateGradients, network: nn.Cell) -> None:
        super().__init__()
        self.batches_per_step = accumulate.batches_per_step
        self.apply_gradients = ApplyGradients(accumulate)
        self.parameters = find_running_statistics(network)
        self.before_step: Statistics = []
        self.after_each_batch: list[Statistics] = []

    def on_train_step_begin(self, _context: Any) -> None:
        """Before a step's first batch, remember the statistics that each batch will start from."""
        is_first_batch = not self.after_each_batch
        if is_first_batch:
            self.before_step = self._read_statistics()

    def on_train_step_end(self, _context: Any) -> None:
        """Record the statistics that a batch has left, and reset them for the next batch.

        After the step's last batch, update the weights and store the mean of those statistics
        instead.
        """
        self.after_each_batch.append(self._read_statistics())
        if len(self.after_each_batch) < self.batches_per_step:
            self._write_statistics(self.before_step)
            return
        by_statistic = zip(*self.after_each_batch, strict=True)
        means = [np.mean(values, axis=0) for values in by_statistic]
        self.after_each_batch = []
        self.apply_gradients()
        self._write_statistics(means)

    def _read_statistics(self) -> Statistics:
        return [parameter.asnumpy().copy() for parameter in self.parameters]

    def _write_statistics(self, statistics: Statistics) -> None:
        for parameter, values in zip(self.parameters, statistics, strict=True):
            assign(parameter, values)
