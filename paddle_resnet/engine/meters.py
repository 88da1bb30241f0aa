"""Timing and naming the values of the log, as the parsers of NVIDIA's reference expect them."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from common import settings
from common.logging import Log
from paddle_resnet.config import Config

Batch = TypeVar("Batch")


class EpochTimer:
    """Times an epoch, and each *lap*: the steps between two lines of the log.

    A lap averages over its steps, since a GPU runs them asynchronously. `ips` is images a second.
    """

    def __init__(self, first_step: int = 0) -> None:
        self._epoch_start = time.perf_counter()
        self._lap_start = self._epoch_start
        self._lap_first_step = first_step
        self._lap_data_seconds = 0.0

    def time_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the batches, and add up how long the caller waits for them."""
        wait_start = time.perf_counter()
        for batch in batches:
            self._lap_data_seconds += time.perf_counter() - wait_start
            yield batch
            wait_start = time.perf_counter()

    def end_lap(self, steps_done: int, images_per_step: int) -> dict[str, float]:
        """Return the mean seconds of the lap's steps and its speed, and start the next lap."""
        now = time.perf_counter()
        steps = steps_done - self._lap_first_step
        batch_time = (now - self._lap_start) / steps
        data_time = self._lap_data_seconds / steps
        self._lap_start = now
        self._lap_first_step = steps_done
        self._lap_data_seconds = 0.0
        return {
            "data_time": data_time,
            "compute_time": batch_time - data_time,
            "batch_time": batch_time,
            "ips": images_per_step / batch_time,
        }

    def end_epoch(self, images: int) -> dict[str, float]:
        """Return the seconds and the speed of an epoch of that many images."""
        seconds = time.perf_counter() - self._epoch_start
        return {"epoch_time": seconds, "ips": images / seconds}


def format_for_log(split: str, values: Mapping[str, float]) -> dict[str, Any]:
    """Prefix each name with "train" or "val". The reference's parsers want `epoch_time` as text."""
    return {
        f"{split}.{name}": f"{value:.5f} s," if name == "epoch_time" else value
        for name, value in values.items()
    }


def drop_epoch_time(values: Mapping[str, float]) -> dict[str, float]:
    """Return an epoch's results for the run's history, which does not hold its duration."""
    return {name: value for name, value in values.items() if name != "epoch_time"}


def log_settings(log: Log, config: Config, start_epoch: int) -> None:
    """Write the PARAMETER record: every setting, also in the reference's name and form."""
    values = settings.to_dict(config)
    # A setting's aliases are the other names of its flag, the reference's among them.
    for name, rule in settings.get_rules(config).items():
        for alias in rule.aliases:
            values[alias] = values[name]
    # --lr is for one replica, and the reference logs the rate of all together.
    values["lr"] = config.lr * (config.replicas or 1)
    values["image_shape"] = list(config.batch_shape(1)[1:])  # of one image, in the layout used
    values["image_channel"] = config.channels
    values["start_epoch"] = start_epoch
    printed_line = None if config.show_config else ""  # None prints the record, and "" nothing
    log.record("PARAMETER", values, line=printed_line)
