"""What happens around `ms.Model`'s steps, with or without data sinking."""

import math
import time
from collections.abc import Callable
from typing import Any

from mindspore import nn
from mindspore.train import Callback

from common import watchdog
from common.logging import Log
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
    """Logs the loss, stops if it is not finite, and calls `end_epoch` with each epoch's results."""

    def __init__(
        self,
        schedule: Schedule,
        first_step: int,
        log: Log,
        end_epoch: Callable[[dict[str, float]], None],
        batches: int = 1,
    ) -> None:
        super().__init__()
        self.schedule, self.log, self.end_epoch = schedule, log, end_epoch
        self.first_step = self.step = first_step
        self.batches, self.of_step = batches, list[float]()
        self.rates = schedule.learning_rates()
        self.samples_per_step = schedule.config.batch_size * (schedule.config.replicas or 1)
        self.losses: list[float] = []
        self.started = time.perf_counter()

    def on_train_step_end(self, context: Any) -> None:
        facts, steps = context.original_args(), self.schedule.steps_per_epoch
        self.of_step.append(float(facts.net_outputs.asnumpy()))
        watchdog.heartbeat()
        if facts.cur_step_num % self.batches:
            return
        before, self.step = self.step, self.first_step + facts.cur_step_num // self.batches
        epoch, index = divmod(self.step - 1, steps)
        loss, self.of_step = sum(self.of_step) / self.batches, []
        if not math.isfinite(loss):
            raise checkpointing.diverged(f"the loss of epoch {epoch + 1}, step {index + 1} is")
        self.losses.append(loss)
        record = {"train.loss": loss, "train.lr": float(self.rates[self.step - 1])}
        record["train.temperature"] = self.schedule.temperature(self.step - 1)
        line = f"epoch: {epoch + 1} step: {index + 1}, loss is {loss:.6f}"
        self.log.record([epoch, index + 1], record, line)
        self.log.advance((self.step - before) * self.samples_per_step, loss)
        if index + 1 == steps:
            self._finish(epoch, steps)

    def _finish(self, epoch: int, steps: int) -> None:
        seconds = time.perf_counter() - self.started
        results = {"loss": sum(self.losses) / len(self.losses)}
        results["ips"] = steps * self.samples_per_step / seconds
        line = f"epoch time: {seconds * 1e3:.3f} ms, per step time: {seconds * 1e3 / steps:.3f} ms"
        self.log.record([epoch], {f"train.{key}": value for key, value in results.items()}, line)
        self.end_epoch(results)
        self.losses, self.started = [], time.perf_counter()
