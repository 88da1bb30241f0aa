"""The table and the plot of docs/results.md, from the files that `make benchmark` wrote."""

import json
import math
import statistics
from pathlib import Path
from typing import Any

from tools.benchmark.comparisons import COMPARISONS
from tools.benchmark.programs import ROOT

HEADER = ("Work", "Peer", "Measure", "Ours against the peer")
RESULTS = ROOT / "results"
_PANEL_TITLES = {
    "own-data": "Flowers, top-1",
    "own-data-eurosat": "EuroSAT, top-1",
    "own-data-pcb": "Circuit boards, top-1",
    "imagenette-fast": "Imagenette, top-1",
    "auto": "Hippocampus, Dice",
}
_PANELS_IN_A_ROW = 3
_PANEL_WIDTH = 3.6  # inches
_PANEL_HEIGHT = 3


def _read_results() -> dict[str, Any]:
    """Return the stored result of each comparison that has been run, by its name."""
    files = {name: RESULTS / f"{name}.json" for name in COMPARISONS}
    return {name: json.loads(file.read_bytes()) for name, file in files.items() if file.exists()}


def _format_outcome(row: dict[str, Any]) -> str:
    """Return a row's last cell: the two scores, or a ratio with its range."""
    if "scores" in row:
        return " against ".join(f"{score:.4f}" for score in row["scores"])
    text = f"{row['median']:.2f} times"
    if row["lowest"] < row["highest"]:
        text += f" ({row['lowest']:.2f} to {row['highest']:.2f})"
    if row.get("is_upper_bound"):
        return f"under {text}; the peer was stopped below our score"
    return text


def build_table() -> list[list[str]]:
    """Return the cells of each row under `HEADER`."""
    table = []
    for result in _read_results().values():
        for row in result["rows"]:
            table.append([row["work"], row["peer"], row["measure"], _format_outcome(row)])
    return table


def _extract_points(comparison: str, measured: dict[str, Any]) -> dict[str, list[list[float]]]:
    """Return the seconds and the score of each run, by the program's name."""
    # Only "auto", the comparison of segmentations, stores its runs in another form.
    if comparison != "auto":
        return measured
    points = {}
    for program, run in measured.items():
        # nnU-Net is drawn at the time of its training steps, without its preprocessing.
        seconds = run.get("training_seconds", run["seconds"])
        points[program] = [[seconds, statistics.fmean(run["dice"])]]
    return points


def plot(file: Path) -> None:
    """Draw the scores against the minutes, with a panel for each comparison of accuracy."""
    from matplotlib.figure import Figure

    results = {name: result for name, result in _read_results().items() if name in _PANEL_TITLES}
    columns = min(len(results), _PANELS_IN_A_ROW)
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(_PANEL_WIDTH * columns, _PANEL_HEIGHT * rows), layout="constrained")
    for number, (name, result) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(rows, columns, number)
        for program, points in _extract_points(name, result["measured"]).items():
            minutes = [seconds / 60 for seconds, _ in points]
            scores = [score for _, score in points]
            axes.scatter(minutes, scores, label=program.replace("`", ""))
        axes.set(title=_PANEL_TITLES[name], xlabel="minutes", ylim=(0.45, 1.02))
        _, right_edge = axes.get_xlim()
        axes.set_xlim(0, 1.1 * right_edge)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="x-small")
    figure.savefig(file, dpi=100, metadata={"Software": None})
