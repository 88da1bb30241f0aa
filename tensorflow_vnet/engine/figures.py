"""The report's sections on cases: their scores, and slices with both outlines.

Label 0 is the background, so the labels from 1 on are the foreground.
"""

from collections.abc import Mapping
from html import escape

import numpy as np

from common import watchdog
from common.metrics import flatten_scores
from common.run import report
from tensorflow_vnet.dataloading import cases
from tensorflow_vnet.dataloading.splits import Split
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.engine import case_table, intervals, lesions, scores
from tensorflow_vnet.engine.intervals import Estimate
from tensorflow_vnet.engine.result import Result
from tensorflow_vnet.imaging import overlays
from tensorflow_vnet.imaging.predictor import Predictor

_SCORES_HEADER = ("score", "mean", "95% interval", "SD", "median", "quartiles", "cases")
_LESIONS_HEADER = (
    "case",
    "true",
    "detected",
    "predicted",
    "false positives",
    "recall",
    "precision",
)
_LESION_RULE = (
    "A lesion is a connected piece of any size. It is detected if any of its voxels is predicted, "
    "and a predicted one is false if it holds no true voxel. The mean recall and precision are "
    "of all scans' lesions together."
)


@watchdog.suspend_timeout()
def build_sections(predictor: Predictor, task: Task, val: Split, result: Result) -> dict[str, str]:
    """Return the tables of scores, and overlays of the best, the median and the worst case."""
    meter = result.table.meter
    case_dice = meter.case_dice
    ranked = np.argsort(case_dice, kind="stable").tolist()
    # A case in which both masks are empty has nothing to show.
    dice = meter.dice
    ranked = [item for item in ranked if np.isfinite(dice[item]).any()] or ranked
    chosen = {"Best": ranked[-1], "Median": ranked[len(ranked) // 2], "Worst": ranked[0]}
    figures = ["<p>Solid outlines are the data's mask, and dotted ones are predicted.</p>"]
    for title, item in chosen.items():
        scan, truth = cases.read_case(task, val.cases[item])
        # The meter has this rank's predictions, compressed. Another rank's case is predicted again.
        if packed := meter.packed_masks.get(item):
            predicted = packed.unpack()
        else:
            predicted = predictor.segment(scan, task.modalities).mask
        caption = f"{title}: {escape(val.cases[item].name)}, Dice {case_dice[item]:.3f}"
        overlay = overlays.render_overlay(scan, meter.labels, truth, predicted)
        figures.append(f'<figure class="wide"><h3>{caption}</h3>{overlay}</figure>')
    return build_tables(result, "".join(figures))


def _format_score(value: float | None) -> str:
    return "" if value is None or np.isnan(value) else f"{value:.4f}"


def _format_tiles(result: Result) -> str:
    """Return the large numbers that open the report, each with its interval."""
    tiles = []
    for name, value in flatten_scores(result.metrics).items():
        estimate = result.intervals.get(name)
        note = f"95%: {estimate.format_interval()}" if estimate and estimate.interval else ""
        tiles.append(report.format_tile(name, _format_score(value), note))
    return "".join(tiles)


def _format_estimates(estimates: Mapping[str, Estimate]) -> str:
    """Return the table of every score's mean, interval and spread, under a paragraph on them."""
    rows = []
    for name, estimate in estimates.items():
        rows.append(
            [
                name,
                _format_score(estimate.mean),
                estimate.format_interval(),
                _format_score(estimate.std),
                _format_score(estimate.median),
                " to ".join(map(_format_score, estimate.quartiles)),
                estimate.cases,
            ]
        )
    patient_count = max((estimate.patients for estimate in estimates.values()), default=0)
    sentences = [
        intervals.describe_method(patient_count),
        "The standard deviation (SD), the median and the quartiles are of the single cases.",
        "A label that is in neither mask of a case, or was not drawn, is left out of its scores.",
        f"{case_table.FILE} has every score of every case.",
    ]
    if any(name.startswith("soft_") for name in estimates):
        sentences.append(scores.LEGEND)
    return f"<p>{escape(' '.join(sentences))}</p>{report.format_table(_SCORES_HEADER, rows)}"


def _format_lesions(result: Result) -> str:
    """Return a table of each scan's lesions for each label that comes in several pieces."""
    if not result.lesions:
        return ""
    meter = result.table.meter
    parts = [f"<p>{escape(_LESION_RULE)}</p>"]
    for label, totals in result.lesions.items():
        counts = meter.lesions[:, meter.labels[1:].index(label)]
        recall = lesions.compute_recall(counts)
        precision = lesions.compute_precision(counts)
        rows = []
        for item in np.argsort(recall, kind="stable"):
            if np.isfinite(counts[item]).all():
                shares = [_format_score(recall[item]), _format_score(precision[item])]
                rows.append([result.table.names[item], *counts[item].astype(int), *shares])
        parts.append(f"<h3>{escape(label)}: {escape(totals.describe())}</h3>")
        parts.append(report.format_table(_LESIONS_HEADER, rows))
    return "".join(parts)


def build_tables(result: Result, figures: str = "") -> dict[str, str]:
    """Return the report's sections as HTML, by their titles.

    They are the scores, the lesions, the given HTML of `figures`, and the Dice of each case.
    """
    names = result.table.names
    meter = result.table.meter
    dice = meter.dice
    worst_first = np.argsort(meter.case_dice, kind="stable")
    by_case = [(names[item], *map(_format_score, dice[item])) for item in worst_first]
    return {
        report.SCORE_TILES: _format_tiles(result),
        "Scores": _format_estimates(result.intervals),
        "Lesions by case, the lowest recall first": _format_lesions(result),
        "Cases": figures,
        "Dice by case, the worst first": report.format_table(("case", *meter.labels[1:]), by_case),
    }
