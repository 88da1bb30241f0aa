"""What happens around `ms.Model`'s steps, with or without data sinking."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import nn
from mindspore.train import Callback

from common import watchdog
from common.run.steps import Steps
from mindspore_slb.engine import checkpointing
from mindspore_slb.engine.schedules import Schedule
from mindspore_slb.modeling import slb


class SearchSchedule(Callback):
    """Sets the temperature and starts A8. `first_step` is the number of steps already done.

    `ms.Model` counts each of a step's `batches` as a step of its own.
    """

    def __init__(
        self, network: nn.Cell, schedule: Schedule, first_step: int = 0, batches: int = 1
    ) -> None:
        super().__init__()
        self.network, self.schedule, self.batches = network, schedule, batches
        self.first_step = self.step = first_step
        self.temperature: float | None = None
        self.quantises: bool | None = None

    def on_train_step_begin(self, _context: Any) -> None:
        if (temperature := self.schedule.temperature(self.step)) != self.temperature:
            slb.set_temperature(self.network, temperature)
        if (quantises := self.step >= self.schedule.config.act_quant_delay) != self.quantises:
            slb.quantise_activations(self.network, quantises)
        self.temperature, self.quantises = temperature, quantises

    def on_train_step_end(self, context: Any) -> None:
        self.step = self.first_step + context.original_args().cur_step_num // self.batches


class Monitor(Callback):
    """Logs the loss, stops if it is not finite, and saves inside an epoch when that is due.

    It calls `end_epoch` with each epoch's results.
    """

    def __init__(
        self,
        schedule: Schedule,
        steps: Steps,
        save: Callable[[list[float]], None],
        end_epoch: Callable[[dict[str, float]], None],
        batches: int = 1,
    ) -> None:
        super().__init__()
        self.schedule, self.steps, self.save, self.end_epoch = schedule, steps, save, end_epoch
        self.batches, self.of_step = batches, list[float]()
        self.rates = schedule.learning_rates()
        self.samples_per_step = schedule.config.batch_size * (schedule.config.replicas or 1)
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self.steps.begin(self.schedule.steps_per_epoch, self.samples_per_step)
        self.losses = list(map(float, self.steps.restore_replica_state().get("losses", ())))
        self.asked = time.perf_counter()

    def on_train_step_begin(self, _context: Any) -> None:
        self.steps.waited += time.perf_counter() - self.asked

    def on_train_step_end(self, context: Any) -> None:
        self.of_step.append(float(context.original_args().net_outputs.asnumpy()))
        watchdog.heartbeat()
        if len(self.of_step) == self.batches:
            self._end_step(float(np.mean(self.of_step, dtype=np.float32)))
            self.of_step = []
        self.asked = time.perf_counter()

    def _end_step(self, loss: float) -> None:
        steps, count = self.steps, self.schedule.steps_per_epoch
        epoch, index = steps.progress.next_epoch, steps.progress.step
        if not math.isfinite(loss):
            raise checkpointing.diverged(f"the loss of epoch {epoch + 1}, step {index + 1} is")
        self.losses.append(loss)
        record = {"train.loss": loss, "train.lr": float(self.rates[epoch * count + index])}
        record["train.temperature"] = self.schedule.temperature(epoch * count + index)
        line = f"epoch: {epoch + 1} step: {index + 1}, loss is {loss:.6f}"
        steps.log.record([epoch, index + 1], record, line)
        steps.log.advance(0, loss)
        if steps.end(loss, record["train.lr"]):
            self.save(self.losses)
        if index + 1 == count:
            self._finish(epoch, count)

    def _finish(self, epoch: int, count: int) -> None:
        results = {"loss": sum(self.losses) / len(self.losses), "ips": self.steps.speed()}
        step_ms = 1e3 * self.samples_per_step / results["ips"]
        line = f"epoch time: {step_ms * count:.3f} ms, per step time: {step_ms:.3f} ms"
        self.steps.log.record([epoch], {f"train.{k}": value for k, value in results.items()}, line)
        self.end_epoch(results)
        self._begin_epoch()
