"""The time of V-Net's `predict` beside `nnUNetv2_predict`, from the start to the last mask.

Both networks are trained only briefly, since a prediction's time hardly depends on that. So the
Dice scores show that the masks are real, and not what either method can reach.
"""

import csv
import json
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from common.errors import RunError, show
from common.scratch import scratch_folder
from tools.benchmark import own_data
from tools.benchmark.accuracy import NNUNET_RESULT, REPEATS, Run
from tools.benchmark.commands import (
    PEERS,
    TUNED_MALLOC,
    VNET,
    build_peer,
    build_training,
    find_python,
)
from tools.benchmark.programs import ROOT, Command, Program
from tools.benchmark.result import Result
from tools.benchmark.turns import summarise_ratios

TRAINING_STEPS = 600  # for each network; after half as many, nnU-Net's masks are still poor
_OURS = "`predict`"
_UNMIRRORED = "`predict --mirror false`"
_NNUNET = "`nnUNetv2_predict`, unmirrored"
# No mirroring, no overlap of windows, and no worker processes, each of which would import PyTorch.
_NNUNET_FLAGS = "-d 4 -c 3d_fullres -f 0 -device cpu --disable_tta -step_size 1 -npp 0 -nps 0"
# This is what reprise-predict runs, which needs an installed project.
_REPRISE_PREDICT = (
    "import sys; from tensorflow_vnet.commands.predict_export import main; main(sys.argv[1:])"
)
_NO_LINE = "(?!)"  # a pattern for a command of which only the end counts
# Each prediction runs in a folder of its own, which has links of these names.
_SCANS = "scans"
_EXPORT = "export"
_NNUNET_WORK = "work"


def _train_vnet(command: Command, work: Path) -> list[str]:
    """Train our network and keep its export in `work`. Return the held-out cases."""
    with closing(Program(command)) as program:
        program.run_to_end()
        run_folder = program.folder / "run"
        (run_folder / "export").rename(work / _EXPORT)
        with (run_folder / "cases.csv").open(encoding="utf-8-sig") as file:
            return sorted({row["case"] for row in csv.DictReader(file)})


def _train_nnunet(command: Command, work: Path) -> list[str]:
    """Train nnU-Net and keep its folders in `work`. Return the held-out cases."""
    with closing(Program(command)) as program:
        (match,) = program.run_to_end()
        (program.folder / _NNUNET_WORK).rename(work / _NNUNET_WORK)
    return list(json.loads(match[1])["cases"])


def _build_predictions(earlier: Path | None) -> dict[str, Command]:
    """Return each program's command by its name. All write their masks into masks/."""
    python = find_python(VNET)
    flags = [_SCANS, "--checkpoint", _EXPORT, "--out", "masks"]
    ours = ["bash", str(ROOT / VNET / "run.sh"), "predict", *flags, "--device", "cpu"]
    nnunet = Path(find_python(PEERS)).with_name("nnUNetv2_predict")
    commands = {
        _OURS: Command(ours, _NO_LINE, {"PYTHON": python}),
        _UNMIRRORED: Command([*ours, "--mirror", "false"], _NO_LINE, {"PYTHON": python}),
        _NNUNET: Command(
            [nnunet, "-i", _SCANS, "-o", "masks", *_NNUNET_FLAGS.split()],
            _NO_LINE,
            {"nnUNet_results": f"{_NNUNET_WORK}/results", **TUNED_MALLOC},
        ),
    }
    if earlier:
        commands[own_data.name_checkout(earlier)] = Command(
            [python, "-c", _REPRISE_PREDICT, *flags], _NO_LINE, {"PYTHONPATH": str(earlier)}
        )
    return commands


def _time_prediction(name: str, command: Command, work: Path, task: Path) -> Run:
    """Run a prediction of the scans in `work`, and return its seconds and its masks' mean Dice."""
    with closing(Program(command, links=list(work.iterdir()))) as program:
        program.run_to_end()
        seconds = program.seconds
        scoring = build_peer(
            "dice",
            program.folder / "masks",
            task / "labelsTr",
            line_pattern=r"^masks (?P<masks>\d+) dice (?P<dice>\S+)",
        )
        with closing(Program(scoring)) as scorer:
            (match,) = scorer.run_to_end()
    if int(match["masks"]) != len(list((work / _SCANS).iterdir())):
        raise RunError(f"{name} has not written a mask for each scan.")
    dice = float(match["dice"])
    show(f"{name}: Dice {dice:.4f} after {seconds:.1f} s")
    return Run(round(seconds, 2), round(dice, 4))


def _build_rows(runs: Mapping[str, list[Run]], name: str, peer: str) -> list[dict[str, Any]]:
    """Return the rows of time and Dice for each of our runs of `name` against the peer's one."""
    (peer_run,) = runs[peer]
    seconds = [run.seconds for run in runs[name]]
    row = {"work": f"`{VNET}`, {name}", "peer": peer}
    return [
        {**row, "measure": "time", **summarise_ratios(seconds, [peer_run.seconds] * len(seconds))},
        {**row, "measure": "Dice", "scores": [runs[name][0].score, peer_run.score]},
    ]


def compare(task: Path) -> Result:
    """Train on fold 0 of a Decathlon task, and time each prediction of its held-out scans."""
    earlier = own_data.find_earlier_checkout()
    # An earlier checkout may not read today's exports, so it trains the network for both.
    flags = f"--recipe auto --epochs 1 --epoch-steps {TRAINING_STEPS}"
    training = build_training(VNET, task, flags, checkout=earlier or ROOT)
    commands = _build_predictions(earlier)
    peers = [name for name in commands if name not in (_OURS, _UNMIRRORED)]
    with scratch_folder() as scratch:
        work = scratch / "shared"
        (work / _SCANS).mkdir(parents=True)
        cases = _train_vnet(training, work)
        arguments = (task, _NNUNET_WORK, "--steps", str(TRAINING_STEPS), "--no-validation")
        nnunet_training = build_peer("nnunet", *arguments, line_pattern=NNUNET_RESULT)
        if _train_nnunet(nnunet_training, work) != cases:
            raise RunError("nnU-Net has held out other cases than we have.")
        for case in cases:
            (work / _SCANS / f"{case}_0000.nii.gz").symlink_to(task / "imagesTr" / f"{case}.nii.gz")

        runs: dict[str, list[Run]] = {name: [] for name in commands}
        # Ours runs before and after the slow peers, in case the machine's speed changes.
        for name in (_OURS, _UNMIRRORED, *peers, *[_OURS, _UNMIRRORED] * (REPEATS - 1)):
            runs[name].append(_time_prediction(name, commands[name], work, task))

    rows = [row for peer in peers for row in _build_rows(runs, _OURS, peer)]
    rows += _build_rows(runs, _UNMIRRORED, _NNUNET)
    trainings = {"our training": training, "nnU-Net's training": nnunet_training}
    return Result(rows, trainings | commands, runs)
