"""Reading and logging the steps' losses, without making the host wait for a GPU after each."""

import math
import time

import tensorflow as tf

from common.run.steps import Steps
from tensorflow_epl_resnet.engine.training import DivergedError, Training

_STEPS_PER_READ = 10  # on a GPU; the run's curves read a loss at the same steps


def format_iteration_line(iteration: int, seconds: float) -> str:
    """Return the line that the reference prints after each step."""
    return f"[Iteration {iteration} ], Time: {seconds:.4} ."


class LossLog:
    """Gives each step of an epoch its record and its line, and stops a training that diverges.

    On a GPU the losses are read for several steps at once, whose lines then show their mean time.
    """

    def __init__(
        self, training: Training, steps: Steps, steps_per_epoch: int, earlier_losses: list[float]
    ) -> None:
        """`earlier_losses` are those of the epoch's steps before the run resumed."""
        self._log = steps.log
        self._epoch = training.progress.next_epoch
        self._first_iteration = self._epoch * steps_per_epoch  # as the log counts
        self._may_overflow = training.trainer.may_overflow
        self._steps_per_read = 1 if training.group.device == "cpu" else _STEPS_PER_READ
        self._finite_losses = earlier_losses
        self._unread_by_step: dict[int, tf.Tensor] = {}
        self._unread_seconds = 0.0

    def add(self, step: int, loss: tf.Tensor, seconds: float) -> None:
        """Take a step's loss, which may not be computed yet, and the time that the host spent."""
        self._unread_by_step[step] = loss
        self._unread_seconds += seconds
        if (self._first_iteration + step + 1) % self._steps_per_read == 0:
            self._log_unread()

    def read_losses(self) -> list[float]:
        """Wait for all steps so far, log them, and return the epoch's finite losses."""
        if self._unread_by_step:
            self._log_unread()
        return self._finite_losses

    def _log_unread(self) -> None:
        started = time.perf_counter()
        loss_by_step = {step: float(loss) for step, loss in self._unread_by_step.items()}
        seconds = self._unread_seconds + time.perf_counter() - started
        self._unread_by_step = {}
        self._unread_seconds = 0.0
        for step, loss in loss_by_step.items():
            iteration = self._first_iteration + step
            if math.isfinite(loss):
                self._finite_losses.append(loss)
            elif not self._may_overflow:
                raise DivergedError(f"the loss of step {iteration} is not finite")
            line = format_iteration_line(iteration, seconds / len(loss_by_step))
            self._log.record([self._epoch, step], {"train.loss": loss}, line)
            self._log.advance(0, loss)  # shows the loss; `Steps.end` moves the progress bar
