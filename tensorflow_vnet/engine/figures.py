"""The report's sections on cases: their scores, and slices with both outlines."""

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
def report_sections(
    predictor: Predictor, found: Task, val: Split, meter: SegmentationMetrics
) -> dict[str, str]:
    names, case_dice = meter.labels, meter.case_dice
    ranked = np.argsort(case_dice, kind="stable").tolist()
    chosen = {"Best": ranked[-1], "Median": ranked[len(ranked) // 2], "Worst": ranked[0]}
    figures = ["<p>Solid outlines are the data's mask, and dotted ones are predicted.</p>"]
    for title, item in chosen.items():
        scan, truth = cases.read_case(found, val.cases[item])
        if packed := meter.packed_masks.get(item):
            predicted = packed.unpack()
        else:
            predicted = predictor.segment(scan, found.modalities).mask
        caption = f"{title}: {escape(val.cases[item].name)}, Dice {case_dice[item]:.3f}"
        picture = overlays.render_overlay(scan, names, truth, predicted)
        figures.append(f'<figure class="wide"><h3>{caption}</h3>{picture}</figure>')
    return tables([case.name for case in val.cases], meter, "".join(figures))


def tables(cases: Sequence[str], meter: SegmentationMetrics, figures: str = "") -> dict[str, str]:
    def cell(value: float) -> str:
        return "" if np.isnan(value) else f"{value:.4f}"

    means, dice = meter.scores() | meter.surface_scores(), meter.dice
    kinds = [kind for kind in ("dice", "soft_dice", "hd95_mm", "surface_dice") if kind in means]
    names = meter.labels[0 if "soft_dice" in means else 1 :]
    by_label = [(n, *(cell(means[kind].get(n, np.nan)) for kind in kinds)) for n in names]
    ranked = np.argsort(meter.case_dice, kind="stable")
    by_case = [(cases[item], *map(cell, dice[item])) for item in ranked]
    rule = (
        "A label that is in neither mask of a case, or was not drawn, is left out of its scores. "
        f"{case_table.FILE} has every score of every case."
    )
    legend = scores.LEGEND if "soft_dice" in means else ""
    return {
        "Scores by label": f"<p>{escape(legend)} {escape(rule)}</p>"
        + report.format_table(("label", *kinds), by_label),
        "Cases": figures,
        "Dice by case, the worst first": report.format_table(("case", *meter.labels[1:]), by_case),
    }
