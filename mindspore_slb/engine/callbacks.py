"""What happens around `ms.Model`'s steps, with or without data sinking.

`ms.Model` calls each batch a step. Here a step is one update of the weights, which takes
`batches_per_step` batches when gradients are accumulated.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import nn
from mindspore.train import Callback

from common import watchdog
from common.run.steps import Steps
from mindspore_slb.engine.schedules import Schedule
from mindspore_slb.engine.training import DivergedError
from mindspore_slb.modeling import slb

EpochEnd = Callable[[dict[str, float]], None]  # takes the epoch's training loss and speed


class SearchSchedule(Callback):
    """Sets each step's temperature, and starts to quantise activations when that is due."""

    def __init__(
        self, network: nn.Cell, schedule: Schedule, first_step: int, batches_per_step: int
    ) -> None:
        super().__init__()
        self.network = network
        self.schedule = schedule
        self.first_step = first_step  # the run's steps before this call of `ms.Model.train`
        self.batches_per_step = batches_per_step
        self.step = first_step
        # What the network was last given, so that it is assigned only when it changes.
        self.temperature: float | None = None
        self.quantises_activations: bool | None = None

    def on_train_step_begin(self, _context: Any) -> None:
        """Give the network this step's temperature, and switch its 8-bit activations on if due."""
        temperature = self.schedule.compute_temperature(self.step)
        if temperature != self.temperature:
            slb.set_temperature(self.network, temperature)
            self.temperature = temperature
        quantises_activations = self.step >= self.schedule.config.act_quant_delay
        if quantises_activations != self.quantises_activations:
            slb.quantise_activations(self.network, active=quantises_activations)
            self.quantises_activations = quantises_activations

    def on_train_step_end(self, context: Any) -> None:
        """Bring `step` up to date, from MindSpore's count of the batches."""
        batches_done = context.original_args().cur_step_num
        self.step = self.first_step + batches_done // self.batches_per_step


class Monitor(Callback):
    """Logs each step's loss, stops if it is not finite, and marks the ends of the epochs.

    `steps` keeps the run's position, and says when a checkpoint inside an epoch is due. Then
    `save_mid_epoch` gets the epoch's losses so far.
    """

    def __init__(
        self,
        schedule: Schedule,
        steps: Steps,
        save_mid_epoch: Callable[[list[float]], None],
        end_epoch: EpochEnd,
        batches_per_step: int,
    ) -> None:
        super().__init__()
        self.schedule = schedule
        self.steps = steps
        self.save_mid_epoch = save_mid_epoch
        self.end_epoch = end_epoch
        self.batches_per_step = batches_per_step
        self.batch_losses: list[float] = []  # of the current step
        self.learning_rates = schedule.compute_learning_rates()
        self.samples_per_step = schedule.config.batch_size * (schedule.config.replicas or 1)
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        """Start counting an epoch's steps. If the run resumes inside it, take its saved losses."""
        self.steps.begin(self.schedule.steps_per_epoch, self.samples_per_step)
        # The state that this rank saved inside the epoch, which is {} unless the run resumes there.
        saved_losses = self.steps.restore_replica_state().get("losses", ())
        self.step_losses = [float(loss) for loss in saved_losses]
        self.waiting_since = time.perf_counter()  # for the next batch

    def on_train_step_begin(self, _context: Any) -> None:
        """Add the time since the last batch to the time that was spent waiting for data."""
        self.steps.waited += time.perf_counter() - self.waiting_since

    def on_train_step_end(self, context: Any) -> None:
        """Note a batch's loss, and end the step if this was its last batch."""
        self.batch_losses.append(float(context.original_args().net_outputs.asnumpy()))
        watchdog.heartbeat()
        if len(self.batch_losses) == self.batches_per_step:
            self._end_step(float(np.mean(self.batch_losses, dtype=np.float32)))
            self.batch_losses = []
        self.waiting_since = time.perf_counter()

    def _end_step(self, loss: float) -> None:
        """Log a step, save a checkpoint if one is due, and end the epoch after its last step."""
        epoch = self.steps.progress.next_epoch  # from 0
        step_in_run = epoch * self.schedule.steps_per_epoch + self.steps.progress.step  # from 0
        step_number = self.steps.progress.step + 1  # in the epoch, from 1
        if not math.isfinite(loss):
            raise DivergedError(f"the loss of epoch {epoch + 1}, step {step_number} is")
        self.step_losses.append(loss)
        learning_rate = float(self.learning_rates[step_in_run])
        record = {
            "train.loss": loss,
            "train.lr": learning_rate,
            "train.temperature": self.schedule.compute_temperature(step_in_run),
        }
        line = f"epoch: {epoch + 1} step: {step_number}, loss is {loss:.6f}"
        self.steps.log.record([epoch, step_number], record, line)
        self.steps.log.advance(0, loss)  # shows the loss, and moves the progress bar by 0 images
        # This counts the step, and moves the progress bar.
        is_save_due = self.steps.end(loss, learning_rate)
        if is_save_due:
            self.save_mid_epoch(self.step_losses)
        if step_number == self.schedule.steps_per_epoch:
            self._finish_epoch(epoch)

    def _finish_epoch(self, epoch: int) -> None:
        """Log the epoch's mean loss and speed, pass them to `end_epoch`, and begin the next."""
        images_per_second = self.steps.speed()
        results = {"loss": sum(self.step_losses) / len(self.step_losses), "ips": images_per_second}
        step_ms = 1e3 * self.samples_per_step / images_per_second
        epoch_ms = step_ms * self.schedule.steps_per_epoch
        line = f"epoch time: {epoch_ms:.3f} ms, per step time: {step_ms:.3f} ms"
        record = {f"train.{name}": value for name, value in results.items()}
        self.steps.log.record([epoch], record, line)
        self.end_epoch(results)
        self._begin_epoch()
