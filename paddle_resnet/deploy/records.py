"""This app's own keys in manifest.json and summary.json, each group as a typed record.

`manifest.read_part` reads one and checks it, and `dataclasses.asdict` gives the keys to store.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class QuantisationPart:
    """In the manifest of a checkpoint or an export."""

    weight_bits: int | None = None  # stored only for a network that was trained with --qat


@dataclass(frozen=True)
class LossScalerState:
    skipped: int  # the steps that an overflow has cost so far
    scaler: dict[str, Any]  # the state dict of Paddle's GradScaler; empty without --amp


@dataclass(frozen=True)
class AmpPart:
    """In the manifest of a checkpoint."""

    amp: LossScalerState


@dataclass(frozen=True)
class AmpSummary:
    """In the summary of a run with --amp."""

    skipped_steps: int


@dataclass(frozen=True)
class Int8Summary:
    """In the summary of a run with --qat, whose metrics are those of the exported INT8 file."""

    scored_from: str  # that file's name
    checkpoint_metrics: dict[str, float]  # of the same network in Paddle
    bytes: dict[str, int]  # the size of the INT8 file and of the float one, by name
