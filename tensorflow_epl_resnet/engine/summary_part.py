"""What this app adds to the summary of a training."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StrategiesPart:
    strategies: str  # the switches that were on, in words


@dataclass(frozen=True)
class OverflowPart:
    """Only a training with AMP or with float16 transfer has this."""

    skipped_steps: int
