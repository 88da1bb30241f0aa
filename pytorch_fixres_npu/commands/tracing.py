"""benchmark --profile, with PyTorch's profiler."""

from collections.abc import Callable
from pathlib import Path

import torch

_MICROSECONDS = 1e6  # in a second


def trace(folder: Path, run_steps: Callable[[], None]) -> list[tuple[str, float]]:
    """Profile a call of `run_steps`, and return each operator's name and seconds.

    On an accelerator those are the seconds of its kernels. A trace for Chrome or Perfetto is
    written into the `folder`.
    """
    # Left to itself, a CUDA build prints an error where there is no GPU.
    activities = None if torch.cuda.is_available() else [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        run_steps()
    profiler.export_chrome_trace(str(folder / "trace.json"))
    events = profiler.key_averages()
    kernels = [event for event in events if event.device_type != torch.autograd.DeviceType.CPU]
    if kernels:
        return [(event.key, event.self_device_time_total / _MICROSECONDS) for event in kernels]
    return [(event.key, event.self_cpu_time_total / _MICROSECONDS) for event in events]
