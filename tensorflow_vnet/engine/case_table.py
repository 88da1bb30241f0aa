"""cases.csv, with a row of scores for each case and label.

Label 0 is the background, so the labels from 1 on are the foreground.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import csv_files, editable_files
from common.csv_files import Cell
from common.errors import UsageError
from common.run import summaries
from tensorflow_vnet.engine import case_scores, lesions, surfaces
from tensorflow_vnet.engine.scores import SegmentationMetrics

FILE = "cases.csv"
_LESION_SCORES = (case_scores.RECALL, case_scores.PRECISION)


class CaseTable(NamedTuple):
    names: list[str]  # of the cases, in the order of the meter's rows
    patients: Mapping[str, str]  # by the case's name; a case that is absent is its own patient
    meter: SegmentationMetrics

    def list_patients(self) -> list[str]:
        return [self.patients.get(name, name) for name in self.names]

    def select(self, names: Sequence[str], foreground: Sequence[str]) -> "CaseTable":
        """Return a copy with only these cases and these foreground labels, in the given order."""
        item_by_name = {name: item for item, name in enumerate(self.names)}
        meter = self.meter.select([item_by_name[name] for name in names], foreground)
        return CaseTable(list(names), self.patients, meter)


def _to_cell(score: float) -> Cell:
    return None if np.isnan(score) else float(f"{score:.8g}")


def _build_rows(table: CaseTable) -> Iterator[list[Cell]]:
    """Yield a row for each case and label. A score that has no meaning there is empty."""
    meter = table.meter
    dice = meter.dice
    for item, (name, patient) in enumerate(zip(table.names, table.list_patients(), strict=True)):
        for column, label in enumerate(meter.labels[1:]):
            scores = (dice[item, column], *meter.surfaces[item, column])
            counts = meter.lesions[item, column]
            count_cells = [None if np.isnan(count) else int(count) for count in counts]
            shares = (
                float(lesions.compute_recall(counts)),
                float(lesions.compute_precision(counts)),
            )
            yield [
                name,
                label,
                *map(_to_cell, scores),
                *count_cells,
                *map(_to_cell, shares),
                patient,
            ]


def write(folder: Path, table: CaseTable) -> Path:
    """Write cases.csv and return its path. If the user has edited it, write a file beside it."""
    scores = ("dice", *table.meter.surface_columns, *lesions.COLUMNS, *_LESION_SCORES)
    content = csv_files.encode(("case", "label", *scores, "patient"), _build_rows(table))
    return editable_files.write_or_divert(folder / FILE, content)


def check_place(out: Path | None) -> None:
    """Refuse, before any scoring, a folder whose table was edited or is somebody else's."""
    if out:
        editable_files.check([out / FILE])


def write_if_asked(out: Path | None, table: CaseTable) -> str:
    """Write the table if there is an `out` folder, and return a line for the console.

    The line says where the table is or, without a folder, how to get it.
    """
    if not out:
        return f"With --out DIR, {FILE} has the scores of each case."
    return f"The scores of each case are in {summaries.shorten_path(write(out, table))}"


def _parse_score(text: str) -> float:
    """Read a cell, which may be empty or have a spreadsheet's decimal comma."""
    return float(text.replace(",", ".")) if text else np.nan


def _parse_table(rows: Sequence[Mapping[str, str]], labels: Sequence[str]) -> CaseTable:
    """Return the scores in the rows, which a user may have sorted or given more columns."""
    row_of = {(row["case"], row["label"]): row for row in rows}
    names = list(dict.fromkeys(row["case"] for row in rows))
    labels = labels or ["background", *dict.fromkeys(row["label"] for row in rows)]
    in_pixels = any(surfaces.PIXEL_COLUMNS[surfaces.HD95] in row for row in rows)
    meter = SegmentationMetrics(len(names), labels, in_pixels=in_pixels)
    for item, name in enumerate(names):
        dice = np.zeros(len(labels))  # with a column for the background
        for column, label in enumerate(labels[1:]):
            row = row_of[name, label]
            dice[column + 1] = _parse_score(row["dice"])
            meter.surfaces[item, column] = [_parse_score(row[key]) for key in meter.surface_columns]
            meter.lesions[item, column] = [
                _parse_score(row.get(key, "")) for key in lesions.COLUMNS
            ]
        # The meter keeps Dice as a fraction. Here that is dice / 1, or 0 / 0 for an empty cell.
        meter.add_mask(item, np.stack([np.nan_to_num(dice), ~np.isnan(dice)]))
    patients = {row["case"]: row["patient"] for row in rows if row.get("patient")}
    return CaseTable(names, patients, meter)


def read(folder: Path, case_count: int, labels: Sequence[str] = ()) -> CaseTable:
    """Return the scores in a run's cases.csv, which has no soft Dice or loss.

    `labels` has the background first. Without them, those of the table are taken. The table of an
    earlier release has no patients and no lesion counts.
    """
    refusal = UsageError(f"{folder / FILE} has lost some of its scores. Undo the edit.")
    try:
        header, *body = csv_files.read(folder / FILE)
        table = _parse_table([dict(zip(header, cells, strict=False)) for cells in body], labels)
    except (KeyError, ValueError) as error:
        raise refusal from error
    if len(table.names) != case_count:
        raise refusal
    return table
