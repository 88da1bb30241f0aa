"""benchmark --compare: a table of what each switch, or each pipeline schedule, costs and saves.

Each row gets new workers, so that its peak memory is its own. They run the same command line with
the row's flags added, measure in `comparison_row`, and hand their figures back in a file.

A switch is one of --zero, --gc, --amp and --split. `config.stages` is the number of a pipeline's
stages, each on a worker of its own, and 1 means no pipeline.
"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common import machine, settings
from common.distributed.cluster import Cluster
from common.errors import UsageError
from common.scratch import scratch_folder
from tensorflow_epl_resnet.config import PIPELINE_SCHEDULES, Config
from tensorflow_epl_resnet.distributed import launch

_RESULT_FILE_VARIABLE = "REPRISE_ROW"  # the file is named for its row
_CORES_VARIABLE = "REPRISE_ROW_CORES"  # of each worker; 0 for no limit
_BARE_ROW = "bare"  # also times a plain Keras loop
_ALL_OFF = ("--nogc", "--nozero", "--noamp", "--nosplit")
_FLAGS_BY_ROW = {
    "zero": ("--zero",),
    "gc": ("--gc",),
    "amp": ("--amp",),
    "split": ("--split",),
    "all": ("--zero", "--gc", "--amp", "--split"),
}
_SWITCH_COLUMNS = ("images/s", "time", "peak MB", "peak", "optimiser MB", "classifier MB")
_SCHEDULE_COLUMNS = ("images/s", "speed", "peak MB", "in flight")
_SMALLEST_DIVISOR = 1e-9  # a tiny network may not raise the peak at all


class RowFigures(NamedTuple):
    step_seconds: float
    bare_step_seconds: float  # 0 in all rows but the bare one
    peak_mb: float  # above the idle process
    optimizer_mb: float
    classifier_mb: float  # with its optimiser state
    micro_batches_in_flight: float


def compare(config: Config, argv: Sequence[str]) -> None:
    """Print the table of a pipeline's schedules or, without a pipeline, that of the switches."""
    if launch.is_worker():
        raise UsageError("--compare starts its own workers. Unset TF_CONFIG, and use --nproc.")
    if config.stages > 1:
        _compare_schedules(config, argv)
    else:
        _compare_switches(config, argv)


def is_row_worker() -> bool:
    """Tell whether this process is a worker that was started to measure one row of the table."""
    return _RESULT_FILE_VARIABLE in os.environ


def is_bare_row() -> bool:
    """Tell whether this worker's row is the one that also times a plain Keras loop."""
    return Path(os.environ[_RESULT_FILE_VARIABLE]).name == _BARE_ROW


def write_figures(figures: RowFigures) -> None:
    """Hand a row's figures from its worker back to the process that prints the table."""
    Path(os.environ[_RESULT_FILE_VARIABLE]).write_text(json.dumps(figures._asdict()))


def pin_row_worker_to_its_cores() -> None:
    """Confine a row's worker to its share of the CPU's cores, if the row has such a limit.

    The limit holds even for a lone worker, so that the workers of all rows have equally many cores.
    """
    core_count = int(os.environ.get(_CORES_VARIABLE, 0))
    if core_count and sys.platform == "linux":
        available_cores = sorted(os.sched_getaffinity(0))
        first = core_count * int(os.getenv("LOCAL_RANK", 0))
        os.sched_setaffinity(0, available_cores[first : first + core_count])
        os.environ["OMP_NUM_THREADS"] = str(core_count)


def _measure_row(config: Config, argv: Sequence[str], name: str, workers: int) -> RowFigures:
    """Run the command line `argv` in that many new workers, and return the row's figures."""
    # A pipeline's table has rows with fewer workers, which must not get more cores each.
    cores_per_worker = machine.count_cores() // config.nproc if config.stages > 1 else 0
    cluster = Cluster(nproc=workers, nnodes=1, node_rank=0, master=None)
    with scratch_folder() as scratch:
        result_file = Path(scratch, name)
        variables = {
            _RESULT_FILE_VARIABLE: str(result_file),
            _CORES_VARIABLE: str(cores_per_worker),
        }
        launch.run_workers(config, cluster, argv, extra_environment=variables)
        return RowFigures(**json.loads(result_file.read_text()))


def _compare_switches(config: Config, argv: Sequence[str]) -> None:
    """Print a row with every switch off, and then one for each of --rows."""
    titles = "".join(f"{title:>15}" for title in _SWITCH_COLUMNS)
    print(
        f"{config.model} at {config.image_size} px on mock data, {config.nproc} x "
        f"{config.batch_size} images a step. Memory is per worker, and the peak is above the idle "
        "process.\nTime and peak are also given as ratios to the first row. The classifier counts "
        f"with its optimiser state.\n{'':6}{titles}",
        flush=True,
    )
    baseline = _measure_row(config, [*argv, *_ALL_OFF], "off", config.nproc)
    _print_switch_row(config, "off", baseline, baseline)
    chosen_rows = config.rows or (*_FLAGS_BY_ROW, _BARE_ROW)
    for name, flags in _FLAGS_BY_ROW.items():
        if name in chosen_rows:
            figures = _measure_row(config, [*argv, *_ALL_OFF, *flags], name, config.nproc)
            _print_switch_row(config, name, figures, baseline)
    if _BARE_ROW in chosen_rows:
        figures = _measure_row(config, [*argv, *_ALL_OFF], _BARE_ROW, workers=1)
        ratio = figures.bare_step_seconds / figures.step_seconds
        print(f"With every switch off, one worker runs at {ratio:.2f} times a bare Keras loop.")


def _print_switch_row(config: Config, name: str, figures: RowFigures, baseline: RowFigures) -> None:
    """Print a row's cells in the order of `_SWITCH_COLUMNS`. `baseline` has every switch off."""
    cells = [
        config.nproc * config.batch_size / figures.step_seconds,
        figures.step_seconds / baseline.step_seconds,
        figures.peak_mb,
        figures.peak_mb / max(baseline.peak_mb, _SMALLEST_DIVISOR),
        figures.optimizer_mb,
        figures.classifier_mb,
    ]
    print(f"{name:6}" + "".join(f"{cell:15.2f}" for cell in cells), flush=True)


def _compare_schedules(config: Config, argv: Sequence[str]) -> None:
    """Print a row for gradient accumulation without stages, and then one for each schedule."""
    if "pipeline_strategy" in settings.get_given_names(config):
        raise UsageError("--compare measures each --pipeline-strategy. Leave that flag out.")
    copies = max(1, config.nproc // config.stages)  # of the whole network, each with its own batch
    titles = "".join(f"{title:>12}" for title in _SCHEDULE_COLUMNS)
    print(
        f"{config.model} at {config.image_size} px on mock data, {copies} x {config.batch_size} "
        f"images a step in {config.pipeline_num_micro_batch} micro-batches. The first row has no "
        f"stages, and the others {config.stages}.\nEvery worker has as many cores. Peak memory "
        f"and micro-batches in flight are the largest of any worker.\n{'':24}{titles}",
        flush=True,
    )
    baseline = _measure_row(config, [*argv, "--pipeline-num-stages=1"], "accumulation", copies)

    def print_row(name: str, figures: RowFigures) -> None:
        images_per_second = copies * config.batch_size / figures.step_seconds
        speed_up = baseline.step_seconds / figures.step_seconds
        print(
            f"{name:24}{images_per_second:12.2f}{speed_up:12.2f}{figures.peak_mb:12.2f}"
            f"{figures.micro_batches_in_flight:12.0f}",
            flush=True,
        )

    print_row("accumulation", baseline)
    for schedule in PIPELINE_SCHEDULES:
        row_argv = [*argv, f"--pipeline-strategy={schedule}"]
        print_row(schedule, _measure_row(config, row_argv, schedule, config.nproc))
