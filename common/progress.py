"""How far a training has come. It travels in each checkpoint's manifest."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    next_epoch: int = 0
    history: list[dict[str, float]] = field(default_factory=list)  # each epoch's scores
    samples: int = 0
    started: float = field(default_factory=time.perf_counter)  # moved back by earlier attempts

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def finish_epoch(self, samples: int, **modes: Mapping[str, float]) -> None:
        """`modes` has the epoch's results under `train` and, if it was evaluated, `val`."""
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
