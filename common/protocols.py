"""What `common` needs of an app's configuration, data and process group."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray


# Frozen, so that mypy takes the fields for read-only, as those of the apps' dataclasses are.
@dataclass(frozen=True, init=False, match_args=False)
class RunConfig(Protocol):
    """The settings that every app has. `common.cli.options` explains them."""

    name: str
    out: Path | None
    checkpoint: Path | None
    data: Path | None
    dataset: str | None
    skip_bad_files: bool
    group_by: str | None
    score_seen: bool
    epochs: int
    save_minutes: float
    replicas: int | None
    device: str
    nproc: int
    nnodes: int | None
    node_rank: int | None
    master: str | None
    expected: Any  # a verdict.Expected, if the recipe states a figure
    origins: Mapping[str, str]  # where each setting came from, unless it has its default
    command: tuple[str, ...]  # the words of the command line

    @property
    def data_name(self) -> str: ...


@dataclass(frozen=True, init=False, match_args=False)
class BenchmarkConfig(Protocol):
    benchmark_steps: int
    benchmark_warmup_steps: int


class ScoredData(Protocol):
    """What a summary says about the data that was scored."""

    @property
    def warnings(self) -> tuple[str, ...]: ...
    @property
    def overlap(self) -> Any:
        """A `seen.Overlap`: how many validation examples the weights have trained on."""


class TrainingData(ScoredData, Protocol):
    """The two splits of a training."""

    @property
    def train(self) -> Sized: ...
    @property
    def val(self) -> Sized: ...
    @property
    def skipped(self) -> int:
        """The number of unreadable files that were left out."""

    @property
    def record(self) -> Any:
        """A `seen.Seen`: the examples that weights have seen once they have trained on this."""

    @property
    def used_classes(self) -> list[str]:
        """The class names that, with `list_files`, tell this data from any other.

        Placeholders such as "(unused 7)" are left out. Data with masks has no names here.
        """

    def list_files(self) -> Mapping[str, Mapping[str, str]]:
        """Return for each split its examples' names, each with a text that tells its content."""

    def identity(self) -> dict[str, Any]:
        """Return the counts and digests that must stay the same for a run to resume."""


@runtime_checkable
class IndexedData(Protocol):
    """Data that keeps its own list of examples in the run's folder."""

    def keep_in(self, run: Path, *, is_new: bool) -> None:
        """Write the list of examples into the folder `run`, from which a resumed run reads it.

        `is_new` says that the run has no checkpoint yet, so a list that is there is replaced.
        """


class ProcessGroup(Protocol):
    """The ranks of a run. Every rank must call `all_reduce_sum` and `barrier` in the same order."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def is_main(self) -> bool: ...
    @property
    def device_name(self) -> str: ...
    @property
    def warnings(self) -> tuple[str, ...]: ...
    def all_reduce_sum(self, values: NDArray[Any]) -> NDArray[np.float64]: ...
    def barrier(self) -> None: ...
    def info(self, text: str) -> None: ...
