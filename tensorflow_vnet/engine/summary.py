"""V-Net's own keys in summary.json."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from common.run.summary_record import Summary
from tensorflow_vnet.engine import case_scores, scores
from tensorflow_vnet.engine.intervals import Estimate, describe_method
from tensorflow_vnet.engine.parent_comparison import ParentSummary
from tensorflow_vnet.engine.scores import SegmentationMetrics

# The console gives the intervals of these scores. The summary and the report have those of all.
_MAIN_SCORES = ("mean_dice", "dice", "mean_scribble_dice", "scribble_dice", case_scores.RECALL)


def has_scribbles(summary: Summary) -> bool:
    """Return whether a run was scored on scribbles: masks that label only some strokes."""
    return "mean_scribble_dice" in summary.metrics


@dataclass(frozen=True)
class SurfaceScores:
    """Means over the cases, by label. Lengths are in mm or, without a spacing, in pixels."""

    surface_dice: dict[str, float]
    unmatched: dict[str, float]  # the number of cases in which only one mask has the label
    hd95_mm: dict[str, float] | None = None
    tolerance_mm: float | None = None
    hd95_px: dict[str, float] | None = None
    tolerance_px: float | None = None

    @classmethod
    def from_metrics(cls, meter: SegmentationMetrics, tolerance: float) -> "SurfaceScores":
        means: dict[str, Any] = meter.compute_surface_scores()
        if meter.in_pixels:
            return cls(**means, tolerance_px=tolerance)
        return cls(**means, tolerance_mm=tolerance)

    @property
    def tolerance(self) -> float:
        return self.tolerance_mm or self.tolerance_px or 0.0

    def to_json(self) -> dict[str, Any]:
        """Return the fields without those of the other unit."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def describe(self) -> list[str]:
        """Return a line for each label, for the console."""
        lines = []
        unit = "mm" if self.tolerance_px is None else "pixels"
        for label, dice in self.surface_dice.items():
            hd95 = (self.hd95_mm or self.hd95_px or {}).get(label, math.inf)
            line = f"{label}: HD95 {hd95:.2f} {unit}, "
            line += f"surface Dice {dice:.4f} at {self.tolerance:g} {unit}"
            if count := self.unmatched.get(label):
                line += f"; HD95 leaves out {count} cases where only one mask has it"
            lines.append(line)
        return lines


@dataclass(frozen=True)
class LesionCounts:
    """One label's lesions in all scans in which they could be counted."""

    true: int
    detected: int
    predicted: int
    false_positives: int
    scans: int

    def describe(self) -> str:
        return (
            f"{self.detected} of {self.true} lesions are detected in {self.scans} scans, and "
            f"{self.false_positives} of {self.predicted} predicted ones are false"
        )


def _describe_intervals(estimates: Mapping[str, Estimate]) -> list[str]:
    """Return a line for each main score that has an interval, under one that gives the method."""
    lines = []
    for name, estimate in estimates.items():
        if estimate.interval and name.partition(".")[0] in _MAIN_SCORES:
            lines.append(
                f"  {name}: {estimate.mean:.4f} ({estimate.format_interval()}), "
                f"standard deviation {estimate.std:.4f}"
            )
    if not lines:
        return []
    return [describe_method(max(estimate.patients for estimate in estimates.values())), *lines]


@dataclass(frozen=True)
class VNetSummary:
    engine: str | None = None
    plan: dict[str, Any] | None = None  # only a training on patches has this and `precision`
    precision: str | None = None
    surfaces: SurfaceScores | None = None  # None if no case was held out
    data_identity: dict[str, Any] | None = None
    intervals: dict[str, Estimate] = field(default_factory=dict)  # by the score's name
    lesions: dict[str, LesionCounts] = field(default_factory=dict)  # by label
    never_found: dict[str, str] = field(default_factory=dict)  # the likely causes, by label
    parent: ParentSummary | None = None  # of a warm start

    def describe(self, metrics: Mapping[str, Any]) -> str:
        """Return the text that precedes the summary's `metrics` on the console."""
        lines = self.surfaces.describe() if self.surfaces else []
        lines += [f"{label}: {counts.describe()}" for label, counts in self.lesions.items()]
        lines += _describe_intervals(self.intervals)
        if self.parent:
            lines += self.parent.describe()
        if "soft_dice" in metrics:
            lines.append(scores.LEGEND)
        return "\n".join(lines)
