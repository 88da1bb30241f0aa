"""Which samples a process sees, and their random draws: a function of seed, epoch and position."""

import math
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
    """Yield one rank's batches of an epoch, `replicas // world` for each step.

    The last step is filled from the start of the epoch's order, so every sample is seen.
    """
    order = np.random.default_rng([0, seed, epoch]).permutation(size)
    for batch in range(rank, steps_per_epoch(size, batch_size, replicas) * replicas, world):
        positions = range(batch * batch_size, (batch + 1) * batch_size)
        yield [Sample(int(order[p % size]), (seed, epoch, p)) for p in positions]


def evaluation_batches(size: int, batch_size: int, rank: int, world: int) -> list[list[Sample]]:
    """Return one rank's batches.

    Each sample comes once, in the same batch at any number of ranks.
    """
    starts = range(rank * batch_size, size, world * batch_size)
    return [[Sample(i) for i in range(s, min(s + batch_size, size))] for s in starts]


def random_box(
    random: np.random.Generator,
    width: int,
    height: int,
    scale: tuple[float, float],
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
) -> tuple[int, int, int, int]:
    """Draw a random resized crop's box, by area and aspect ratio: left, top, right, bottom."""
    narrowest, widest = ratio
    for _ in range(100):
        area = width * height * random.uniform(*scale)
        aspect = math.exp(random.uniform(math.log(narrowest), math.log(widest)))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            break
    else:  # a panorama or a strip: the largest window of an allowed shape
        w, h = min(width, math.ceil(height * widest)), min(height, math.ceil(width / narrowest))
    left, top = int(random.integers(width - w + 1)), int(random.integers(height - h + 1))
    return left, top, left + w, top + h
