"""The epoch, history and time of a training, which each checkpoint's manifest stores."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common import checkpoints, settings
from common.checkpoints import Checkpoint
from common.protocols import ProcessGroup, RunConfig, TrainingData


@dataclass
class TrainingState:
    next_epoch: int = 0
    history: list[dict[str, float]] = field(default_factory=list)  # each epoch's scores
    samples: int = 0
    started: float = field(default_factory=time.perf_counter)  # moved back by earlier attempts

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def finish_epoch(self, samples: int, **modes: Mapping[str, float]) -> None:
        """Add an epoch to the history.

        `modes` has its results under `train` and, if evaluated, `val`.
        """
        kept = ("loss", "top1", "mean_dice", "ips")
        scores = {f"{mode}.{n}": own[n] for mode, own in modes.items() for n in kept if n in own}
        self.history.append({"epoch": self.next_epoch, **scores})
        self.next_epoch, self.samples = self.next_epoch + 1, self.samples + samples

    def best_epoch(self, score: str) -> float:
        return max(self.history, key=lambda scores: scores.get(score, -1))["epoch"]

    def stored(self) -> dict[str, Any]:
        counts = {"epoch": self.next_epoch - 1, "samples": self.samples, "seconds": self.seconds}
        return {**counts, "history": self.history}

    def restore(self, manifest: Mapping[str, Any]) -> None:
        self.next_epoch, self.history = manifest["epoch"] + 1, manifest["history"]
        self.samples = manifest["samples"]
        self.started -= manifest["seconds"]

    def resume(self, last: Checkpoint, config: RunConfig, group: ProcessGroup) -> None:
        self.restore(last.manifest)
        group.info(f"Resuming from {last.folder}: {self.next_epoch} of {config.epochs} epochs done")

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
        score: str = "val.top1",
    ) -> Checkpoint:
        """Save the epoch that has just ended, then prune all but the best and those to `keep`."""
        saved = checkpoints.save(parent / str(self.next_epoch - 1), write, manifest)
        best = self.best_epoch(score)
        checkpoints.prune(parent, lambda epoch: epoch == best or keep(epoch))
        return saved


def every(interval: int) -> Callable[[int], bool]:
    """Return a `keep` for each `interval`th epoch, or for none if it is 0."""
    return lambda epoch: interval > 0 and (epoch + 1) % interval == 0
