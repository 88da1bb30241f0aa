"""The learning rate and the temperature over a run. Steps and epochs here count from 0."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from mindspore_slb.config import FLOAT, Config


@dataclass(frozen=True)
class Schedule:
    config: Config
    steps_per_epoch: int

    @property
    def steps(self) -> int:
        return self.config.epochs * self.steps_per_epoch

    @property
    def fitted_epochs(self) -> int:
        """Under --pretrained the first epoch takes no steps, and the schedule begins after it."""
        return int(bool(self.config.pretrained))

    @property
    def _epochs(self) -> int:
        return self.config.epochs - self.fitted_epochs

    def learning_rates(self) -> NDArray[np.float32]:
        config, steps = self.config, self._epochs * self.steps_per_epoch
        step = np.arange(steps - self.steps, steps).clip(0)
        warm_up = min(round(config.warmup_epochs * self.steps_per_epoch), steps)
        done = (step - warm_up) / max(steps - warm_up, 1)
        drops = sum(step >= share * steps for share in (0.3, 0.6, 0.8))
        later = {
            "poly": config.lr * (1 - done) ** 2,
            "linear": config.lr + (config.lr_end - config.lr) * done,
            "cosine": config.lr * ((1 - done) * (1 + np.cos(0.94 * np.pi * done)) / 2 + 1e-5),
            "steps": config.lr * 0.1**drops,
        }[config.schedule]
        rising = config.lr_init + (config.lr - config.lr_init) * step / max(warm_up, 1)
        return np.where(step < warm_up, rising, later).astype(np.float32)

    @property
    def cold_epochs(self) -> int:
        """The epochs before the temperature rises."""
        return self.fitted_epochs + int(self._epochs * self.config.t_start_time)

    @property
    def search_epochs(self) -> int:
        """The number of epochs before the search ends (the reference's end flag)."""
        config = self.config
        if config.quant_type == FLOAT:
            return config.epochs
        if config.t_schedule == "step":
            return self.fitted_epochs + math.ceil(round(self._epochs * config.t_end_time, 9))
        return self.fitted_epochs + max(int(self._epochs * config.t_end_time) - 1, 0)

    def check(self) -> None:
        if not self.search_epochs:
            raise UsageError(
                f"with {self.config.epochs} epochs the end flag would come before the first step, "
                "and no convolution would learn. Raise --epochs, or pass --t-schedule step."
            )
        try:
            is_finite = self.temperature(self.steps - 1) < 1e30
        except OverflowError:
            is_finite = False
        if not is_finite:
            raise UsageError("the temperature would pass 1e30. Lower --t-factor.")

    def temperature(self, step: int) -> float:
        config = self.config
        if config.t_schedule == "epoch":
            last = self.fitted_epochs + int(self._epochs * config.t_end_time)
            epoch = min(step // self.steps_per_epoch + 1, last)
            return config.t_start_val * config.t_factor ** max(0, epoch - self.cold_epochs)
        span = (config.t_start_time, config.t_end_time)
        skipped = self.fitted_epochs * self.steps_per_epoch
        risen = float(np.interp((step + 1 - skipped) / max(self.steps - skipped, 1), span, (0, 1)))
        return float(config.t_start_val * (config.t_end_val / config.t_start_val) ** risen)
