"""benchmark --compare: what each switch costs and saves. Each row has workers of its own."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from common import machine, settings
from common.distributed.cluster import Cluster
from common.errors import UsageError
from common.scratch import scratch_folder
from tensorflow_epl_resnet.config import SCHEDULES, Config
from tensorflow_epl_resnet.distributed import launch

_ROW = "REPRISE_ROW"  # the file to which a row's workers write their figures
_SHARE = "REPRISE_ROW_CORES"  # of each worker
_OFF = ("--nogc", "--nozero", "--noamp", "--nosplit")
_SWITCHES = {
    "off": (),
    "zero": ("--zero",),
    "gc": ("--gc",),
    "amp": ("--amp",),
    "split": ("--split",),
    "all": ("--zero", "--gc", "--amp", "--split"),
}
_COLUMNS = ("images/s", "time", "peak MB", "peak", "optimiser MB", "classifier MB")


def is_row() -> bool:
    return _ROW in os.environ


def row_name() -> str:
    return Path(os.environ[_ROW]).name


def hand_back(figures: Mapping[str, float]) -> None:
    Path(os.environ[_ROW]).write_text(json.dumps(figures))


def take_own_cores() -> None:
    """Keep a row's worker to its share of the cores, also if it is the only worker."""
    if (share := int(os.environ.get(_SHARE, 0))) and sys.platform == "linux":
        cores, first = sorted(os.sched_getaffinity(0)), share * int(os.getenv("LOCAL_RANK", 0))
        os.sched_setaffinity(0, cores[first : first + share])
        os.environ["OMP_NUM_THREADS"] = str(share)


def _measure(config: Config, words: Sequence[str], name: str, workers: int) -> dict[str, float]:
    share = machine.count_cores() // config.nproc if config.stages > 1 else 0
    with scratch_folder() as scratch:
        file, cluster = Path(scratch, name), Cluster(workers, 1, 0, None)
        launch.launch(config, cluster, words, variables={_ROW: str(file), _SHARE: str(share)})
        return dict(json.loads(file.read_text()))


def _compare_schedules(config: Config, argv: Sequence[str]) -> None:
    if "pipeline_strategy" in settings.get_given_names(config):
        raise UsageError("--compare measures each --pipeline-strategy. Leave that flag out.")
    copies = max(1, config.nproc // config.stages)
    print(
        f"{config.model} at {config.image_size} px on mock data, {copies} x {config.batch_size} "
        f"images a step in {config.pipeline_num_micro_batch} micro-batches. The first row has no "
        f"stages, and the others {config.stages}.\nEvery worker has as many cores. Peak memory "
        f"and micro-batches in flight are the largest of any worker.\n{'':24}"
        + "".join(f"{title:>12}" for title in ("images/s", "speed", "peak MB", "in flight")),
        flush=True,
    )
    rows = {"accumulation": ([*argv, "--pipeline-num-stages=1"], copies)}
    rows |= {name: ([*argv, f"--pipeline-strategy={name}"], config.nproc) for name in SCHEDULES}
    seconds = []
    for name, (words, workers) in rows.items():
        row = _measure(config, words, name, workers)
        seconds.append(row["own"])
        cells = (copies * config.batch_size / row["own"], seconds[0] / row["own"], row["peak"])
        print(
            f"{name:24}" + "".join(f"{cell:12.2f}" for cell in cells) + f"{row['in flight']:12.0f}",
            flush=True,
        )


def compare(config: Config, argv: Sequence[str]) -> None:
    if launch.is_launched():
        raise UsageError("--compare starts its own workers. Unset TF_CONFIG, and use --nproc.")
    if config.stages > 1:
        return _compare_schedules(config, argv)
    chosen = config.rows or (*_SWITCHES, "bare")
    print(
        f"{config.model} at {config.image_size} px on mock data, {config.nproc} x "
        f"{config.batch_size} images a step. Memory is per worker, and the peak is above the idle "
        "process.\nTime and peak are also given as ratios to the first row. The classifier counts "
        f"with its optimiser state.\n{'':6}" + "".join(f"{title:>15}" for title in _COLUMNS),
        flush=True,
    )
    rows: dict[str, dict[str, float]] = {}
    for name in [name for name in _SWITCHES if name == "off" or name in chosen]:
        row = rows[name] = _measure(config, [*argv, *_OFF, *_SWITCHES[name]], name, config.nproc)
        time, peak = (row[key] / max(rows["off"][key], 1e-9) for key in ("own", "peak"))
        speed = config.nproc * config.batch_size / row["own"]
        cells = (speed, time, row["peak"], peak, row["optimizer"], row["classifier"])
        print(f"{name:6}" + "".join(f"{cell:15.2f}" for cell in cells), flush=True)
    if "bare" in chosen:
        row = _measure(config, [*argv, *_OFF], "bare", 1)
        ratio = row["bare"] / row["own"]
        print(f"With every switch off, one worker runs at {ratio:.2f} times a bare Keras loop.")
