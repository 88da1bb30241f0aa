"""Gradient accumulation, so that a few devices take the steps of a recipe's many."""

from typing import Any

import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.train import Callback

from mindspore_slb.engine.calibration import is_bn_statistic
from mindspore_slb.modeling import slb


def statistics(network: nn.Cell) -> list[Any]:
    """Return BN's statistics and A8's ranges, which follow the batches."""
    ends = ("minimum", "maximum")
    return [p for p in network.get_parameters() if is_bn_statistic(p.name) or p.name.endswith(ends)]


class Accumulating(nn.TrainOneStepCell):
    """Adds a batch's share of the gradient to `sums`. `Updating` applies them."""

    def __init__(
        self, with_loss: nn.Cell, optimizer: nn.Optimizer, loss_scale: float, count: int
    ) -> None:
        super().__init__(with_loss, optimizer, sens=loss_scale / count)
        self.count, self.sums = count, self.weights.clone("sum", "zeros")

    def construct(self, *inputs: Tensor) -> Any:
        loss = self.network(*inputs)
        sens = ops.fill(loss.dtype, loss.shape, self.sens)
        gradients = self.grad(self.network, self.weights)(*inputs, sens)
        for index in range(len(self.sums)):
            ops.assign_add(self.sums[index], gradients[index])
        return loss


class Updating(nn.Cell):
    def __init__(self, step: Accumulating) -> None:
        super().__init__(auto_prefix=False)
        self.optimizer, self.reducer, self.sums = step.optimizer, step.grad_reducer, step.sums

    def construct(self) -> Any:
        gradients: tuple[Tensor, ...] = ()
        for total in self.sums:
            gradients += (total * 1,)
        done = self.optimizer(self.reducer(gradients))
        for total in self.sums:
            ops.assign(total, ops.zeros_like(total))
        return done


class Accumulation(Callback):
    """Updates after each `count` batches.

    They all start from the same statistics, which then take their mean, as on a device each.
    """

    def __init__(self, step: Accumulating, network: nn.Cell) -> None:
        super().__init__()
        self.count, self.update = step.count, Updating(step)
        self.statistics = statistics(network)
        self.before: list[Any] = []
        self.after: list[list[Any]] = []

    def _read(self) -> list[Any]:
        return [parameter.asnumpy().copy() for parameter in self.statistics]

    def on_train_step_begin(self, _context: Any) -> None:
        if not self.after:
            self.before = self._read()

    def on_train_step_end(self, _context: Any) -> None:
        self.after.append(self._read())
        values = self.before
        if len(self.after) == self.count:
            values = [np.mean(own, axis=0) for own in zip(*self.after, strict=True)]
            self.after = []
            self.update()
        for parameter, own in zip(self.statistics, values, strict=True):
            slb.assign(parameter, own)
