"""The table and the plot of docs/results.md, from the files that `make benchmark` wrote."""

import json
import statistics
from pathlib import Path
from typing import Any

from tools.benchmark.accuracy import TARGET
from tools.benchmark.comparisons import COMPARISONS
from tools.benchmark.turns import ROOT

HEADER = ("Work", "Peer", "Measure", "Ours against the peer")
RESULTS = ROOT / "results"


def _read() -> dict[str, Any]:
    files = {name: RESULTS / f"{name}.json" for name in COMPARISONS}
    return {name: json.loads(file.read_bytes()) for name, file in files.items() if file.exists()}


def _figure(row: dict[str, Any]) -> str:
    if "scores" in row:
        return " against ".join(f"{score:.4f}" for score in row["scores"])
    spread = f" ({row['lowest']:.2f} to {row['highest']:.2f})"
    return f"{row['median']:.2f} times{spread if row['lowest'] < row['highest'] else ''}"


def rows() -> list[list[str]]:
    found = [row for result in _read().values() for row in result["rows"]]
    return [[row["work"], row["peer"], row["measure"], _figure(row)] for row in found]


def _photos(axes: Any, measured: dict[str, Any]) -> None:
    for name, curve in measured["curves"].items():
        seconds, scores = zip(*curve, strict=True)
        axes.plot([s / 60 for s in seconds], scores, marker="o", label=name.strip("`"))
    axes.axhline(TARGET, color="grey", linestyle=":")
    axes.set(title="Flowers, ResNet-50", ylabel="top-1")


def _scans(axes: Any, measured: dict[str, Any]) -> None:
    own, *peers = measured.values()
    for name, runs in {"auto": [own], "nnU-Net with its own plan": peers}.items():
        minutes = [run.get("training_seconds", run["seconds"]) / 60 for run in runs]
        axes.plot(minutes, [statistics.fmean(run["dice"]) for run in runs], marker="o", label=name)
    axes.set(title="Hippocampus, fold 0", ylabel="mean Dice")


def plot(file: Path) -> None:
    from matplotlib.figure import Figure

    results = _read()
    panels = {n: draw for n, draw in (("own-data", _photos), ("auto", _scans)) if n in results}
    figure = Figure(figsize=(4.8 * len(panels), 3.2), layout="constrained")
    for place, (name, draw) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), place)
        draw(axes, results[name]["measured"])
        axes.set(xlabel="minutes", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(file, dpi=100, metadata={"Software": None})
