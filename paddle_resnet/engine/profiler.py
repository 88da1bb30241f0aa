"""NVTX ranges for Nsight Systems: ENABLE_PROFILE, PROFILE_START_STEP and PROFILE_STOP_STEP."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from common.errors import UsageError

core: Any = paddle.base.core  # only the GPU build has its nvprof functions


def _read_integer_variable(name: str) -> int:
    """Return an environment variable's value, which is 0 if it is unset or empty."""
    text = os.environ.get(name) or "0"
    if not text.isdecimal():
        raise UsageError(f"{name} takes a whole number, not {text!r}.")
    return int(text)


class Profiler:
    """Captures the steps from `start_step` up to, but without, `stop_step`. Steps count from 0."""

    def __init__(self, *, on_gpu: bool) -> None:
        self.is_enabled = bool(_read_integer_variable("ENABLE_PROFILE"))
        self.start_step = _read_integer_variable("PROFILE_START_STEP")
        self.stop_step = _read_integer_variable("PROFILE_STOP_STEP")
        if self.is_enabled and self.stop_step <= self.start_step:
            raise UsageError("PROFILE_STOP_STEP must be above PROFILE_START_STEP.")
        if self.is_enabled and not on_gpu:
            raise UsageError("ENABLE_PROFILE needs a GPU. Unset it, or use benchmark on a CPU.")

    def limit_steps(self, steps_per_epoch: int) -> int:
        """Return the number of steps to run in an epoch, which ends early when profiling."""
        return min(steps_per_epoch, self.stop_step) if self.is_enabled else steps_per_epoch

    @contextmanager
    def mark_step(self, step: int, name: str) -> Iterator[None]:
        """Mark a whole step as an NVTX range, and start or stop the capture when it is due."""
        if self.is_enabled and step == self.start_step:
            core.nvprof_start()
            core.nvprof_enable_record_event()
        with self.mark_range(step, name):
            yield
        if self.is_enabled and step + 1 == self.stop_step:
            core.nvprof_stop()

    @contextmanager
    def mark_range(self, step: int, name: str) -> Iterator[None]:
        """Mark a part of a step as an NVTX range, if that step is captured."""
        is_captured = self.is_enabled and self.start_step <= step < self.stop_step
        if is_captured:
            core.nvprof_nvtx_push(f"Iter-{step}-{name}")
        yield
        if is_captured:
            core.nvprof_nvtx_pop()
