"""The record of summary.json, which holds the result of a training or an evaluation.

It has the keys that all apps share. An app reads its own keys with `summary.read_part`, as
`common.records` describes.
"""

from dataclasses import dataclass, field
from typing import Any

from common.records import Record

Scores = dict[str, Any]  # by name: a number, or a number for each label


@dataclass(frozen=True, kw_only=True)
class Summary(Record):
    """A run that did not finish may have stored no more than its app and its status."""

    app: str = ""
    status: str = ""  # "complete", "stopped" or "failed"
    recipe: str | None = None
    data: str | None = None  # the name of the data set or of its folder
    metrics: Scores = field(default_factory=dict)
    examples: int = 0  # that were scored
    seen: dict[str, Any] | None = None  # counts of validation examples that had been trained on
    throughput: float = 0.0  # samples a second
    seconds: float = 0.0
    weights_sha256: str | None = None
    val_sha256: str | None = None  # of the validation split; only a training stores it
    verdict: str | None = None
    departures: list[str] = field(default_factory=list)  # how the run differs from its recipe
    warnings: list[str] = field(default_factory=list)
    command: str = ""
    versions: dict[str, Any] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    # Only the pooled result of several seeds has these two.
    spread: Scores = field(default_factory=dict)  # each score's standard deviation
    seeds: list[dict[str, Any]] = field(default_factory=list)  # each seed's result

    @property
    def is_complete(self) -> bool:
        return self.status == "complete"
