"""Comparisons of accuracy against time. A clock starts with its process."""

import csv
import itertools
import json
import statistics
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from common import machine
from common.errors import RunError, show
from common.run.run_folder import require_summary
from tools.benchmark import sides
from tools.benchmark.sides import FIXRES, VNET
from tools.benchmark.turns import Program, Result, Side, ratio

ROUNDS = 3
_OUR_SCORE, _TIMMS_SCORE = r"^accuracy val epoch \d+ acc= (\S+)", r"^top1 (\S+)"


def timed_score(name: str, side: Side) -> tuple[float, float]:
    """Return the seconds until a side prints its score, and that score."""
    with closing(Program(side)) as program:
        if not (found := next(program.lines(), None)):
            raise RunError(f"{name} ended without a score.")
        show(f"{name}: {float(found[1]):.4f} after {program.seconds:.0f} s")
        return round(program.seconds, 1), round(float(found[1]), 4)


def against(work: str, runs: Mapping[str, list[tuple[float, float]]]) -> list[dict[str, Any]]:
    """Return the rows of the first side against each other one, which may have run only once."""
    (_, own), *peers = ((name, list(zip(*pairs, strict=True))) for name, pairs in runs.items())
    rows = []
    for peer, (seconds, scores) in peers:
        row = {"work": f"`{FIXRES}`, `{work}`", "peer": peer}
        means = [round(statistics.fmean(values), 4) for values in (own[1], scores)]
        rows.append(row | {"measure": "time"} | ratio(own[0], (seconds * ROUNDS)[: len(own[0])]))
        rows.append(row | {"measure": "top-1", "scores": means})
    return rows


def own_data(photos: Path) -> Result:
    """Both sides have the same backbone, and bfloat16 if the CPU has it."""
    precision = ["--bfloat16"] if machine.cpu_has("avx512_bf16") else []
    everyone = {
        "own-data": sides.ours(FIXRES, photos, "--recipe own-data", _OUR_SCORE),
        "timm's linear probe": sides.peer(
            "timm_resnet", "probe", photos, *precision, line=_TIMMS_SCORE
        ),
    }
    with closing(Program(sides.peer("timm_resnet", "download", photos))) as download:
        list(download.lines())
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in everyone}
    for name in [*everyone] * ROUNDS:
        runs[name].append(timed_score(name, everyone[name]))
    return Result(against("own-data", runs), everyone, runs)


def imagenette_fast(photos: Path) -> Result:
    """Our three seeds run before, between and after the two slower sides."""
    seeds = {
        f"seed {seed}": sides.ours(
            FIXRES, photos, f"--recipe imagenette-fast --seed {seed}", _OUR_SCORE
        )
        for seed in range(ROUNDS)
    }
    others = {
        "our recipe `imagenette`": sides.ours(
            FIXRES, photos, "--recipe imagenette --eval-interval 30", _OUR_SCORE
        ),
        "timm with Muon": sides.peer(
            "timm_scratch", photos, "muon", "0.02", "7", line=_TIMMS_SCORE
        ),
    }
    runs: dict[str, list[tuple[float, float]]] = {"imagenette-fast": []}
    for seed, other in itertools.zip_longest(seeds, others):
        runs["imagenette-fast"].append(timed_score(seed, seeds[seed]))
        if other:
            runs[other] = [timed_score(other, others[other])]
    return Result(against("imagenette-fast", runs), seeds | others, runs)


def _auto(side: Side) -> dict[str, Any]:
    with closing(Program(side)) as program:
        list(program.lines())
        seconds, run = round(program.seconds), program.folder / "run"
        dice = require_summary(run).metrics["dice"]
        with (run / "cases.csv").open(encoding="utf-8-sig") as file:
            cases = sorted({row["case"] for row in csv.DictReader(file)})
    return {"seconds": seconds, "dice": list(dice.values()), "cases": cases}


def _nnunet(side: Side) -> dict[str, Any]:
    with closing(Program(side)) as program:
        (found,) = program.lines()
        return {"seconds": round(program.seconds), **json.loads(found[1])}


def auto(task: Path) -> Result:
    """nnU-Net's steps alone get the time of our whole command."""
    everyone = {"auto": sides.ours(VNET, task, "--recipe auto")}
    own = _auto(everyone["auto"])
    seconds = own["seconds"]
    everyone["nnU-Net"] = sides.peer("nnunet", task, "work", str(seconds), line="^result (.*)")
    theirs = _nnunet(everyone["nnU-Net"]) | {"training_seconds": seconds}
    if theirs.pop("cases") != own.pop("cases"):
        raise RunError("nnU-Net's fold 0 has other cases than ours, so the scores differ in kind.")
    row = {"work": f"`{VNET}`, `auto`", "peer": "nnU-Net, as long", "measure": "Dice"}
    scores = [round(statistics.fmean(each["dice"]), 4) for each in (own, theirs)]
    return Result([row | {"scores": scores}], everyone, {"auto": own, "nnU-Net": theirs})
