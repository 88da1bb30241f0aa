"""Which samples a process sees, and their random draws: a function of seed, epoch and position."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Sample(NamedTuple):
    item: int  # index into the split
    draw: tuple[int, int, int] | None = None  # seed, epoch, position; None: no augmentation

    def generator(self) -> np.random.Generator:
        assert self.draw is not None
        return np.random.default_rng([1, *self.draw])


def steps_per_epoch(size: int, batch_size: int, replicas: int) -> int:
    return -(-size // (batch_size * replicas))


def epoch_order(
    size: int, seed: int, epoch: int, balance: NDArray[np.int64] | None = None
) -> NDArray[np.int64]:
    """Shuffle the items. With their labels to `balance`, each class gets as many places.

    A small class then repeats its images evenly, and a large one shows a sample of its own.
    """
    random = np.random.default_rng([0, seed, epoch])
    order = random.permutation(size)
    if balance is None:
        return order
    by_class = order[np.argsort(balance[order], kind="stable")]
    counts = np.unique(balance, return_counts=True)[1]
    turn, place = np.divmod(np.arange(size), len(counts))
    chosen = random.permutation(len(counts))[place]
    return random.permutation(
        by_class[(np.cumsum(counts) - counts)[chosen] + turn % counts[chosen]]
    )


def training_batches(
    size: int,
    batch_size: int,
    replicas: int,
    seed: int,
    epoch: int,
    rank: int,
    world: int,
    balance: NDArray[np.int64] | None = None,
    first: int = 0,
) -> Iterator[list[Sample]]:
    """Yield one rank's batches of an epoch, `replicas // world` for each step from the `first`.

    The last step is filled from the start of the epoch's order, so every sample is seen.
    """
    order = epoch_order(size, seed, epoch, balance)
    end = steps_per_epoch(size, batch_size, replicas) * replicas
    for batch in range(first * replicas + rank, end, world):
        positions = range(batch * batch_size, (batch + 1) * batch_size)
        yield [Sample(int(order[p % size]), (seed, epoch, p)) for p in positions]


def evaluation_batches(size: int, batch_size: int, rank: int, world: int) -> list[list[Sample]]:
    """Return one rank's batches.

    Each sample comes once, in the same batch at any number of ranks.
    """
    starts = range(rank * batch_size, size, world * batch_size)
    return [[Sample(i) for i in range(s, min(s + batch_size, size))] for s in starts]
