"""The learning rate and the temperature over a run. Steps and epochs here count from 0.

A search starts at a constant temperature, which then rises. When the search ends, at what Huawei's
reference calls the *end flag*, the convolutions are fixed and only the other layers train on.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from mindspore_slb.config import Config

_MAX_TEMPERATURE = 1e30  # float32 ends at 3e38
# The constants of the reference's learning rate schedules.
_COSINE_SHARE_OF_HALF_TURN = 0.94
_COSINE_FLOOR = 1e-5  # of the peak rate
_STEP_MILESTONES = (0.3, 0.6, 0.8)  # shares of the run
_STEP_FACTOR = 0.1


@dataclass(frozen=True)
class Schedule:
    config: Config
    steps_per_epoch: int

    @property
    def total_steps(self) -> int:
        return self.config.epochs * self.steps_per_epoch

    @property
    def fitting_epochs(self) -> int:
        """The number of first epochs that fit weights without gradient steps: 1 under --pretrained.

        The schedules of the learning rate and the temperature begin after them.
        """
        return 1 if self.config.pretrained else 0

    @property
    def gradient_epochs(self) -> int:
        """The number of epochs that train by gradient descent."""
        return self.config.epochs - self.fitting_epochs

    @property
    def cold_epochs(self) -> int:
        """The number of epochs before the temperature rises."""
        return self.fitting_epochs + int(self.gradient_epochs * self.config.t_start_time)

    @property
    def search_epochs(self) -> int:
        """The number of epochs before the end flag, or all epochs for a float network."""
        if self.config.is_float:
            return self.config.epochs
        until_end_time = self.gradient_epochs * self.config.t_end_time
        if self.config.t_schedule == "step":
            # Rounded first, since 100 x 0.55 is a little more than 55 in floating point.
            return self.fitting_epochs + math.ceil(round(until_end_time, 9))
        # Golden Stick sets the flag at the start of the last epoch before the end time.
        return self.fitting_epochs + max(int(until_end_time) - 1, 0)

    def check(self) -> None:
        """Refuse a search that would end before it begins, or whose temperature would overflow."""
        if self.search_epochs == 0:
            raise UsageError(
                f"with {self.config.epochs} epochs the end flag would come before the first step, "
                "and no convolution would learn. Raise --epochs, or pass --t-schedule step."
            )
        try:
            last_temperature = self.compute_temperature(self.total_steps - 1)
        except OverflowError:
            last_temperature = math.inf
        if last_temperature >= _MAX_TEMPERATURE:
            raise UsageError("the temperature would pass 1e30. Lower --t-factor.")

    def compute_learning_rates(self) -> NDArray[np.float32]:
        """Return the rate of each step of the run: a linear warm-up, and then the decay."""
        config = self.config
        gradient_steps = self.gradient_epochs * self.steps_per_epoch
        fitting_steps = self.total_steps - gradient_steps
        # For each step of the run, the number of gradient steps before it: 0 all through a fitting
        # epoch, and then 0, 1, 2 and so on.
        step = np.arange(-fitting_steps, gradient_steps).clip(0)
        warmup_steps = min(round(config.warmup_epochs * self.steps_per_epoch), gradient_steps)
        rising = config.lr_init + (config.lr - config.lr_init) * step / max(warmup_steps, 1)
        decaying = self._decay_learning_rate(step, warmup_steps, gradient_steps)
        return np.where(step < warmup_steps, rising, decaying).astype(np.float32)

    def _decay_learning_rate(self, step: NDArray[Any], warmup_steps: int, total_steps: int) -> Any:
        """Return the rates that --schedule gives these steps, once the warm-up is over."""
        config = self.config
        progress = (step - warmup_steps) / max(total_steps - warmup_steps, 1)  # from 0 to 1
        if config.schedule == "poly":
            return config.lr * (1 - progress) ** 2
        if config.schedule == "linear":
            return config.lr + (config.lr_end - config.lr) * progress
        if config.schedule == "cosine":  # the reference multiplies its cosine by a linear decay
            cosine = 1 + np.cos(_COSINE_SHARE_OF_HALF_TURN * np.pi * progress)
            return config.lr * ((1 - progress) * cosine / 2 + _COSINE_FLOOR)
        milestones = [share * total_steps for share in _STEP_MILESTONES]
        milestones_reached = np.searchsorted(milestones, step, side="right")
        return config.lr * _STEP_FACTOR**milestones_reached

    def compute_temperature(self, step: int) -> float:
        """Return the temperature at a step of the run, by the schedule of --t-schedule."""
        if self.config.t_schedule == "epoch":
            return self._compute_temperature_by_epoch(step // self.steps_per_epoch)
        return self._compute_temperature_by_step(step)

    def _compute_temperature_by_epoch(self, epoch: int) -> float:
        """Return an epoch's temperature under --t-schedule epoch.

        It starts at --t-start-val, and is multiplied by --t-factor in each epoch from
        --t-start-time to --t-end-time.
        """
        config = self.config
        epochs_until_end_time = self.fitting_epochs + int(self.gradient_epochs * config.t_end_time)
        # The number of epochs so far, this one included, in which the temperature has risen.
        rises = max(0, min(epoch + 1, epochs_until_end_time) - self.cold_epochs)
        return config.t_start_val * config.t_factor**rises

    def _compute_temperature_by_step(self, step: int) -> float:
        """Return a step's temperature under --t-schedule step.

        It rises geometrically from --t-start-val to --t-end-val, between the shares of the run that
        --t-start-time and --t-end-time give.
        """
        config = self.config
        fitting_steps = self.fitting_epochs * self.steps_per_epoch
        share_of_run = (step + 1 - fitting_steps) / max(self.total_steps - fitting_steps, 1)
        times = (config.t_start_time, config.t_end_time)
        share_of_rise = float(np.interp(share_of_run, times, (0, 1)))
        return float(config.t_start_val * (config.t_end_val / config.t_start_val) ** share_of_rise)
