"""cases.csv, with a row of scores for each case and label, and their means for the console.

Label 0 is the background, so the labels from 1 on are the foreground.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import csv_files, editable_files
from common.csv_files import Cell
from common.errors import UsageError
from common.run import summaries
from tensorflow_vnet.engine import scores, surfaces
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.engine.summary import SurfaceScores

FILE = "cases.csv"
_SCORES = ("dice", *surfaces.COLUMNS)
HEADER = ("case", "label", *_SCORES)


def _to_cell(score: float) -> Cell:
    return None if np.isnan(score) else float(f"{score:.8g}")


def _build_rows(names: Sequence[str], meter: SegmentationMetrics) -> Iterator[list[Cell]]:
    """Yield a row for each case and label. A score that has no meaning there is empty."""
    # `meter.dice` is by case and foreground label. `meter.surfaces` has a row of scores for each.
    for name, by_label, others in zip(names, meter.dice, meter.surfaces, strict=True):
        for label, dice, values in zip(meter.labels[1:], by_label, others, strict=True):
            yield [name, label, *map(_to_cell, (dice, *values))]


def write(folder: Path, names: Sequence[str], meter: SegmentationMetrics) -> Path:
    """Write cases.csv and return its path. If the user has edited it, write a file beside it."""
    content = csv_files.encode(HEADER, _build_rows(names, meter))
    return editable_files.write_or_divert(folder / FILE, content)


def check_place(out: Path | None) -> None:
    """Refuse, before any scoring, a folder whose table was edited or is somebody else's."""
    if out:
        editable_files.check([out / FILE])


def write_if_asked(out: Path | None, names: Sequence[str], meter: SegmentationMetrics) -> str:
    """Write the table if there is an `out` folder, and return a line for the console.

    The line says where the table is or, without a folder, how to get it.
    """
    if not out:
        return f"With --out DIR, {FILE} has the scores of each case."
    return f"The scores of each case are in {summaries.shorten_path(write(out, names, meter))}"


def _parse_score(text: str) -> float:
    """Read a cell, which may be empty or have a spreadsheet's decimal comma."""
    return float(text.replace(",", ".")) if text else np.nan


def _read_scores(path: Path, labels: Sequence[str]) -> dict[str, list[list[float]]]:
    """Return each case's scores by label. A user may have sorted the rows, or added columns."""
    header, *body = csv_files.read(path)
    rows = [dict(zip(header, cells, strict=False)) for cells in body]
    row_of = {(row["case"], row["label"]): row for row in rows}
    by_case: dict[str, list[list[float]]] = {row["case"]: [] for row in rows}
    for name, by_label in by_case.items():
        for label in labels:
            by_label.append([_parse_score(row_of[name, label][title]) for title in _SCORES])
    return by_case


def read(
    folder: Path, labels: Sequence[str], case_count: int
) -> tuple[list[str], SegmentationMetrics]:
    """Return the case names and the scores in a run's cases.csv, which has no soft Dice or loss."""
    refusal = UsageError(f"{folder / FILE} has lost some of its scores. Undo the edit.")
    try:
        by_case = _read_scores(folder / FILE, labels[1:])
    except (KeyError, ValueError) as error:
        raise refusal from error
    if len(by_case) != case_count:
        raise refusal
    meter = SegmentationMetrics(case_count, labels)
    # `values` has a row for each foreground label: its Dice, and then its surface scores.
    for item, values in enumerate(np.array(list(by_case.values()))):
        dice = np.insert(values[:, 0], 0, 0)  # with a column for the background
        # The meter keeps Dice as a fraction. Here that is dice / 1, or 0 / 0 for an empty cell.
        meter.add_mask(item, np.stack([np.nan_to_num(dice), ~np.isnan(dice)]))
        meter.surfaces[item] = values[:, 1:]
    return list(by_case), meter


def describe(surface_scores: SurfaceScores | None, metrics: Mapping[str, Any]) -> str:
    """Return the text that precedes the Dice scores: the surface scores, and a legend if needed."""
    lines = surface_scores.describe() if surface_scores else []
    if "soft_dice" in metrics:
        lines.append(scores.LEGEND)
    return "\n".join(lines)
