"""benchmark --profile, with PyTorch's profiler."""

from collections.abc import Callable
from pathlib import Path

import torch


def trace(folder: Path, steps: Callable[[], None]) -> list[tuple[str, float]]:
    """Write a trace for Chrome or Perfetto, and return each operator's seconds."""
    # Left to itself, a CUDA build prints an error where there is no GPU.
    activities = None if torch.cuda.is_available() else [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        steps()
    profiler.export_chrome_trace(str(folder / "trace.json"))
    events = profiler.key_averages()
    kernels = [event for event in events if event.device_type != torch.autograd.DeviceType.CPU]
    on_device = [(event.key, event.self_device_time_total / 1e6) for event in kernels]
    return on_device or [(event.key, event.self_cpu_time_total / 1e6) for event in events]
