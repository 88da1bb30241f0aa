"""FixRes's `own-data` beside timm on the same backbone, and beside an earlier checkout of ours.

Each time is that of a whole command with an empty cache. Ours includes the export and the report.
"""

import os
import shutil
import statistics
import subprocess
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from common.errors import RunError, UsageError, show
from common.run.run_folder import require_summary
from common.scratch import scratch_folder
from tools import releases
from tools.benchmark.accuracy import REPEATS, TIMM_SCORE, Run, build_rows, time_until_score
from tools.benchmark.commands import (
    FIXRES,
    build_peer,
    build_training,
    download_backbone,
    list_precision_flags,
)
from tools.benchmark.programs import Command, Program
from tools.benchmark.result import Result
from tools.benchmark.turns import summarise_ratios

RECIPE = "own-data"
_PROBE = "timm's linear probe"
_FINE_TUNING = "timm, fine-tuned to our score"
# The peer's line for an epoch, with the seconds that it has spent on scoring the earlier ones.
EPOCH_SCORE = r"^top1 (?P<score>\S+) uncounted (?P<scoring_seconds>\S+)"
_PATIENCE = 3  # fine-tuning is given up once it has taken this many times as long as our command
_CHANGED_LABELS = 10


class Case(NamedTuple):
    fine_tuning_flags: str  # those of tools/peers/timm_finetune.py that suit the data; "" for none
    probe_runs: int  # several where the probe is the closest rival


FLOWERS = Case("", probe_runs=REPEATS)  # a probe is as accurate here, and far quicker
EUROSAT = Case("--size 128 --flip-vertical", probe_runs=1)  # its images have 64 px
PCB = Case("--size 384 --flip-vertical", probe_runs=1)  # its defects are tiny


def find_earlier_checkout() -> Path | None:
    """Return the folder that `make benchmark EARLIER=...` names, if any."""
    name = os.environ.get("REPRISE_EARLIER")
    if not name:
        return None
    if not Path(name, FIXRES, "run.sh").is_file():
        raise UsageError(f"EARLIER is {name}, which is no checkout of this project.")
    return Path(name).resolve()


def name_checkout(checkout: Path) -> str:
    """Return the checkout's name in the table, which is its release or commit if it is a clone."""
    if not (checkout / ".git").exists():
        return "an earlier release of ours"
    git = ["git", "-C", str(checkout), "rev-parse", "--short", "HEAD"]
    return releases.name_commit(subprocess.check_output(git, text=True).strip())


def time_training(name: str, command: Command) -> Run:
    """Run one of our trainings to its end, and return its seconds and its top-1."""
    with closing(Program(command)) as program:
        program.run_to_end()
        seconds = program.seconds
        top1 = require_summary(program.folder / "run").metrics["top1"]
    show(f"{name}: {top1:.4f} after {seconds:.0f} s")
    return Run(round(seconds, 1), round(top1, 4))


def _use_cache(command: Command, cache: Path) -> Command:
    return command._replace(variables={**command.variables, "REPRISE_CACHE": str(cache)})


def copy_with_changed_labels(images: Path, copy: Path) -> None:
    """Copy the data, and move ten training images to the folder of the next class."""
    shutil.copytree(images, copy)
    classes = sorted(path for path in (copy / "train").iterdir() if path.is_dir())
    files = sorted(copy.glob("train/*/*"))
    for file in files[:: len(files) // _CHANGED_LABELS][:_CHANGED_LABELS]:
        next_class = classes[(classes.index(file.parent) + 1) % len(classes)]
        file.rename(next_class / f"moved-{file.name}")


def _time_first_and_second_training(command: Command, images: Path) -> tuple[Run, Run]:
    """Time a training with an empty cache, and then one with that cache and ten changed labels."""
    with scratch_folder() as folder:
        first = time_training("seed 0", _use_cache(command, folder / "cache"))
        copy_with_changed_labels(images, folder / images.name)
        again = build_training(FIXRES, folder / images.name, f"--recipe {RECIPE}")
        return first, time_training("again", _use_cache(again, folder / "cache"))


def time_until_reached(command: Command, target: float, most_seconds: float) -> Run:
    """Fine-tune until an epoch reaches the `target`, the time is up or the epochs are done.

    Returns the seconds until then, and the best score of any epoch. The time that scoring the
    earlier epochs took is not counted against the peer.
    """
    scores = []
    with closing(Program(command)) as program:
        for match in program.read_matches():
            scores.append(float(match["score"]))
            seconds = program.seconds - float(match["scoring_seconds"])
            show(f"{_FINE_TUNING}, epoch {len(scores)}: {scores[-1]:.4f} after {seconds:.0f} s")
            if scores[-1] >= target or seconds >= most_seconds:
                break
    if not scores:
        raise RunError(f"{_FINE_TUNING} ended without a score.")
    return Run(round(seconds, 1), max(scores))


def compare(case: Case, images: Path) -> Result:
    """Time three seeds of `own-data` and their peers. All use bfloat16 if the CPU has it."""
    earlier_checkout = find_earlier_checkout()
    precision_flags = list_precision_flags()
    probe = build_peer("timm_resnet", "probe", images, *precision_flags, line_pattern=TIMM_SCORE)
    commands = {_PROBE: probe}
    download_backbone(images)

    runs: dict[str, list[Run]] = {RECIPE: [], _PROBE: []}
    for seed in range(REPEATS):
        name = f"seed {seed}"
        commands[name] = build_training(FIXRES, images, f"--recipe {RECIPE} --seed {seed}")
        if seed == 0:
            run, second_training = _time_first_and_second_training(commands[name], images)
        else:
            run = time_training(name, commands[name])
        runs[RECIPE].append(run)
        # The probe fits only a classifier on the frozen backbone. Its runs go between ours.
        if seed < case.probe_runs:
            runs[_PROBE].append(time_until_score(_PROBE, probe))

    # The peer is fine-tuned until it reaches our median score, or until patience runs out.
    target = statistics.median(run.score for run in runs[RECIPE])
    if case.fine_tuning_flags:
        flags = [*case.fine_tuning_flags.split(), *precision_flags]
        fine_tuning = build_peer("timm_finetune", images, *flags, line_pattern=EPOCH_SCORE)
        commands[_FINE_TUNING] = fine_tuning
        most_seconds = _PATIENCE * statistics.median(run.seconds for run in runs[RECIPE])
        runs[_FINE_TUNING] = [time_until_reached(fine_tuning, target, most_seconds)]
    if earlier_checkout:
        name = name_checkout(earlier_checkout)
        commands[name] = build_training(
            FIXRES, images, f"--recipe {RECIPE}", checkout=earlier_checkout
        )
        runs[name] = [time_training(name, commands[name])]

    rows = build_rows(RECIPE, runs, data_name=images.name)
    for row in rows:
        is_fine_tuning_time = row["peer"] == _FINE_TUNING and row["measure"] == "time"
        if is_fine_tuning_time and runs[_FINE_TUNING][0].score < target:
            # The peer never reached our score, so the true ratio of our time to its time is lower.
            row["is_upper_bound"] = True
    work = f"{rows[0]['work']}, again after ten labels have changed"
    ratio = summarise_ratios([second_training.seconds], [runs[RECIPE][0].seconds])
    rows.append({"work": work, "peer": "its first run", "measure": "time"} | ratio)
    return Result(rows, commands, runs | {f"{RECIPE}, again": [second_training]})
