"""The position, history and time of a training, which each checkpoint stores."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import checkpoints, settings
from common.checkpoints import Checkpoint
from common.data import seen
from common.logging import LogPosition
from common.manifests import Manifest
from common.metrics import is_lower_better
from common.protocols import ProcessGroup, RunConfig, TrainingData

_FILE = "progress.npz"


@dataclass
class TrainingState:
    next_epoch: int = 0
    step: int = 0  # the steps of that epoch that are done
    # Inside an epoch, what the replicas do not share, such as BN's statistics: a row for each.
    by_replica: dict[str, NDArray[Any]] = field(default_factory=dict)
    points: list[list[float]] = field(default_factory=list)  # TensorBoard's, by step
    history: list[dict[str, float]] = field(default_factory=list)  # each epoch's scores
    samples: int = 0
    started: float = field(default_factory=time.perf_counter)  # moved back by earlier attempts
    log_mark: LogPosition | None = None  # where the log ended at the last checkpoint
    periodic: list[int] = field(default_factory=list)  # epochs whose checkpoints are kept
    record: bytes = b""  # what the weights have seen

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def entry(self, **modes: Mapping[str, Any]) -> dict[str, float]:
        """Return the history's entry for the current epoch, from its results by split.

        It has every result that is one number, and so no scores by label.
        """
        scores = {
            f"{mode}.{name}": value
            for mode, results in modes.items()
            for name, value in results.items()
            if not isinstance(value, Mapping)
        }
        return {"epoch": self.next_epoch, **scores}

    def finish_epoch(self, samples: int, **modes: Mapping[str, float]) -> None:
        """Add an epoch to the history.

        `modes` has its results under `train` and, if evaluated, `val`.
        """
        self.history.append(self.entry(**modes))
        self.next_epoch, self.samples = self.next_epoch + 1, self.samples + samples
        self.step, self.by_replica = 0, {}

    def best_epoch(self, score: str) -> float:
        """Return the first epoch with the best value of a `score`, such as val.loss."""
        sign = -1 if is_lower_better(score.partition(".")[2]) else 1

        def merit(entry: Mapping[str, float]) -> float:
            value = entry.get(score, math.nan)
            return -math.inf if math.isnan(value) else sign * value

        return max(self.history, key=merit, default={"epoch": -1})["epoch"]

    def needs_recalibration(
        self, config: Any, steps: int, decay: float, is_frozen: bool = False
    ) -> bool:
        """Return whether BN's statistics are to be recomputed after the current epoch of `steps`.

        Their running average spans 1 / (1 - decay) steps, and lags in a training of few such
        spans. It catches up sooner if the network before it `is_frozen`.
        """
        spans = config.epochs * steps * (1 - decay)
        is_short = config.recalibrate_short and spans < (7 if is_frozen else 15)
        is_wanted = is_short if config.recalibrate_bn is None else config.recalibrate_bn
        return bool(is_wanted and decay < 1 and self.next_epoch == config.epochs - 1)

    def stored(self) -> dict[str, Any]:
        counts = {"epoch": self.next_epoch - 1, "samples": self.samples, "seconds": self.seconds}
        return {**counts, "step": self.step, "history": self.history, "log": self.log_mark}

    def restore(self, manifest: Manifest) -> None:
        self.next_epoch, self.history = manifest.training.epoch + 1, manifest.history
        self.samples = manifest.training.samples
        self.log_mark, self.periodic = manifest.training.log, list(manifest.training.periodic)
        self.started -= manifest.training.seconds

    def resume(self, last: Checkpoint, config: RunConfig, group: ProcessGroup) -> None:
        self.restore(last.manifest)
        if _FILE in last.manifest.files:
            with np.load(last.folder / _FILE) as stored:
                self.by_replica = dict(stored)
            self.step, self.points = (
                last.manifest.training.step,
                self.by_replica.pop("points").tolist(),
            )
        done = f"{self.next_epoch} of {config.epochs} epochs done"
        steps = f", and {self.step} steps of the next" if self.step else ""
        group.info(f"Resuming from {last.folder}: {done}{steps}")

    @property
    def name(self) -> str:
        """The folder of a checkpoint at this position."""
        return f"{self.next_epoch}-step-{self.step}" if self.step else str(self.next_epoch - 1)

    def to_manifest(self, config: RunConfig, data: TrainingData) -> dict[str, Any]:
        """Return what a checkpoint needs, besides its files, for the run to resume from it."""
        training = settings.to_dict(config, only_training=True)
        return {"settings": training, "data": data.identity(), **self.stored()}

    def save(
        self,
        parent: Path,
        write: Callable[[Path], None],
        manifest: Mapping[str, Any],
        keep: Callable[[int], bool],
        score: str = "val.loss",
        is_lasting: bool = True,
    ) -> Checkpoint:
        """Save this position, then prune all but the best by `score` and those to `keep`.

        If `is_lasting`, an epoch that was once kept stays, whatever a later attempt's `keep` says.
        """
        epoch, best = self.next_epoch - 1, self.best_epoch(score)
        if is_lasting and not self.step and keep(epoch):
            self.periodic.append(epoch)

        def with_record(folder: Path) -> None:
            write(folder)
            (folder / seen.FILE).write_bytes(self.record)
            arrays: Any = {"points": np.array(self.points), **self.by_replica}
            np.savez(folder / _FILE, **arrays)

        details = {**manifest, "periodic": self.periodic}
        saved = checkpoints.save(parent / self.name, with_record, details)
        checkpoints.prune(parent, lambda old: old == best or old in self.periodic or keep(old))
        return saved


def keep_every(interval: int) -> Callable[[int], bool]:
    """Return a `keep` for each `interval`th epoch, or for none if it is 0."""
    return lambda epoch: interval > 0 and (epoch + 1) % interval == 0
