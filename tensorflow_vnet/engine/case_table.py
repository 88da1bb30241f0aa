"""cases.csv, with a row of scores for each case and label, and their means for the console."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UsageError
from common.files import write_bytes
from common.run import run_folder, summaries
from tensorflow_vnet.engine import scores, surfaces
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.imaging import tables

FILE = "cases.csv"
HEADER = ("case", "label", "dice", *surfaces.COLUMNS)


def rows(names: Sequence[str], meter: SegmentationMetrics) -> Iterator[list[str]]:
    """A score that has no meaning, as neither mask has the label, is empty."""
    for name, by_label, others in zip(names, meter.dice, meter.surfaces, strict=True):
        for label, dice, values in zip(meter.labels[1:], by_label, others, strict=True):
            yield [name, label, *("" if np.isnan(v) else f"{v:.8g}" for v in (dice, *values))]


def write(folder: Path, names: Sequence[str], meter: SegmentationMetrics) -> None:
    write_bytes(folder / FILE, tables.encode(HEADER, rows(names, meter)))


def check_place(out: Path | None) -> None:
    """Refuse to replace a table that is somebody else's, such as a list of patients."""
    if out and (out / FILE).exists() and not (out / run_folder.CONFIG).exists():
        raise UsageError(f"{out / FILE} was not written by this app. Choose another --out.")


def write_if_asked(out: Path | None, names: Sequence[str], meter: SegmentationMetrics) -> str:
    """Return a line that says where the table is, or how to get it."""
    if not out:
        return f"With --out DIR, {FILE} has the scores of each case."
    write(out, names, meter)
    return f"The scores of each case are in {summaries.shown(out / FILE)}"


def read(folder: Path, labels: Sequence[str]) -> tuple[list[str], SegmentationMetrics]:
    """Return the cases' names and scores, less the soft ones."""
    with (folder / FILE).open(encoding="utf-8", newline="") as file:
        body = list(csv.reader(file))[1:]
    names = [row[0].removeprefix("'") for row in body[:: len(labels) - 1]]
    values = np.array([[cell or "nan" for cell in row[2:]] for row in body], np.float64)
    meter = SegmentationMetrics(len(names), labels)
    for item, own in enumerate(values.reshape(len(names), len(labels) - 1, len(HEADER) - 2)):
        dice = np.insert(own[:, 0], 0, 0)
        meter.add_mask(item, np.stack([np.nan_to_num(dice), ~np.isnan(dice)]))
        meter.surfaces[item] = own[:, 1:]
    return names, meter


def summary_keys(meter: SegmentationMetrics, tolerance: float) -> dict[str, Any]:
    return {"surfaces": {**meter.surface_scores(), "tolerance_mm": tolerance}}


def describe(summary: Mapping[str, Any]) -> str:
    """What the console says before a summary's Dice scores."""
    lines = []
    found = summary.get("surfaces", {})
    for label, dice in found.get("surface_dice", {}).items():
        hd95, lone = found["hd95_mm"].get(label, np.inf), found["unmatched"].get(label)
        lines.append(
            f"{label}: HD95 {hd95:.2f} mm, surface Dice {dice:.4f} at {found['tolerance_mm']:g} mm"
            + (f"; HD95 leaves out {lone} cases where only one mask has it" if lone else "")
        )
    if "soft_dice" in summary.get("metrics", ()):
        lines.append(scores.LEGEND)
    return "\n".join(lines)
