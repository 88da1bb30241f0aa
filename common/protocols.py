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
    origins: Mapping[str, str]  # of the settings that do not have their defaults
    command: tuple[str, ...]

    @property
    def data_name(self) -> str: ...


@dataclass(frozen=True, init=False, match_args=False)
class BenchmarkConfig(Protocol):
    benchmark_steps: int
    benchmark_warmup_steps: int


class ScoredData(Protocol):
    @property
    def warnings(self) -> tuple[str, ...]: ...
    @property
    def overlap(self) -> Any:
        """A seen.Overlap."""


class TrainingData(ScoredData, Protocol):
    @property
    def train(self) -> Sized: ...
    @property
    def val(self) -> Sized: ...
    @property
    def skipped(self) -> int: ...
    @property
    def record(self) -> Any:
        """The seen.Seen of weights that have trained on it."""

    @property
    def used_classes(self) -> list[str]:
        """The classes that are a part of the data's identity."""

    def list_files(self) -> Mapping[str, Mapping[str, str]]: ...
    def identity(self) -> dict[str, Any]: ...


@runtime_checkable
class IndexedData(Protocol):
    def keep_in(self, run: Path, *, is_new: bool) -> None:
        """Write what the run will read when it resumes into its folder."""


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
