"""The table and the plot of docs/results.md, from the files that `make benchmark` wrote."""

import json
import math
import re
import statistics
from pathlib import Path
from typing import Any

from tools import releases
from tools.benchmark.comparisons import COMPARISONS
from tools.benchmark.programs import ROOT

HEADER = ("Work", "Peer", "Ours as a multiple of the peer's", "Our score and the peer's")
RESULTS = ROOT / "results"
_PANEL_TITLES = {
    "own-data": "Flowers, top-1",
    "own-data-eurosat": "EuroSAT, top-1",
    "own-data-pcb": "Circuit boards, top-1",
    "imagenette-fast": "Imagenette, top-1",
    "auto": "Hippocampus, Dice",
}
_STORED_COMMIT = re.compile(r"our commit `(\w+)`")
_PANELS_IN_A_ROW = 3
_PANEL_WIDTH = 3.6  # inches
_PANEL_HEIGHT = 3


def _read_results() -> dict[str, Any]:
    """Return the stored result of each comparison that has been run, by its name."""
    files = {name: RESULTS / f"{name}.json" for name in COMPARISONS}
    return {name: json.loads(file.read_bytes()) for name, file in files.items() if file.exists()}


def _name_program(stored_name: str) -> str:
    """Return a program's name on the page, where the commit of a release becomes its number."""
    return _STORED_COMMIT.sub(lambda match: releases.name_commit(match[1]), stored_name)


def _format_scores(row: dict[str, Any]) -> str:
    our_score, peer_score = row["scores"]
    return f"{row['measure']} {our_score:.4f} against {peer_score:.4f}"


def _format_ratio(row: dict[str, Any]) -> str:
    """Return the median ratio of a row's measure, with its range."""
    bound = "under " if row.get("is_upper_bound") else ""
    text = f"{row['measure']} {bound}{row['median']:.2f}"
    if row["lowest"] < row["highest"]:
        text += f" ({row['lowest']:.2f} to {row['highest']:.2f})"
    return text


def build_table() -> list[list[str]]:
    """Return the cells under `HEADER`, with one line for all measures of a work and a peer."""
    table = []
    for result in _read_results().values():
        rows_by_pair: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for row in result["rows"]:
            rows_by_pair.setdefault((row["work"], row["peer"]), []).append(row)
        for (work, peer), rows in rows_by_pair.items():
            ratios = [_format_ratio(row) for row in rows if "scores" not in row]
            scores = [_format_scores(row) for row in rows if "scores" in row]
            table.append([work, _name_program(peer), ", ".join(ratios), ", ".join(scores)])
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
            axes.scatter(minutes, scores, label=_name_program(program).replace("`", ""))
        axes.set(title=_PANEL_TITLES[name], xlabel="minutes", ylim=(0.45, 1.02))
        _, right_edge = axes.get_xlim()
        axes.set_xlim(0, 1.1 * right_edge)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="x-small")
    figure.savefig(file, dpi=100, metadata={"Software": None})
