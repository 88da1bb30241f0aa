"""Each score as its values by case, from which its spread, its interval and differences follow.

A score is named as on the console, such as `mean_dice` or `dice.liver`.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.engine import lesions, surfaces
from tensorflow_vnet.engine.scores import SegmentationMetrics

SURFACE_DICE = "surface_dice"
RECALL = "lesion_recall"
PRECISION = "lesion_precision"
FALSE_POSITIVES = "false_positives_per_scan"


class CaseScores(NamedTuple):
    """The arguments of the functions in `intervals`, which has their meaning."""

    values: NDArray[np.float64]
    weights: NDArray[np.float64] | None = None


def find_labels_in_pieces(meter: SegmentationMetrics) -> list[str]:
    """Return the names of the labels that get lesion-wise scores."""
    counts_by_label = zip(meter.labels[1:], meter.lesions.swapaxes(0, 1), strict=True)
    return [label for label, counts in counts_by_label if lesions.comes_in_pieces(counts)]


def _list_lesion_scores(label: str, counts: NDArray[np.float64]) -> dict[str, CaseScores]:
    """Return a label's lesion-wise scores. The weights make every lesion count alike."""
    recall = CaseScores(lesions.compute_recall(counts), counts[:, lesions.TRUE])
    precision = CaseScores(lesions.compute_precision(counts), counts[:, lesions.PREDICTED])
    return {
        f"{RECALL}.{label}": recall,
        f"{PRECISION}.{label}": precision,
        f"{FALSE_POSITIVES}.{label}": CaseScores(counts[:, lesions.FALSE_POSITIVES]),
    }


def list_scores(
    meter: SegmentationMetrics, labels_in_pieces: Collection[str], *, are_scribbles: bool
) -> dict[str, CaseScores]:
    """Return every score by its name, also those that no case has."""
    dice = "scribble_dice" if are_scribbles else "dice"
    foreground = meter.labels[1:]
    scores = {f"mean_{dice}": CaseScores(meter.dice)}
    for name, labels, by_case in (
        (dice, foreground, meter.dice),
        (f"soft_{dice}", meter.labels, meter.soft_dice),
        (meter.surface_columns[surfaces.HD95], foreground, meter.surfaces[..., surfaces.HD95]),
        (SURFACE_DICE, foreground, meter.surfaces[..., surfaces.SURFACE_DICE]),
    ):
        for label, values in zip(labels, by_case.T, strict=True):
            scores[f"{name}.{label}"] = CaseScores(values)
    for label in labels_in_pieces:
        scores |= _list_lesion_scores(label, meter.lesions[:, foreground.index(label)])
    scores["loss"] = CaseScores(meter.losses)
    return scores
