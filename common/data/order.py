"""Which samples a process sees, and their random draws: a function of seed, epoch and position."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The first word of a generator's seed, so that draws for different purposes are independent.
_ORDER_STREAM = 0
_AUGMENTATION_STREAM = 1


class Sample(NamedTuple):
    item: int  # index into the split
    draw: tuple[int, int, int] | None = None  # seed, epoch, position; None: no augmentation

    def generator(self) -> np.random.Generator:
        """Return the source of this sample's random augmentation."""
        assert self.draw is not None
        return np.random.default_rng([_AUGMENTATION_STREAM, *self.draw])


def count_steps_per_epoch(size: int, batch_size: int, replicas: int) -> int:
    return math.ceil(size / (batch_size * replicas))


def draw_epoch_order(
    size: int, seed: int, epoch: int, balance: NDArray[np.int64] | None = None
) -> NDArray[np.int64]:
    """Return the indices of a split of `size` items, in the random order of one epoch.

    `balance` has each item's label, if every class is to fill equally many of the `size` places.
    The classes then take turns to fill the places, each with its next shuffled item. So a small
    class repeats its items evenly, and a large one shows another part of them in each epoch.
    """
    random = np.random.default_rng([_ORDER_STREAM, seed, epoch])
    order = random.permutation(size)
    if balance is None:
        return order
    sorted_by_class = order[np.argsort(balance[order], kind="stable")]
    _, class_sizes = np.unique(balance, return_counts=True)
    class_starts = np.cumsum(class_sizes) - class_sizes
    # In each round every class fills one place: with its first item in round 0, and so on.
    round_of_place, turn_of_place = np.divmod(np.arange(size), len(class_sizes))
    class_of_place = random.permutation(len(class_sizes))[turn_of_place]
    offsets = round_of_place % class_sizes[class_of_place]
    item_of_place = sorted_by_class[class_starts[class_of_place] + offsets]
    return random.permutation(item_of_place)


def draw_training_batches(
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
    """Yield one rank's batches of an epoch, from the step `first` on.

    A step has a batch for each of the `replicas` (copies of the network), and the `world` ranks
    take those batches in turn. The last step is filled from the start of the epoch's order, so
    every sample is seen. `size` and `balance` are as for `draw_epoch_order`.
    """
    order = draw_epoch_order(size, seed, epoch, balance)
    end = count_steps_per_epoch(size, batch_size, replicas) * replicas
    for batch in range(first * replicas + rank, end, world):
        positions = range(batch * batch_size, (batch + 1) * batch_size)
        yield [
            Sample(int(order[position % size]), (seed, epoch, position)) for position in positions
        ]


def list_evaluation_batches(
    size: int, batch_size: int, rank: int, world: int
) -> list[list[Sample]]:
    """Return one rank's batches of a split of `size` items, which `world` ranks share.

    Each sample comes once, and is in the same batch whatever the number of ranks.
    """
    batches = []
    for start in range(rank * batch_size, size, world * batch_size):
        end = min(start + batch_size, size)
        batches.append([Sample(item) for item in range(start, end)])
    return batches
