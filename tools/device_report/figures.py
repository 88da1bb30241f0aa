"""For each command that a part can run: its further flags, and where it leaves its figures."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from common.cli import self_test
from common.run import run_folder

_RUN_FOLDER = "run"
_ROW_KEYS = ("switch", "flags", "result", "seconds", "errors", "limits", "note")
_SUMMARY_KEYS = ("metrics", "examples", "throughput", "seconds", "precision", "warnings")
# Such as "Timing resnet50 at 224 px on 1 x NVIDIA H100 (bfloat16), batch 256".
_TIMED_DEVICE = re.compile(r"^Timing .*? on \d+ x ([^,(\n]*[^,(\s.])", re.MULTILINE)
# The heading of the benchmark's table, and then rows of a title and four numbers.
_SPEED_TABLE = re.compile(r"^ +samples/s +p50 ms.*\n((?:\S.*?(?: +[\d.]+){4}\n)+)", re.MULTILINE)
_NUMBERS_IN_A_ROW = 4
# A row of Paddle's benchmark --compare: a back end's flags, its speed and two more numbers.
_BACKEND_ROW = re.compile(r"^(--[a-z -]*[a-z]) +([\d.]+) +[\d.]+ +[\d.]+$", re.MULTILINE)


class Measured(NamedTuple):
    device: str | None  # that the app says it has used; None if it did not get that far
    figures: dict[str, Any]


class Command(NamedTuple):
    read: Callable[[Path, str], Measured]  # takes the part's working folder and its output
    takes_data: bool
    flags: tuple[str, ...] = ()
    flags_without_data: tuple[str, ...] = ()
    keeps_output: bool = False  # even when it passes


def _select(stored: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: stored[key] for key in keys if key in stored}


def _read_json(file: Path) -> dict[str, Any]:
    """Return a file's content, or nothing if the part ended before it wrote the file."""
    return json.loads(file.read_bytes()) if file.exists() else {}


def _read_self_test(folder: Path, _output: str) -> Measured:
    stored = _read_json(folder / self_test.FILE)
    rows = [_select(row, _ROW_KEYS) for row in stored.get("rows", [])]
    return Measured(stored.get("hardware", {}).get("device"), {"rows": rows} if rows else {})


def _read_benchmark(_folder: Path, output: str) -> Measured:
    """Read the device and each row's speed from the output."""
    speeds = {}
    for table in _SPEED_TABLE.findall(output):
        for row in table.splitlines():
            title, speed, *_ = row.rsplit(maxsplit=_NUMBERS_IN_A_ROW)
            speeds[title] = float(speed)
    for flags, speed in _BACKEND_ROW.findall(output):
        speeds[flags] = float(speed)
    device = _TIMED_DEVICE.search(output)
    return Measured(device[1] if device else None, {"samples_per_second": speeds} if speeds else {})


def _read_training(folder: Path, _output: str) -> Measured:
    stored = _read_json(folder / _RUN_FOLDER / run_folder.SUMMARY)
    hardware = stored.get("hardware", {})
    figures = _select(stored, _SUMMARY_KEYS) | _select(hardware, ("processes",))
    return Measured(hardware.get("device"), figures)


# By the first word of a part's command. A benchmark generates its data unless it is given some.
COMMANDS = {
    "doctor": Command(_read_self_test, takes_data=False),
    "benchmark": Command(_read_benchmark, takes_data=True, keeps_output=True),
    "train": Command(
        _read_training,
        takes_data=True,
        flags=("--out", _RUN_FOLDER),
        flags_without_data=("--dataset", "sample"),
    ),
}
