"""benchmark --profile, with Paddle's profiler."""

import json
from collections.abc import Callable
from pathlib import Path

import paddle


def trace(folder: Path, steps: Callable[[], None]) -> list[tuple[str, float]]:
    """Write a trace for Chrome or Perfetto, and return each operator's seconds."""
    with paddle.profiler.Profiler(on_trace_ready=lambda _: None) as profiler:
        steps()
    profiler.export(str(folder / "trace.json"), "json")
    events = json.loads((folder / "trace.json").read_bytes())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "Kernel"]  # of a GPU
    operators = [event for event in events if event.get("cat") == "Operator"]
    return [
        (event["name"].partition("[")[0], event["dur"] / 1e6)
        for event in kernels or operators
        if "Dy2St" not in event["name"]  # the static graph as a whole
    ]
