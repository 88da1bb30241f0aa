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

    Without `balance`, each item comes once. To have all classes come equally often instead, pass
    each item's label as `balance`.
    """
    random = np.random.default_rng([_ORDER_STREAM, seed, epoch])
    order = random.permutation(size)
    if balance is None:
        return order
    return _balance_classes(order, labels=balance, random=random)


def _balance_classes(
    shuffled_items: NDArray[np.int64], labels: NDArray[np.int64], random: np.random.Generator
) -> NDArray[np.int64]:
    """Return as many items as were given, in random order, with each class equally often.

    The classes take turns to give their next item, and one that runs out starts again. So a small
    class repeats its items evenly, and a large one shows another part of them in each epoch. For
    the classes [a0] and [b0, b1, b2], the picks are a0, b0, a0, b1, which are then shuffled.
    """
    items_by_class = shuffled_items[np.argsort(labels[shuffled_items], kind="stable")]
    _, class_sizes = np.unique(labels, return_counts=True)
    class_starts = np.cumsum(class_sizes) - class_sizes  # in `items_by_class`
    class_count = len(class_sizes)
    classes_in_turn = random.permutation(class_count)

    picks = np.arange(len(shuffled_items))
    picked_classes = classes_in_turn[picks % class_count]
    earlier_picks_of_class = picks // class_count
    positions_in_class = earlier_picks_of_class % class_sizes[picked_classes]
    picked_items = items_by_class[class_starts[picked_classes] + positions_in_class]
    return random.permutation(picked_items)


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
    batches_in_epoch = count_steps_per_epoch(size, batch_size, replicas) * replicas
    for batch_index in range(first * replicas + rank, batches_in_epoch, world):
        # A position in the epoch also seeds the augmentation, so a repeated item is varied anew.
        positions = range(batch_index * batch_size, (batch_index + 1) * batch_size)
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
