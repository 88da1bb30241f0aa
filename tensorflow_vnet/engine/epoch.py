"""Passes over the training data: an epoch of updates, and one that only measures BN."""

from typing import Any

import numpy as np
import tensorflow as tf

from common import watchdog
from common.errors import RunError
from common.logging import Log
from common.run.recalibration import mean_statistics
from tensorflow_vnet.dataloading import cases
from tensorflow_vnet.engine.checkpointing import State
from tensorflow_vnet.engine.optimizers import learning_rate


def train_one_epoch(state: State, epoch: int, log: Log) -> float:
    """Train for one epoch, and return the mean loss."""
    config, group, steps = state.step.config, state.step.group, state.steps_per_epoch
    pending, losses = [], []
    for number, (volumes, masks) in enumerate(state.batches(epoch), start=epoch * steps):
        rate = learning_rate(config, number, config.epochs * steps)
        pending.append(state.step(volumes, masks, rate))
        is_logged = number % config.log_every == 0
        # Reading a loss waits for the GPU, so it is put off until it is needed.
        if is_logged or (number + 1) % steps == 0 or group.device == "cpu":
            losses += [_checked(state, float(loss), number) for loss in pending]
            pending.clear()
        if is_logged:
            log.record([number], {"total_loss": str(losses[-1])})
        log.advance(config.batch_size * group.size, losses[-1] if losses else None)
        watchdog.heartbeat()
    if not np.isfinite(losses).any():
        raise RunError("the loss was not finite for a whole epoch. Leave out --amp.")
    return float(np.mean([loss for loss in losses if np.isfinite(loss)]))


def recalibrate(state: State, epoch: int) -> None:
    """Give BN the statistics of the current weights on an epoch's batches, in float32."""
    config, group, network = state.step.config, state.step.group, state.step.network
    statistics = [variable for variable in network.variables if not variable.trainable]

    def from_zero(batch: cases.Batch) -> Any:
        for variable in statistics:
            variable.assign(tf.zeros_like(variable))
        network(tf.constant(batch[0]), training=True)
        return tf.concat(statistics, 0).numpy()

    mean = mean_statistics(state.batches(epoch), from_zero, config.bn_decay, group)
    parts = tf.split(mean, [variable.shape[0] for variable in statistics])
    for variable, part in zip(statistics, parts, strict=True):
        variable.assign(part)


def _checked(state: State, loss: float, number: int) -> float:
    if not (np.isfinite(loss) or state.step.config.use_amp):
        raise RunError(
            f"the loss is not finite by step {number}; earlier checkpoints are kept. "
            "Start a run with a lower --base-lr."
        )
    return loss
