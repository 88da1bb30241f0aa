"""The record of manifest.json, which describes a checkpoint or an export.

It has the keys that all apps share. Other keys are parts, as `common.records` describes them: an
app declares a dataclass for its own keys, and calls `manifest.read_part` with it.
"""

from dataclasses import dataclass, field
from typing import Any

from common.records import Record


@dataclass(frozen=True)
class TrainingPart:
    """What a checkpoint stores about its run, so that the run can resume from it."""

    data: dict[str, Any]  # counts and digests that identify the data
    epoch: int  # the last finished one, from 0; it is -1 inside the first epoch
    samples: int = 0  # trained on so far
    seconds: float = 0.0
    step: int = 0  # the steps that are done of the next epoch
    log: dict[str, Any] | None = None  # where the log ended
    periodic: list[int] = field(default_factory=list)  # the epochs whose checkpoints are kept


@dataclass(frozen=True, kw_only=True)
class Manifest(Record):
    """An app also makes one for weights that came without, with as much as it can tell of them."""

    app: str
    kind: str | None = None  # "checkpoint" or "export", if it describes a folder
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each, by its name
    weights_sha256: str = ""
    classes: list[str] = field(default_factory=list)  # in the order of the network's outputs
    network: dict[str, Any] = field(default_factory=dict)  # the settings that build it
    preprocessing: dict[str, Any] = field(default_factory=dict)  # those that prepare its input
    held_out: dict[str, Any] | None = None  # how the run chose its validation split
    # Only a checkpoint has these two.
    settings: dict[str, Any] = field(default_factory=dict)  # those that affect the weights
    history: list[dict[str, float]] = field(default_factory=list)  # each epoch's scores

    @property
    def is_export(self) -> bool:
        return self.kind == "export"

    @property
    def is_checkpoint(self) -> bool:
        return self.kind == "checkpoint"

    @property
    def has_settings(self) -> bool:
        """Whether it stores a training, as a run's checkpoints do."""
        return "settings" in self.stored

    @property
    def training(self) -> TrainingPart:
        """The position of the run. An export has none, and raises DamagedError."""
        return self.read_part(TrainingPart)
