"""Comparisons of accuracy against time. A program's time includes the start of its process."""

import csv
import itertools
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import RunError, show
from common.run.run_folder import require_summary
from tools.benchmark.commands import FIXRES, VNET, build_peer, build_training
from tools.benchmark.programs import Command, Program
from tools.benchmark.result import Result
from tools.benchmark.turns import summarise_ratios

REPEATS = 3
# FixRes and timm's script each print their top-1, and in a later line their calibration error.
_SCORES = (
    r"^(?:accuracy val epoch \d+ acc=|top1) (?P<top1>\S+)$|\bcalibration_error (?P<error>[\d.]+)"
)
TIMM_SCORE = r"^top1 (\S+)"
NNUNET_RESULT = "^result (.*)"


class Run(NamedTuple):
    seconds: float
    score: float


def time_until_score(name: str, command: Command) -> Run:
    """Run a command until it prints its score, and return that with the seconds that it took."""
    with closing(Program(command)) as program:
        match = next(program.read_matches(), None)
        if match is None:
            raise RunError(f"{name} ended without a score.")
        # The command's pattern has one group, which is the score.
        score = float(match[1])
        show(f"{name}: {score:.4f} after {program.seconds:.0f} s")
        return Run(round(program.seconds, 1), round(score, 4))


def _average_scores(runs: Sequence[Run]) -> float:
    return round(statistics.fmean(run.score for run in runs), 4)


def build_rows(
    recipe: str, runs: Mapping[str, Sequence[Run]], data_name: str = ""
) -> list[dict[str, Any]]:
    """Return the table's rows of time and top-1 for our `recipe` against each of its peers.

    `runs` has each program's runs by its name: ours under `recipe`, and the peers' under the other
    names. A peer that ran only once is compared with each of our runs.
    """
    work = f"`{FIXRES}`, `{recipe}`"
    if data_name:
        work += f" on `{data_name}`"
    app_runs = runs[recipe]
    app_seconds = [run.seconds for run in app_runs]
    rows = []
    for peer, peer_runs in runs.items():
        if peer == recipe:
            continue
        paired_runs = itertools.islice(itertools.cycle(peer_runs), len(app_runs))
        time_ratios = summarise_ratios(app_seconds, [run.seconds for run in paired_runs])
        scores = [_average_scores(app_runs), _average_scores(peer_runs)]
        row: dict[str, Any] = {"work": work, "peer": peer}
        rows.append(row | {"measure": "time"} | time_ratios)
        rows.append(row | {"measure": "top-1", "scores": scores})
    return rows


def _time_and_read_calibration(name: str, command: Command) -> tuple[Run, float]:
    """Time a command until its top-1, and then let it go on to its calibration error."""
    with closing(Program(command)) as program:
        matches = program.read_matches()
        top1 = float(next(matches)["top1"])
        run = Run(round(program.seconds, 1), round(top1, 4))
        error = float(next(matches)["error"])
    show(f"{name}: {top1:.4f} after {run.seconds:.0f} s, with a calibration error of {error:.4f}")
    return run, error


def compare_imagenette_fast(images: Path) -> Result:
    """Compare three seeds of FixRes's `imagenette-fast` with the same network in timm."""
    recipe = "imagenette-fast"
    peer = "timm with Muon"
    commands = {
        f"seed {seed}": build_training(FIXRES, images, f"--recipe {recipe} --seed {seed}", _SCORES)
        for seed in range(REPEATS)
    }
    # Its arguments are the optimiser, the learning rate and the epochs.
    commands[peer] = build_peer("timm_scratch", images, "muon", "0.02", "7", line_pattern=_SCORES)
    order = list(commands)
    order.insert(1, order.pop())  # the peer runs between our seeds, in case the machine slows

    runs: dict[str, list[Run]] = {recipe: [], peer: []}
    errors: dict[str, list[float]] = {recipe: [], peer: []}
    for name in order:
        program = peer if name == peer else recipe
        run, error = _time_and_read_calibration(name, commands[name])
        runs[program].append(run)
        errors[program].append(error)
    time_row, top1_row = build_rows(recipe, runs)
    mean_errors = [round(statistics.fmean(errors[program]), 4) for program in (recipe, peer)]
    error_row = top1_row | {"measure": "calibration error", "scores": mean_errors}
    return Result([time_row, top1_row, error_row], commands, runs)


class _SegmentationRun(NamedTuple):
    figures: dict[str, Any]  # to be stored: its "seconds", and the "dice" of each label
    cases: list[str]  # those that were scored


def _run_vnet(command: Command) -> _SegmentationRun:
    """Run our V-Net's training to its end, and read its results from the run's folder."""
    with closing(Program(command)) as program:
        program.run_to_end()
        seconds = round(program.seconds)
        run_folder = program.folder / "run"
        dice_by_label = require_summary(run_folder).metrics["dice"]
        with (run_folder / "cases.csv").open(encoding="utf-8-sig") as file:
            cases = sorted({row["case"] for row in csv.DictReader(file)})
    return _SegmentationRun({"seconds": seconds, "dice": list(dice_by_label.values())}, cases)


def _run_nnunet(command: Command) -> _SegmentationRun:
    """Run nnU-Net to its end, and read its results from the line of JSON that it prints."""
    with closing(Program(command)) as program:
        (match,) = program.run_to_end()  # of the command's pattern, whose group is the JSON
        seconds = round(program.seconds)
    printed = json.loads(match.group(1))  # with the keys "steps", "dice" and "cases"
    cases = printed.pop("cases")
    return _SegmentationRun({"seconds": seconds, **printed}, cases)


def compare_dice(
    vnet_command: Command,
    build_nnunet: Callable[[int], Command],
    titles: Mapping[str, str],
    time_factor: float = 1,
) -> Result:
    """Run our training, and then nnU-Net's for `time_factor` times as many seconds.

    `build_nnunet` takes those seconds, and `titles` has the row's "work" and "peer".
    """
    vnet = _run_vnet(vnet_command)
    seconds = round(time_factor * vnet.figures["seconds"])
    nnunet_command = build_nnunet(seconds)
    nnunet = _run_nnunet(nnunet_command)
    if nnunet.cases != vnet.cases:
        raise RunError("nnU-Net has scored other cases than we have, so the scores differ in kind.")

    row = {
        **titles,
        "measure": "Dice",
        "scores": [round(statistics.fmean(run.figures["dice"]), 4) for run in (vnet, nnunet)],
    }
    commands = {"auto": vnet_command, "nnU-Net": nnunet_command}
    measured = {"auto": vnet.figures, "nnU-Net": nnunet.figures | {"training_seconds": seconds}}
    return Result([row], commands, measured)


def compare_auto(task: Path) -> Result:
    """Compare the Dice of V-Net's recipe `auto` with nnU-Net's on a task of the Decathlon.

    nnU-Net may spend as long on its training steps alone as our whole command has taken.
    """

    def build_nnunet(seconds: int) -> Command:
        # The arguments are the task, a folder to work in, and the seconds to train for.
        return build_peer("nnunet", task, "work", str(seconds), line_pattern=NNUNET_RESULT)

    titles = {"work": f"`{VNET}`, `auto`", "peer": "nnU-Net, as long"}
    return compare_dice(build_training(VNET, task, "--recipe auto"), build_nnunet, titles)
