"""Gradient accumulation, so that a few devices take the steps of a recipe's many.

`ms.Model` runs `AccumulateGradients` on each batch, in place of a whole training step. The callback
`AccumulationCallback` runs `ApplyGradients` after a step's last batch.

The *running statistics* are the parameters that each batch updates without gradients: batch
normalisation's means and variances, and the ranges of 8-bit activations.
"""

from typing import Any

from mindspore import Tensor, nn, ops
from mindspore.train import Callback

from mindspore_slb.modeling.parameters import (
    is_activation_range,
    is_bn_statistic,
    pack,
    unpack_into,
)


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
    become the mean of what the batches made of them. They stay on the device meanwhile. MindSpore
    calls each batch a step.
    """

    def __init__(self, accumulate: AccumulateGradients, network: nn.Cell) -> None:
        super().__init__()
        self.batches_per_step = accumulate.batches_per_step
        self.apply_gradients = ApplyGradients(accumulate)
        parameters = list(network.get_parameters())
        self.bn_statistics = [p for p in parameters if is_bn_statistic(p.name)]
        self.ranges = [p for p in parameters if is_activation_range(p.name)]
        self.batches_done = 0  # of the current step
        self.ranges_by_batch: list[Tensor] = []  # of the latest step

    def on_train_step_begin(self, _context: Any) -> None:
        """Before a step's first batch, remember the statistics that each batch will start from."""
        if self.batches_done == 0:
            self.bn_before_step = pack(self.bn_statistics)
            self.bn_sum = ops.zeros_like(self.bn_before_step)
            self.ranges_by_batch = []

    def on_train_step_end(self, _context: Any) -> None:
        """Record the statistics that a batch has left, and reset BN's for the next batch.

        After the step's last batch, update the weights and store the mean of BN's instead.
        """
        self.bn_sum = self.bn_sum + pack(self.bn_statistics)
        if self.ranges:
            self.ranges_by_batch.append(pack(self.ranges))
        self.batches_done += 1
        if self.batches_done < self.batches_per_step:
            unpack_into(self.bn_before_step, self.bn_statistics)
            return
        self.batches_done = 0
        self.apply_gradients()
        unpack_into(self.bn_sum / self.batches_per_step, self.bn_statistics)

    def store_mean_ranges(self) -> None:
        """Set the activations' ranges to their mean over the latest step, to score or to save.

        Training overwrites them with each batch and never reads them, so other steps need no mean.
        """
        if self.ranges_by_batch:
            means = ops.stack(self.ranges_by_batch, axis=1).asnumpy().mean(axis=1)
            unpack_into(Tensor(means), self.ranges)
