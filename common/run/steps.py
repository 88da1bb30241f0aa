"""The steps of a training: which are left, their curves, and when to save or to stop.

A *point* is one entry of the curves that are drawn by step. A *replica* is one copy of the network,
which is usually one rank. At a *poll*, the ranks tell each other whether to save or to stop.
"""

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

POINT_KEYS = ("step", "step.loss", "step.lr", "step.ips", "step.data_wait")
_MIN_STEPS_PER_POINT = 10
_MAX_POINTS = 5000  # in a run
_POLL_SECONDS = 1  # no more often than this, since a poll makes a device wait
_REPORT_SECONDS = 60  # between two lines on the time that is left

# The places in the vector that the ranks add up at a poll. Each rank has one for its signal.
_SAVE_IS_DUE = 0
_STEPS_TO_NEXT_POLL = 1
_FIRST_SIGNAL = 2


class Steps:
    """An app's loop calls `begin`, then `end` after each step, and `save` whenever that says so."""

    def __init__(
        self, config: RunConfig, group: ProcessGroup, log: Log, progress: TrainingState
    ) -> None:
        self.config = config
        self.group = group
        self.log = log
        self.progress = progress
        self.replica = (group.rank, group.size)  # the index of this rank's, and their number
        self.signals: list[int] = []  # gets the signal to stop, if this rank receives it
        self.waited = 0.0  # seconds spent waiting for data since the last point

        self._stop_signal = 0  # the one that any rank has received, as of the last poll
        self._steps_done = 0  # by this process
        self._steps_done_at_poll = 0
        self._steps_per_poll = 1
        now = time.perf_counter()
        self._start_time = now
        self._save_time = now
        self._poll_time = now
        self._report_time = now

    def begin(self, count: int, per_step: int) -> range:
        """Start an epoch of `count` steps of `per_step` samples. Return the steps that are left."""
        now = time.perf_counter()
        self.count = count
        self._samples_per_step = per_step
        self._first_step = self.progress.step
        self._epoch_start_time = now
        self._start_next_point(now)
        if self._steps_done == 0:
            self._start_time = now
        return range(self._first_step, count)

    def restore_replica_state(self) -> dict[str, NDArray[Any]]:
        """Return what this replica gave to `save`, or {} unless the run resumes inside this epoch.

        If the number of replicas has changed since, each gets the mean of the saved ones.
        """
        index, replicas = self.replica
        state = {}
        for name, rows in self.progress.by_replica.items():
            # `rows` has a row for each replica that the run had when it saved.
            state[name] = rows[index] if len(rows) == replicas else rows.mean(0)
        return state

    def time_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the batches, and add the time that each takes to arrive to `self.waited`."""
        request_time = time.perf_counter()
        for batch in batches:
            self.waited += time.perf_counter() - request_time
            yield batch
            request_time = time.perf_counter()

    def speed(self) -> float:
        """Return this epoch's samples a second."""
        samples = (self.progress.step - self._first_step) * self._samples_per_step
        return samples / (time.perf_counter() - self._epoch_start_time)

    def end(self, loss: SupportsFloat, lr: float | Callable[[], SupportsFloat]) -> bool:
        """Count a finished step, and return whether the caller must `save` now.

        `lr` is the learning rate, or a function that returns it. It and `loss` are read only on the
        steps that add a point to the curves, since reading them makes a device wait.
        """
        self.progress.step += 1
        self._steps_done += 1
        self.log.advance(self._samples_per_step)

        total_steps = self.config.epochs * self.count
        global_step = self.progress.next_epoch * self.count + self.progress.step
        steps_per_point = max(_MIN_STEPS_PER_POINT, total_steps // _MAX_POINTS)
        if global_step % steps_per_point == 0:
            self._add_point(global_step, float(loss), float(lr() if callable(lr) else lr))
        self._report_time_left(global_step, total_steps)

        if self.progress.step >= self.count:  # the end of an epoch is saved anyway
            return False
        steps_since_poll = self._steps_done - self._steps_done_at_poll
        # Several ranks poll only at the step that they have agreed on. A lone one polls at each.
        if self.group.size > 1 and steps_since_poll < self._steps_per_poll:
            return False
        return self._poll()

    def _report_time_left(self, global_step: int, total_steps: int) -> None:
        """Log an estimate of the time that is left, at most once a minute."""
        now = time.perf_counter()
        if now <= self._report_time + _REPORT_SECONDS:
            return
        seconds_per_step = (now - self._start_time) / self._steps_done
        time_left = tqdm.format_interval(seconds_per_step * (total_steps - global_step))
        self.log.info_on_pipe(f"Step {global_step} of {total_steps}: about {time_left} left")
        self._report_time = now

    def _start_next_point(self, now: float) -> None:
        self._point_start_time = now
        self._point_first_step = self.progress.step
        self.waited = 0.0

    def _add_point(self, global_step: int, loss: float, lr: float) -> None:
        """Add a point to the curves, with the speed and the share of waiting since the last one."""
        now = time.perf_counter()
        seconds = now - self._point_start_time
        samples = (self.progress.step - self._point_first_step) * self._samples_per_step
        point = [global_step, loss, lr, samples / seconds, self.waited / seconds]
        self.progress.points.append(point)
        self.log.add_events(dict(zip(POINT_KEYS, point, strict=True)))
        self._start_next_point(now)

    def _poll(self) -> bool:
        """Return whether to save now, with the same answer on every rank.

        A save is due by the main rank's clock, or when any rank has received a signal to stop.
        All ranks must poll at the same step, so the main rank also tells when the next poll is:
        after about a second's steps, and after at most twice as many as the last time.
        """
        now = time.perf_counter()
        save_seconds = 60 * self.config.save_minutes
        # The ranks exchange one vector by summing it. Each leaves zeros in the others' places.
        message = np.zeros(_FIRST_SIGNAL + self.group.size)
        message[_FIRST_SIGNAL + self.group.rank] = sum(self.signals)  # its one signal, or 0
        if self.group.is_main:
            steps_a_second = (self._steps_done - self._steps_done_at_poll) / (now - self._poll_time)
            wanted_steps = int(steps_a_second * min(_POLL_SECONDS, save_seconds))
            message[_STEPS_TO_NEXT_POLL] = min(wanted_steps, 2 * self._steps_per_poll)
            message[_SAVE_IS_DUE] = now >= self._save_time + save_seconds
        if self.group.size > 1:
            message = self.group.all_reduce_sum(message)

        self._steps_per_poll = max(1, int(message[_STEPS_TO_NEXT_POLL]))
        self._stop_signal = int(message[_FIRST_SIGNAL:].max())
        self._poll_time = now
        self._steps_done_at_poll = self._steps_done
        return bool(message[_SAVE_IS_DUE] or self._stop_signal)

    def save(
        self,
        replica_state: Mapping[str, ArrayLike],
        write: Callable[[], None],
        *,
        is_sharded: bool = False,
    ) -> None:
        """Save a checkpoint, and then stop if a signal has asked for that. Every rank calls this.

        `replica_state` has what differs between the replicas, such as the statistics of batch
        normalisation. `write` runs on the main rank or, if the checkpoint `is_sharded`, on all.
        """
        for name, values in replica_state.items():
            self.progress.by_replica[name] = self._gather_from_replicas(values)
        # A run that resumes from this checkpoint cuts its log back to here.
        self.progress.log_mark = self.log.get_position()
        if self.group.is_main or is_sharded:
            write()
        self.group.barrier()
        self._save_time = time.perf_counter()
        if not self._stop_signal:  # a signal may have come while it saved
            self._poll()
        if self._stop_signal:
            self._stop()

    def _gather_from_replicas(self, values: ArrayLike) -> NDArray[np.float64]:
        """Return every replica's `values`, as an array with a row for each. Every rank calls this.

        Where several ranks make up one replica, their values add up.
        """
        index, replicas = self.replica
        rows = np.zeros((replicas, *np.shape(values)))
        rows[index] = values
        return self.group.all_reduce_sum(rows) if rows.size else rows

    def _stop(self) -> None:
        """Say that the checkpoint is saved, wait for the other ranks, and raise `Stopped`."""
        self.log.info(f"Saved the checkpoint {self.progress.name} of {self.config.out}")
        try:
            self.group.barrier()
        finally:  # all is saved, even if another machine leaves the barrier first and exits
            signals.stop(self._stop_signal, is_saved=True)
