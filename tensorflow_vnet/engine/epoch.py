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
from tensorflow_vnet.engine.optimizers import compute_learning_rate


def train_one_epoch(state: State, steps: Steps, save: Callable[[], None]) -> dict[str, float]:
    """Do the epoch's remaining steps; return its mean "loss", and volumes a second as "ips".

    `steps` times the steps and says when a checkpoint is due, which `save` then writes.
    """
    config = state.config
    epoch = state.progress.next_epoch
    step_count = state.steps_per_epoch
    losses: list[float] = []
    unread_losses: list[tf.Tensor] = []  # reading one waits for the GPU, so that is put off
    batches = steps.time_batches(state.load_batches(epoch, state.progress.step))
    # A run that resumes within an epoch gets back this rank's statistics and losses so far.
    if saved := steps.restore_replica_state():
        _set_statistics(state, saved["statistics"])
        losses = saved["losses"].tolist()

    remaining_steps = steps.begin(step_count, config.batch_size * state.group.size)
    for step, (volumes, masks) in zip(remaining_steps, batches, strict=True):
        global_step = epoch * step_count + step
        rate = compute_learning_rate(config, global_step, config.epochs * step_count)
        loss = state.step(volumes, masks, rate)
        unread_losses.append(loss)
        is_save_due = steps.end(loss, rate)
        is_log_due = global_step % config.log_every == 0
        is_last = step + 1 == step_count
        if is_log_due or is_save_due or is_last or state.group.device == "cpu":
            losses += [_read_loss(state, unread, global_step) for unread in unread_losses]
            unread_losses.clear()
            # This shows the loss beside the progress bar, and moves the bar by no samples.
            steps.log.advance(0, losses[-1])
        if is_log_due:
            steps.log.record([global_step], {"total_loss": str(losses[-1])})
        watchdog.heartbeat()
        if is_save_due:
            steps.save({"statistics": _get_statistics(state), "losses": losses}, save)

    finite_losses = [value for value in losses if np.isfinite(value)]
    if not finite_losses:
        raise RunError("the loss was not finite for a whole epoch. Leave out --amp.")
    return {"loss": float(np.mean(finite_losses)), "ips": steps.speed()}


def _read_loss(state: State, loss: tf.Tensor, global_step: int) -> float:
    """Return a loss as a number. Only under --amp, which skips such steps, may it overflow."""
    value = float(loss)
    if not np.isfinite(value) and not state.config.use_amp:
        raise RunError(
            f"the loss is not finite by step {global_step}; earlier checkpoints are kept. "
            "Start a run with a lower --base-lr."
        )
    return value


def _get_statistics(state: State) -> Any:
    """Return all of batch normalisation's moving means and variances as one vector."""
    return np.concatenate([variable.numpy() for variable in state.statistics])


def _set_statistics(state: State, vector: Any) -> None:
    """Assign a vector that is laid out as that of `_get_statistics`."""
    start = 0
    for variable in state.statistics:
        end = start + variable.shape[0]
        variable.assign(vector[start:end].astype(np.float32))
        start = end


def recalibrate(state: State, epoch: int) -> None:
    """Measure batch normalisation's statistics anew on an epoch's batches, in float32."""

    def measure_from_zero(batch: cases.Batch) -> Any:
        """Return the moving statistics after one batch, starting from zeros.

        They are then the batch's own statistics times (1 - decay).
        """
        for variable in state.statistics:
            variable.assign(tf.zeros_like(variable))
        volumes, _ = batch
        state.step.network(tf.constant(volumes), training=True)
        return _get_statistics(state)

    batches = state.load_batches(epoch)
    means = average_statistics(batches, measure_from_zero, state.config.bn_decay, state.group)
    _set_statistics(state, means)
