"""The table and the plot of docs/results.md, from the files that `make benchmark` wrote."""

import json
import statistics
from pathlib import Path
from typing import Any

from tools.benchmark.comparisons import COMPARISONS
from tools.benchmark.turns import ROOT

HEADER = ("Work", "Peer", "Measure", "Ours against the peer")
RESULTS = ROOT / "results"
_PANELS = {
    "own-data": "Flowers, top-1",
    "imagenette-fast": "Imagenette, top-1",
    "auto": "Hippocampus, Dice",
}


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


def _points(name: str, measured: dict[str, Any]) -> dict[str, list[list[float]]]:
    """Return each side's runs, as their seconds and their scores."""
    if name != "auto":
        return measured
    return {
        side: [[run.get("training_seconds", run["seconds"]), statistics.fmean(run["dice"])]]
        for side, run in measured.items()
    }


def plot(file: Path) -> None:
    from matplotlib.figure import Figure

    results = {name: result for name, result in _read().items() if name in _PANELS}
    figure = Figure(figsize=(3.6 * len(results), 3), layout="constrained")
    for place, (name, result) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(1, len(results), place)
        for side, runs in _points(name, result["measured"]).items():
            seconds, scores = zip(*runs, strict=True)
            axes.scatter([own / 60 for own in seconds], scores, label=side.replace("`", ""))
        axes.set(title=_PANELS[name], xlabel="minutes", ylim=(0.7, 1))
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left" if name == "imagenette-fast" else "lower left")
    figure.savefig(file, dpi=100, metadata={"Software": None})
