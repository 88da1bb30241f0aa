"""The report's sections on cases: their scores, and slices with both outlines.

Label 0 is the background, so the labels from 1 on are the foreground.
"""

from collections.abc import Sequence
from html import escape

import numpy as np

from common import watchdog
from common.run import report
from tensorflow_vnet.dataloading import cases
from tensorflow_vnet.dataloading.splits import Split
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.engine import case_table, scores
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.imaging import overlays
from tensorflow_vnet.imaging.predictor import Predictor


@watchdog.suspend_timeout()
def build_sections(
    predictor: Predictor, task: Task, val: Split, meter: SegmentationMetrics
) -> dict[str, str]:
    """Return the tables of scores, and overlays of the best, the median and the worst case."""
    case_dice = meter.case_dice
    ranked = np.argsort(case_dice, kind="stable").tolist()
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
    return build_tables([case.name for case in val.cases], meter, "".join(figures))


def _format_score(value: float) -> str:
    return "" if np.isnan(value) else f"{value:.4f}"


def build_tables(
    case_names: Sequence[str], meter: SegmentationMetrics, figures: str = ""
) -> dict[str, str]:
    """Return the report's sections as HTML, by their titles.

    They are the scores by label, the given HTML of `figures`, and the Dice of each case.
    """
    means = meter.compute_scores() | meter.compute_surface_scores()
    has_soft_dice = "soft_dice" in means
    columns = [name for name in ("dice", "soft_dice", "hd95_mm", "surface_dice") if name in means]
    labels = meter.labels if has_soft_dice else meter.labels[1:]  # only it scores the background
    by_label = []
    for label in labels:
        cells = [_format_score(means[column].get(label, np.nan)) for column in columns]
        by_label.append((label, *cells))
    dice = meter.dice
    worst_first = np.argsort(meter.case_dice, kind="stable")
    by_case = [(case_names[item], *map(_format_score, dice[item])) for item in worst_first]
    rule = (
        "A label that is in neither mask of a case, or was not drawn, is left out of its scores. "
        f"{case_table.FILE} has every score of every case."
    )
    legend = scores.LEGEND if has_soft_dice else ""
    return {
        "Scores by label": f"<p>{escape(legend)} {escape(rule)}</p>"
        + report.format_table(("label", *columns), by_label),
        "Cases": figures,
        "Dice by case, the worst first": report.format_table(("case", *meter.labels[1:]), by_case),
    }
