"""The reference's step and epoch records."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from common import settings
from common.logging import Log
from paddle_resnet.config import Config

Item = TypeVar("Item")


class Clock:
    """Times an epoch. A lap averages over its steps, since a GPU runs them asynchronously."""

    def __init__(self, first_step: int = 0) -> None:
        self.started = self._lap_started = time.perf_counter()
        self._waited = 0.0
        self._lap_step = first_step

    def waiting_for(self, items: Iterable[Item]) -> Iterator[Item]:
        asked = time.perf_counter()
        for item in items:
            self._waited += time.perf_counter() - asked
            yield item
            asked = time.perf_counter()

    def lap(self, step: int, samples_per_step: int) -> dict[str, float]:
        now, steps = time.perf_counter(), step - self._lap_step
        batch_time, data_time = (now - self._lap_started) / steps, self._waited / steps
        self._lap_started, self._waited, self._lap_step = now, 0.0, step
        return {
            "data_time": data_time,
            "compute_time": batch_time - data_time,
            "batch_time": batch_time,
            "ips": samples_per_step / batch_time,
        }

    def total(self, samples: int) -> dict[str, float]:
        seconds = time.perf_counter() - self.started
        return {"epoch_time": seconds, "ips": samples / seconds}


def keyed(mode: str, values: Mapping[str, float]) -> dict[str, Any]:
    """Prefix values with their split. The reference's parsers want `epoch_time` as text."""
    return {f"{mode}.{k}": f"{v:.5f} s," if k == "epoch_time" else v for k, v in values.items()}


def for_history(values: Mapping[str, float]) -> dict[str, float]:
    """Return an epoch's results without its duration, which only the reference's log has."""
    return {name: value for name, value in values.items() if name != "epoch_time"}


def log_settings(log: Log, config: Config, start_epoch: int) -> None:
    """The PARAMETER record, with the reference's names and derived values."""
    values = settings.to_dict(config)
    values |= {
        alias: values[n] for n, r in settings.get_rules(config).items() for alias in r.aliases
    }
    values["lr"] = config.lr * (config.replicas or 1)
    values["image_shape"] = list(config.batch_shape(1)[1:])
    values |= {"image_channel": config.channels, "start_epoch": start_epoch}
    log.record("PARAMETER", values, line=None if config.show_config else "")
