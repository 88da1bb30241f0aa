"""benchmark --profile, with MindSpore's profiler."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mindspore import profiler

from common.logging import silence_output


class _TableFormat(NamedTuple):
    """How the profiler writes its CSV table of the operators' times."""

    file_pattern: str
    operator_column: str
    time_column: str
    seconds_per_unit: float


_CPU_TABLE = _TableFormat("cpu_op_type_info_*.csv", "op_type", "total_compute_time", 1e-3)
_ASCEND_TABLE = _TableFormat("op_statistic.csv", "OP Type", "Total Time(us)", 1e-6)


def trace(folder: Path, run_steps: Callable[[], None]) -> list[tuple[str, float]]:
    """Write a trace for MindStudio Insight or Perfetto, and return each operator's seconds.

    `run_steps` takes the training steps to profile, and the trace goes into `folder`.
    """
    with silence_output():
        write_trace = profiler.tensorboard_trace_handler(str(folder))
        with profiler.profile(on_trace_ready=write_trace):
            run_steps()
    operator_seconds = []
    for table_format in (_CPU_TABLE, _ASCEND_TABLE):
        for path in folder.rglob(table_format.file_pattern):
            operator_seconds += _read_table(path, table_format)
    return operator_seconds


def _read_table(path: Path, table_format: _TableFormat) -> list[tuple[str, float]]:
    """Return each operator's name and total seconds, from one of the profiler's CSV tables."""
    operator_seconds = []
    for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines()):
        seconds = float(row[table_format.time_column]) * table_format.seconds_per_unit
        operator_seconds.append((row[table_format.operator_column], seconds))
    return operator_seconds
