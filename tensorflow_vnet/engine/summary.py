"""V-Net's own keys in summary.json."""

import math
from dataclasses import dataclass
from typing import Any

from tensorflow_vnet.engine.scores import SegmentationMetrics


@dataclass(frozen=True)
class SurfaceScores:
    """Means over the cases, by label."""

    hd95_mm: dict[str, float]
    surface_dice: dict[str, float]
    unmatched: dict[str, float]  # the number of cases in which only one mask has the label
    tolerance_mm: float

    @classmethod
    def from_metrics(cls, meter: SegmentationMetrics, tolerance_mm: float) -> "SurfaceScores":
        return cls(**meter.compute_surface_scores(), tolerance_mm=tolerance_mm)

    def describe(self) -> list[str]:
        """Return a line for each label, for the console."""
        lines = []
        for label, dice in self.surface_dice.items():
            hd95 = self.hd95_mm.get(label, math.inf)
            line = f"{label}: HD95 {hd95:.2f} mm, "
            line += f"surface Dice {dice:.4f} at {self.tolerance_mm:g} mm"
            if count := self.unmatched.get(label):
                line += f"; HD95 leaves out {count} cases where only one mask has it"
            lines.append(line)
        return lines


@dataclass(frozen=True)
class VNetSummary:
    engine: str | None = None
    plan: dict[str, Any] | None = None  # only a training on patches has this and `precision`
    precision: str | None = None
    surfaces: SurfaceScores | None = None  # None if no case was held out
    data_identity: dict[str, Any] | None = None
