"""NVTX ranges for Nsight Systems: ENABLE_PROFILE, PROFILE_START_STEP and PROFILE_STOP_STEP."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from common.errors import UsageError

core: Any = paddle.base.core  # only the GPU build has its nvprof functions


def _variable(name: str) -> int:
    text = os.environ.get(name) or "0"
    if not text.isdecimal():
        raise UsageError(f"{name} takes a whole number, not {text!r}.")
    return int(text)


class Profiler:
    def __init__(self, on_gpu: bool) -> None:
        self.enabled = bool(_variable("ENABLE_PROFILE"))
        self.start, self.stop = _variable("PROFILE_START_STEP"), _variable("PROFILE_STOP_STEP")
        if self.enabled and self.stop <= self.start:
            raise UsageError("PROFILE_STOP_STEP must be above PROFILE_START_STEP.")
        if self.enabled and not on_gpu:
            raise UsageError("ENABLE_PROFILE needs a GPU. Unset it, or use benchmark on a CPU.")

    def steps(self, count: int) -> int:
        """Return the number of steps in an epoch, which ends at the stop step when profiling."""
        return min(count, self.stop) if self.enabled else count

    @contextmanager
    def step(self, index: int, name: str) -> Iterator[None]:
        """Steps count from 0; the capture is from the start step up to the stop step."""
        if self.enabled and index == self.start:
            core.nvprof_start()
            core.nvprof_enable_record_event()
        with self.range(index, name):
            yield
        if self.enabled and index + 1 == self.stop:
            core.nvprof_stop()

    @contextmanager
    def range(self, index: int, name: str) -> Iterator[None]:
        is_captured = self.enabled and self.start <= index < self.stop
        if is_captured:
            core.nvprof_nvtx_push(f"Iter-{index}-{name}")
        yield
        if is_captured:
            core.nvprof_nvtx_pop()
