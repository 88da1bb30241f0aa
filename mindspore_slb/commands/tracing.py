"""benchmark --profile, with MindSpore's profiler."""

import csv
from collections.abc import Callable
from pathlib import Path

from mindspore import profiler

from common.logging import silence_output

# Its table of operators on a CPU and on Ascend: the file, two columns, and the unit.
_TABLES = (
    ("cpu_op_type_info_*.csv", "op_type", "total_compute_time", 1e-3),
    ("op_statistic.csv", "OP Type", "Total Time(us)", 1e-6),
)


def trace(folder: Path, steps: Callable[[], None]) -> list[tuple[str, float]]:
    """Write a trace for MindStudio Insight or Perfetto, and return each operator's seconds."""
    with (
        silence_output(),
        profiler.profile(on_trace_ready=profiler.tensorboard_trace_handler(str(folder))),
    ):
        steps()
    return [
        (row[name], float(row[total]) * unit)
        for pattern, name, total, unit in _TABLES
        for table in folder.rglob(pattern)
        for row in csv.DictReader(table.read_text(encoding="utf-8").splitlines())
    ]
