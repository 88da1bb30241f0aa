"""What a training, a cross-validation or an evaluation has scored, for its summary and report."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from common.run import verdict
from common.run.verdict import Expected
from tensorflow_vnet.engine import case_scores, intervals, scores
from tensorflow_vnet.engine.case_table import CaseTable
from tensorflow_vnet.engine.intervals import Estimate
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.engine.summary import LesionCounts, SurfaceScores, VNetSummary


@dataclass(frozen=True)
class Result:
    table: CaseTable
    metrics: dict[str, Any]  # the summary's key of that name, on which the verdict rests
    surfaces: SurfaceScores
    intervals: dict[str, Estimate]  # by the score's name
    lesions: dict[str, LesionCounts]  # of the labels that come in several pieces

    @property
    def details(self) -> dict[str, Any]:
        """The keys that the summary gets beside `metrics`."""
        return {
            "surfaces": self.surfaces.to_json(),
            "intervals": {name: asdict(estimate) for name, estimate in self.intervals.items()},
            "lesions": {label: asdict(counts) for label, counts in self.lesions.items()},
        }

    def describe(self) -> str:
        """Return the text that precedes the `metrics` on the console."""
        part = VNetSummary(surfaces=self.surfaces, intervals=self.intervals, lesions=self.lesions)
        return part.describe(self.metrics)


def _sum_lesions(meter: SegmentationMetrics, label: str) -> LesionCounts:
    by_case = meter.lesions[:, meter.labels[1:].index(label)]
    counted = by_case[np.isfinite(by_case).all(1)]
    true, detected, predicted, false_positives = counted.sum(0).astype(int).tolist()
    return LesionCounts(true, detected, predicted, false_positives, scans=len(counted))


def summarise(
    table: CaseTable,
    tolerance: float,
    expected: Expected | None = None,
    *,
    are_scribbles: bool = False,
) -> Result:
    """Return the means, the intervals and the lesion counts of the scored cases.

    `tolerance` is that of the surface Dice, and `expected` has the recipe's scores.
    """
    meter = table.meter
    surface_scores = SurfaceScores.from_metrics(meter, tolerance)
    metrics = scores.rename_for_scribbles(meter.compute_scores(), are_scribbles=are_scribbles)
    # A surface score joins the metrics only if the recipe expects a value for it.
    metrics |= verdict.pick_stated(expected, surface_scores.to_json())

    labels_in_pieces = case_scores.find_labels_in_pieces(meter)
    all_scores = case_scores.list_scores(meter, labels_in_pieces, are_scribbles=are_scribbles)
    patients = table.list_patients()
    estimates = {}
    for name, (values, weights) in all_scores.items():
        if estimate := intervals.estimate(values, patients, weights):
            estimates[name] = estimate
    lesion_counts = {label: _sum_lesions(meter, label) for label in labels_in_pieces}
    return Result(table, metrics, surface_scores, estimates, lesion_counts)
