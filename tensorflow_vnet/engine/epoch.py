"""One epoch of training."""

import numpy as np

from common import watchdog
from common.errors import RunError
from common.logging import Log
from tensorflow_vnet.dataloading import cases
from tensorflow_vnet.engine.checkpointing import State
from tensorflow_vnet.engine.optimizers import learning_rate


def train_one_epoch(state: State, epoch: int, log: Log) -> float:
    """Train for one epoch, and return the mean loss."""
    config, group, steps = state.step.config, state.step.group, state.steps_per_epoch
    batches = cases.training_batches(config, state.data.train, epoch, group.rank, group.size)
    pending, losses = [], []
    for number, (volumes, masks) in enumerate(batches, start=epoch * steps):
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


def _checked(state: State, loss: float, number: int) -> float:
    if not (np.isfinite(loss) or state.step.config.use_amp):
        raise RunError(
            f"the loss is not finite by step {number}; earlier checkpoints are kept. "
            "Start a run with a lower --base-lr."
        )
    return loss
