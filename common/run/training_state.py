"""The position, history and time of a training, which each checkpoint stores."""

import io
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
# A running average of batch normalisation spans 1 / (1 - decay) steps. It has caught up with the
# weights after this many such spans, and sooner if the layers before it are frozen.
_SPANS_TO_CATCH_UP = 15
_SPANS_TO_CATCH_UP_IF_FROZEN = 7


@dataclass
class TrainingState:
    """How far a training has come. It is the same on every rank."""

    next_epoch: int = 0
    step: int = 0  # the steps of that epoch that are done
    # Inside an epoch, what the replicas do not share, such as the statistics of batch
    # normalisation. Each array has a row for each replica.
    by_replica: dict[str, NDArray[Any]] = field(default_factory=dict)
    points: list[list[float]] = field(default_factory=list)  # of the curves by step
    history: list[dict[str, float]] = field(default_factory=list)  # each epoch's scores
    samples: int = 0  # trained on so far
    started: float = field(default_factory=time.perf_counter)  # moved back by earlier attempts
    log_mark: LogPosition | None = None  # where the log ended at the last checkpoint
    periodic: list[int] = field(default_factory=list)  # epochs whose checkpoints are kept
    record: bytes = b""  # the file that says which examples the weights have seen

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def build_history_entry(self, **results_by_split: Mapping[str, Any]) -> dict[str, float]:
        """Return the history's entry for the current epoch, from its results by split.

        It has every result that is one number, and so no scores by label.
        """
        entry: dict[str, float] = {"epoch": self.next_epoch}
        for split, results in results_by_split.items():
            for name, value in results.items():
                if not isinstance(value, Mapping):
                    entry[f"{split}.{name}"] = value
        return entry

    def finish_epoch(self, samples: int, **results_by_split: Mapping[str, float]) -> None:
        """Add an epoch to the history.

        `results_by_split` has its results under `train` and, if evaluated, `val`.
        """
        self.history.append(self.build_history_entry(**results_by_split))
        self.next_epoch += 1
        self.samples += samples
        self.step = 0
        self.by_replica = {}

    def find_best_epoch(self, score: str) -> float:
        """Return the first epoch with the best value of a `score`, such as val.loss, or -1."""
        _split, _, name = score.partition(".")
        sign = -1 if is_lower_better(name) else 1

        def rate(entry: Mapping[str, float]) -> float:
            """Return an epoch's score such that higher is better. A missing one or NaN is worst."""
            value = entry.get(score, math.nan)
            return -math.inf if math.isnan(value) else sign * value

        return max(self.history, key=rate, default={"epoch": -1})["epoch"]

    def needs_recalibration(
        self, config: Any, steps: int, decay: float, *, is_frozen: bool = False
    ) -> bool:
        """Return whether to recompute batch normalisation's statistics after the current epoch.

        That is done after the last epoch: as --recalibrate-bn says, or else if the training is too
        short for the running averages to catch up. An epoch has `steps` steps, and `is_frozen` says
        whether the layers before the normalisation are frozen.

        `decay` is the share of its old value that a running average keeps at each step.
        """
        if self.next_epoch != config.epochs - 1 or decay >= 1:
            return False
        if config.recalibrate_bn is not None:
            return bool(config.recalibrate_bn)
        # A running average remembers about 1 / (1 - decay) steps, which is one span.
        spans = config.epochs * steps * (1 - decay)
        needed_spans = _SPANS_TO_CATCH_UP_IF_FROZEN if is_frozen else _SPANS_TO_CATCH_UP
        # `recalibrate_short` is off only in runs of a release that did not have this default.
        return bool(config.recalibrate_short and spans < needed_spans)

    def restore(self, manifest: Manifest) -> None:
        """Take the position after the last whole epoch from a checkpoint's manifest."""
        training = manifest.training
        self.next_epoch = training.epoch + 1
        self.history = list(manifest.history)
        self.samples = training.samples
        self.log_mark = training.log
        self.periodic = list(training.periodic)
        # Move the start back, so that `seconds` includes the time of earlier attempts.
        self.started -= training.seconds

    def resume(self, last: Checkpoint, config: RunConfig, group: ProcessGroup) -> None:
        """Take the position of a checkpoint, also inside an epoch, and tell the user."""
        self.restore(last.manifest)
        if _FILE in last.manifest.files:
            with np.load(last.folder / _FILE) as arrays:
                self.by_replica = dict(arrays)
            # The same file also holds the curves, which are no state of a replica.
            self.points = self.by_replica.pop("points").tolist()
            self.step = last.manifest.training.step
        position = f"{self.next_epoch} of {config.epochs} epochs done"
        if self.step:
            position += f", and {self.step} steps of the next"
        group.info(f"Resuming from {last.folder}: {position}")

    @property
    def name(self) -> str:
        """The name of a checkpoint's folder at this position.

        It is "3" after epoch 3 (counted from 0), and "4-step-250" inside the next epoch.
        """
        return f"{self.next_epoch}-step-{self.step}" if self.step else str(self.next_epoch - 1)

    def to_manifest(self, config: RunConfig, data: TrainingData) -> dict[str, Any]:
        """Return what a checkpoint needs, besides its files, for the run to resume from it."""
        return {
            "settings": settings.to_dict(config, only_training=True),
            "data": data.identity(),
            "epoch": self.next_epoch - 1,
            "samples": self.samples,
            "seconds": self.seconds,
            "step": self.step,
            "history": self.history,
            "log": self.log_mark,
        }

    def save(
        self,
        parent: Path,
        write: Callable[[Path], None],
        manifest: Mapping[str, Any],
        keep: Callable[[int], bool],
        score: str = "val.loss",
        *,
        is_lasting: bool = True,
    ) -> Checkpoint:
        """Save a checkpoint of this position in `parent`, and delete old ones.

        `write` puts the framework's files into the folder that it is given, and `manifest` has the
        keys for manifest.json. Besides the newest checkpoints, the best by `score` stays, and so do
        the epochs that `keep` accepts. With `is_lasting`, an epoch that `keep` accepts now stays
        for good, even if the run is later resumed with another `keep`.
        """
        epoch = self.next_epoch - 1
        best_epoch = self.find_best_epoch(score)
        # `step` is 0 at the end of an epoch. `periodic` lists the epochs that stay for good.
        if is_lasting and not self.step and keep(epoch):
            self.periodic.append(epoch)

        def write_all_files(folder: Path) -> None:
            write(folder)
            (folder / seen.FILE).write_bytes(self.record)
            arrays: Any = {"points": np.array(self.points), **self.by_replica}
            content = io.BytesIO()  # on a full disk, NumPy 1's half-written archive prints a trace
            np.savez(content, **arrays)
            (folder / _FILE).write_bytes(content.getvalue())

        def should_keep(old_epoch: int) -> bool:
            return old_epoch == best_epoch or old_epoch in self.periodic or keep(old_epoch)

        details = {**manifest, "periodic": self.periodic}
        saved = checkpoints.save(parent / self.name, write_all_files, details)
        checkpoints.prune(parent, should_keep)
        return saved


def keep_every(interval: int) -> Callable[[int], bool]:
    """Return a `keep` for `save` that accepts each `interval`th epoch, or none if that is 0."""
    return lambda epoch: interval > 0 and (epoch + 1) % interval == 0
