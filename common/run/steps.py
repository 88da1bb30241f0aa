"""The steps of a training: which are left, their curves, and when to save or to stop."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, SupportsFloat, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tqdm import tqdm

from common import signals
from common.logging import Log
from common.protocols import ProcessGroup, RunConfig
from common.run.training_state import TrainingState

Batch = TypeVar("Batch")
POINT = ("step", "step.loss", "step.lr", "step.ips", "step.data_wait")
_FEWEST_STEPS, _MOST_POINTS = 10, 5000  # between two points, and in a run
_AGREEING_SECONDS = 1  # ranks exchange their news this seldom, since it makes a device wait
_REPORTING_SECONDS = 60


class Steps:
    """An app's loop calls `begin`, then `end` after each step, and `save` whenever that says so."""

    def __init__(
        self, config: RunConfig, group: ProcessGroup, log: Log, progress: TrainingState
    ) -> None:
        self.config, self.group, self.log, self.progress = config, group, log, progress
        self.replica = (group.rank, group.size)  # this rank's, and their number
        self.signals: list[int] = []  # gets the signal to stop, if this rank receives it
        self.waited = 0.0  # seconds, for data, since the last point
        self._stop = self._done = self._agreed_after = 0
        self._stride = 1
        self._started = self._saved = self._agreed = self._reported = time.perf_counter()

    def begin(self, count: int, per_step: int) -> range:
        """Return the steps that are left of an epoch of `count`, each of that many samples."""
        self.count, self._per_step, self._first = count, per_step, self.progress.step
        self._began = self._lap_began = time.perf_counter()
        self._lap_first, self.waited = self._first, 0.0
        self._started = self._started if self._done else self._began
        return range(self._first, count)

    def restore_replica_state(self) -> dict[str, NDArray[Any]]:
        """Return what this replica gave to `save`, if the run resumes inside this epoch."""
        (index, count), tables = self.replica, self.progress.by_replica.items()
        return {name: rows[index] if len(rows) == count else rows.mean(0) for name, rows in tables}

    def time_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self.waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def speed(self) -> float:
        """Return this epoch's samples a second."""
        seconds = time.perf_counter() - self._began
        return (self.progress.step - self._first) * self._per_step / seconds

    def end(self, loss: SupportsFloat, lr: float | Callable[[], SupportsFloat]) -> bool:
        """Count a step, and return whether to `save` now. It seldom reads `loss` from a device."""
        progress, total = self.progress, self.config.epochs * self.count
        progress.step, self._done = progress.step + 1, self._done + 1
        number = progress.next_epoch * self.count + progress.step
        self.log.advance(self._per_step)
        if number % max(_FEWEST_STEPS, total // _MOST_POINTS) == 0:
            self._add_point(number, float(loss), float(lr() if callable(lr) else lr))
        if (now := time.perf_counter()) > self._reported + _REPORTING_SECONDS:
            left = tqdm.format_interval((now - self._started) / self._done * (total - number))
            self.log.info_on_pipe(f"Step {number} of {total}: about {left} left")
            self._reported = now
        is_time = self.group.size == 1 or self._done >= self._agreed_after + self._stride
        return is_time and progress.step < self.count and self._agree()

    def _add_point(self, number: int, loss: float, lr: float) -> None:
        now, steps = time.perf_counter(), self.progress.step - self._lap_first
        seconds = now - self._lap_began
        point = [number, loss, lr, steps * self._per_step / seconds, self.waited / seconds]
        self.progress.points.append(point)
        self.log.add_events(dict(zip(POINT, point, strict=True)))
        self._lap_began, self._lap_first, self.waited = now, self.progress.step, 0.0

    def _agree(self) -> bool:
        """A signal to any rank counts, and the main rank's clock."""
        now, interval = time.perf_counter(), 60 * self.config.save_minutes
        rate = (self._done - self._agreed_after) / (now - self._agreed)
        stride = min(int(rate * min(_AGREEING_SECONDS, interval)), 2 * self._stride)
        news = np.zeros(2 + self.group.size)
        news[:2] = (now >= self._saved + interval, stride) if self.group.is_main else 0
        news[2 + self.group.rank] = sum(self.signals)
        if self.group.size > 1:
            news = self.group.all_reduce_sum(news)
        self._stride, self._stop = max(1, int(news[1])), int(news[2:].max())
        self._agreed, self._agreed_after = now, self._done
        return bool(news[0] or self._stop)

    def save(
        self, own: Mapping[str, ArrayLike], write: Callable[[], None], is_sharded: bool = False
    ) -> None:
        """Keep each replica's `own` values, and `write` on the main rank or, if sharded, on all.

        Where several ranks make up a replica, their values are added. After a signal, this stops.
        """
        for name, values in own.items():
            rows = np.zeros((self.replica[1], *np.shape(values)))
            rows[self.replica[0]] = values
            self.progress.by_replica[name] = self.group.all_reduce_sum(rows) if rows.size else rows
        self.progress.log_mark = self.log.get_position()
        if self.group.is_main or is_sharded:
            write()
        self.group.barrier()
        self._saved = time.perf_counter()
        if not self._stop:  # a signal may have come while it saved
            self._agree()
        if self._stop:
            self.log.info(f"Saved the checkpoint {self.progress.name} of {self.config.out}")
            try:
                self.group.barrier()
            finally:  # all is saved, even if another machine leaves the barrier first and exits
                signals.stop(self._stop, is_saved=True)
