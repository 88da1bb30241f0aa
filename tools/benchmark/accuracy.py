"""Comparisons of accuracy against time. A clock starts with its process."""

import csv
import json
import math
import statistics
from contextlib import closing
from pathlib import Path
from typing import Any

from common.errors import RunError, show
from common.run.run_folder import read_summary
from tools.benchmark import sides
from tools.benchmark.sides import FIXRES, VNET
from tools.benchmark.turns import Program, Result, Side, ratio

TARGET, ROUNDS = 0.89, 3
Curve = list[tuple[float, float]]  # seconds, and the score that was printed then


def _curve(name: str, side: Side, until: float) -> Curve:
    curve = []
    with closing(Program(side)) as program:
        for found in program.lines():
            curve.append((round(program.seconds, 1), float(found[1])))
            show(f"{name}: {curve[-1][1]:.3f} after {curve[-1][0]:.0f} s")
            if curve[-1][1] >= until:
                break
    return curve


def time_to_target(curve: Curve) -> float:
    return next((seconds for seconds, score in curve if score >= TARGET), math.inf)


def best_scores(curves: dict[str, Curve]) -> list[dict[str, Any]]:
    """Return the rows for when a side never reaches the target, so that times give no ratio."""
    (own, ours), *peers = [(name, max(s for _, s in curve)) for name, curve in curves.items()]
    row = {"work": f"`{FIXRES}`, {own}", "measure": "best top-1"}
    return [row | {"peer": peer, "scores": [ours, theirs]} for peer, theirs in peers]


def own_data(photos: Path) -> Result:
    """Each runs to its end once. Then ours and the faster peer take turns, up to the target."""
    flags = "--recipe own-data --model resnet50 --eval-interval 1 --precision float32"
    line = r"^accuracy val epoch \d+ acc= (\S+)"
    everyone = {"`own-data`": sides.ours(FIXRES, photos, flags, line)}
    for name, job in (("timm, linear probe", "probe"), ("timm, fine-tuned", "finetune")):
        everyone[name] = sides.peer("timm_resnet", job, photos, line=r"^top1 (\S+)")
    with closing(Program(sides.peer("timm_resnet", "download", photos))) as download:
        list(download.lines())
    curves = {name: _curve(name, side, math.inf) for name, side in everyone.items()}
    own, *peers = everyone
    peer = min(peers, key=lambda name: time_to_target(curves[name]))
    seconds = {name: [time_to_target(curves[name])] for name in (own, peer)}
    if math.inf in (*seconds[own], *seconds[peer]):
        return Result(best_scores(curves), everyone, {"curves": curves})
    for name in [*seconds] * (ROUNDS - 1):
        seconds[name].append(time_to_target(_curve(name, everyone[name], TARGET)))
    row = {"work": f"`{FIXRES}`, {own}", "peer": peer, "measure": f"time to a top-1 of {TARGET}"}
    rows = [row | ratio(seconds[own], seconds[peer])]
    return Result(rows, everyone, {"seconds": seconds, "curves": curves})


def _auto(side: Side) -> dict[str, Any]:
    with closing(Program(side)) as program:
        list(program.lines())
        seconds, run = round(program.seconds), program.folder / "run"
        dice = read_summary(run)["metrics"]["dice"]
        with (run / "cases.csv").open(encoding="utf-8-sig") as file:
            cases = sorted({row["case"] for row in csv.DictReader(file)})
    return {"seconds": seconds, "dice": list(dice.values()), "cases": cases}


def _nnunet(side: Side) -> dict[str, Any]:
    with closing(Program(side)) as program:
        (found,) = program.lines()
        return {"seconds": round(program.seconds), **json.loads(found[1])}


def auto(task: Path, flags: str = "") -> Result:
    """nnU-Net's steps alone get the time of our whole command, and then three times that."""
    side = sides.ours(VNET, task, f"--recipe auto --bfloat16 false {flags}")
    everyone = {"`auto`": side._replace(variables={**side.variables, "REPRISE_CACHE": "cache"})}
    own = _auto(everyone["`auto`"])
    cases, measured, rows = own.pop("cases"), {"`auto`": own}, []
    show(f"auto: {own}")
    for factor, name in ((1, "nnU-Net, as long"), (3, "nnU-Net, three times as long")):
        seconds = factor * own["seconds"]
        everyone[name] = sides.peer("nnunet", task, "work", str(seconds), line="^result (.*)")
        theirs = measured[name] = _nnunet(everyone[name])
        if theirs.pop("cases") != cases:
            raise RunError(
                "nnU-Net's fold 0 has other cases than ours, so the scores differ in kind."
            )
        theirs["training_seconds"] = seconds
        show(f"{name}: {theirs}")
        scores = [round(statistics.fmean(each["dice"]), 4) for each in (own, theirs)]
        rows.append(
            {"work": f"`{VNET}`, `auto`", "peer": name, "measure": "Dice", "scores": scores}
        )
    return Result(rows, everyone, measured)
