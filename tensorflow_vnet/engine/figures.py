"""The report's sections on cases: their scores, and slices with both outlines."""

import io
import zlib
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import watchdog
from common.run import report
from tensorflow_vnet.dataloading import cases, profiles
from tensorflow_vnet.dataloading.splits import Split
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.dataloading.volumes import Volume
from tensorflow_vnet.deploy.inference import Predictor
from tensorflow_vnet.engine import case_table, scores
from tensorflow_vnet.engine.scores import SegmentationMetrics

_COLOURS = ("#ffd400", "#00e5ff", "#ff5cf0", "#6cff5c", "#ff8a3d", "#9aa7ff")


def _slices(scan: Volume, truth: NDArray[Any], predicted: NDArray[Any], names: list[str]) -> str:
    """In each direction, the slice with the most foreground."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.5), layout="constrained")
    low, _, high = profiles.of_scan(scan).intensities[0]
    foreground, keys = (truth if truth.any() else predicted) > 0, {}
    for axis, axes in enumerate(figure.subplots(1, 3)):
        across, up = (other for other in range(3) if other != axis)
        index = int(foreground.sum((across, up)).argmax())
        aspect = scan.spacing[up] / scan.spacing[across]
        values = np.nan_to_num(np.moveaxis(scan.voxels, axis, 0)[index, ..., 0], posinf=0, neginf=0)
        axes.imshow(values.T, "gray", vmin=low, vmax=high, origin="lower", aspect=aspect)
        for mask, style in ((truth, "solid"), (predicted, "dotted")):
            plane = mask.take(index, axis).T
            for label in np.unique(plane[plane > 0]) if min(plane.shape) > 1 else ():
                colour = _COLOURS[(label - 1) % len(_COLOURS)]
                axes.contour(plane == label, [0.5], colors=colour, linestyles=style, linewidths=1.6)
                keys[names[label]] = colour
        axes.set(title=f"{profiles.PLANES[axis]} {index}", xticks=[], yticks=[])
    content = io.BytesIO()
    figure.savefig(content, format="jpeg", pil_kwargs={"quality": 92, "subsampling": 0})
    # The legend is text, since the browser has fonts for scripts that matplotlib lacks.
    legend = [f'<span style="color:{c}">\u25a0</span> {escape(name)}' for name, c in keys.items()]
    styles = "Solid: the data's mask. Dotted: predicted."
    picture = report.embedded(content, "jpeg", 'alt="three slices"')
    return f"{picture}<figcaption>{' '.join(legend)}<br>{styles}</figcaption>"


@watchdog.busy()
def report_sections(
    predictor: Predictor, found: Task, val: Split, meter: SegmentationMetrics
) -> dict[str, str]:
    names, case_dice = meter.labels, meter.case_dice
    ranked = np.argsort(case_dice, kind="stable").tolist()
    chosen = {"Best": ranked[-1], "Median": ranked[len(ranked) // 2], "Worst": ranked[0]}
    figures = []
    for title, item in chosen.items():
        scan, truth = cases.read_case(found, val.cases[item])
        if packed := meter.packed_masks.get(item):
            predicted = np.frombuffer(zlib.decompress(packed), np.uint8).reshape(scan.shape)
        else:
            predicted = predictor.segment(scan, found.modalities)
        caption = f"{title}: {escape(val.cases[item].name)}, Dice {case_dice[item]:.3f}"
        picture = _slices(scan, truth, predicted, names)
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
        "A label that is in neither mask of a case is left out of that label's scores. "
        f"{case_table.FILE} has every score of every case."
    )
    legend = scores.LEGEND if "soft_dice" in means else ""
    return {
        "Scores by label": f"<p>{escape(legend)} {escape(rule)}</p>"
        + report.table(("label", *kinds), by_label),
        "Cases": figures,
        "Dice by case, the worst first": report.table(("case", *meter.labels[1:]), by_case),
    }
