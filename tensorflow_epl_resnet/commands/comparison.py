"""benchmark --compare: what each switch costs and saves. Each row has workers of its own."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from common.distributed.cluster import Cluster
from common.errors import UsageError
from common.scratch import scratch_folder
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.distributed import launch

_ROW = "REPRISE_ROW"  # the file to which a row's workers write their figures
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


def _measure(config: Config, argv: Sequence[str], name: str, workers: int) -> dict[str, float]:
    words = [*argv, *_OFF, *_SWITCHES.get(name, ())]
    with scratch_folder() as scratch:
        file, cluster = Path(scratch, name), Cluster(workers, 1, 0, None)
        launch.launch(config, cluster, words, variables={_ROW: str(file)})
        return dict(json.loads(file.read_text()))


def compare(config: Config, argv: Sequence[str]) -> None:
    if launch.is_launched():
        raise UsageError("--compare starts its own workers. Unset TF_CONFIG, and use --nproc.")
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
        row = rows[name] = _measure(config, argv, name, config.nproc)
        time, peak = (row[key] / max(rows["off"][key], 1e-9) for key in ("own", "peak"))
        speed = config.nproc * config.batch_size / row["own"]
        cells = (speed, time, row["peak"], peak, row["optimizer"], row["classifier"])
        print(f"{name:6}" + "".join(f"{cell:15.2f}" for cell in cells), flush=True)
    if "bare" in chosen:
        row = _measure(config, argv, "bare", 1)
        ratio = row["bare"] / row["own"]
        print(f"With every switch off, one worker runs at {ratio:.2f} times a bare Keras loop.")
