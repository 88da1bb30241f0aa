"""benchmark --profile, with Paddle's profiler."""

import json
from collections.abc import Callable
from pathlib import Path

import paddle

_MICROSECONDS_PER_SECOND = 1e6


def trace(folder: Path, run_steps: Callable[[], None]) -> list[tuple[str, float]]:
    """Write a trace for Chrome or Perfetto, and return the name and the seconds of each call.

    The calls are the GPU's kernels, or Paddle's operators on a CPU.
    """
    with paddle.profiler.Profiler(on_trace_ready=lambda _: None) as profiler:
        run_steps()
    trace_file = folder / "trace.json"
    profiler.export(str(trace_file), "json")

    events = json.loads(trace_file.read_bytes())["traceEvents"]
    calls = [event for event in events if event.get("cat") == "Kernel"]
    if not calls:
        calls = [event for event in events if event.get("cat") == "Operator"]
    # A call's name may end with details in brackets, which are cut off.
    return [
        (call["name"].partition("[")[0], call["dur"] / _MICROSECONDS_PER_SECOND)
        for call in calls
        if "Dy2St" not in call["name"]  # that is the static graph as a whole
    ]
