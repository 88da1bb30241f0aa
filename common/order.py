"""Which samples a process sees, and their random draws: a function of seed, epoch and position."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Sample(NamedTuple):
    item: int  # index into the split
    draw: tuple[int, int, int] | None = None  # seed, epoch, position; None: no augmentation

    def generator(self) -> np.random.Generator:
        assert self.draw is not None
        return np.random.default_rng([1, *self.draw])


def steps_per_epoch(size: int, batch_size: int, replicas: int) -> int:
    return -(-size // (batch_size * replicas))


def training_batches(
    size: int, batch_size: int, replicas: int, seed: int, epoch: int, rank: int, world: int
) -> Iterator[list[Sample]]:
    """One process's batches: `replicas // world` for each step.

    The last step is filled from the start of the epoch's order, so every sample is seen.
    """
    order = np.random.default_rng([0, seed, epoch]).permutation(size)
    for batch in range(rank, steps_per_epoch(size, batch_size, replicas) * replicas, world):
        positions = range(batch * batch_size, (batch + 1) * batch_size)
        yield [Sample(int(order[p % size]), (seed, epoch, p)) for p in positions]


def evaluation_batches(size: int, batch_size: int, rank: int, world: int) -> list[list[Sample]]:
    """Each sample once. Whole batches are dealt out, so they are the same at any process count."""
    starts = range(rank * batch_size, size, world * batch_size)
    return [[Sample(i) for i in range(s, min(s + batch_size, size))] for s in starts]
