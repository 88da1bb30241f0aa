"""Passes over the training data: an epoch of updates, and one that only measures BN."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from common import watchdog
from common.errors import RunError
from common.run.recalibration import average_statistics
from common.run.steps import Steps
from tensorflow_vnet.dataloading import cases
from tensorflow_vnet.engine.checkpointing import State
from tensorflow_vnet.engine.optimizers import learning_rate


def train_one_epoch(state: State, steps: Steps, save: Callable[[], None]) -> dict[str, float]:
    """Do the steps that are left of the epoch; return the mean loss of all, and the speed."""
    config, group, count = state.step.config, state.step.group, state.steps_per_epoch
    epoch, pending, losses = state.progress.next_epoch, list[Any](), list[float]()
    batches = steps.time_batches(state.batches(epoch, state.progress.step))
    if own := steps.restore_replica_state():
        _set_statistics(state, own["statistics"])
        losses = own["losses"].tolist()
    for step, batch in zip(
        steps.begin(count, config.batch_size * group.size), batches, strict=True
    ):
        number = epoch * count + step
        rate = learning_rate(config, number, config.epochs * count)
        pending.append(state.step(*batch, rate))
        is_logged, is_due = number % config.log_every == 0, steps.end(pending[-1], rate)
        # Reading a loss waits for the GPU, so it is put off until it is needed.
        if is_logged or is_due or step + 1 == count or group.device == "cpu":
            losses += [_checked(state, float(loss), number) for loss in pending]
            pending.clear()
            steps.log.advance(0, losses[-1])
        if is_logged:
            steps.log.record([number], {"total_loss": str(losses[-1])})
        watchdog.heartbeat()
        if is_due:
            steps.save({"statistics": _statistics(state), "losses": losses}, save)
    if not np.isfinite(losses).any():
        raise RunError("the loss was not finite for a whole epoch. Leave out --amp.")
    loss = float(np.mean([loss for loss in losses if np.isfinite(loss)]))
    return {"loss": loss, "ips": steps.speed()}


def _statistics(state: State) -> Any:
    return np.concatenate([np.zeros(0, np.float32), *(v.numpy() for v in state.statistics)])


def _set_statistics(state: State, values: Any) -> None:
    for variable in state.statistics:
        own, values = np.split(values, [variable.shape[0]])
        variable.assign(own.astype(np.float32))


def recalibrate(state: State, epoch: int) -> None:
    """Give BN the statistics of the current weights on an epoch's batches, in float32."""
    config, group = state.step.config, state.step.group

    def from_zero(batch: cases.Batch) -> Any:
        for variable in state.statistics:
            variable.assign(tf.zeros_like(variable))
        state.step.network(tf.constant(batch[0]), training=True)
        return _statistics(state)

    _set_statistics(
        state, average_statistics(state.batches(epoch), from_zero, config.bn_decay, group)
    )


def _checked(state: State, loss: float, number: int) -> float:
    if not (np.isfinite(loss) or state.step.config.use_amp):
        raise RunError(
            f"the loss is not finite by step {number}; earlier checkpoints are kept. "
            "Start a run with a lower --base-lr."
        )
    return loss
