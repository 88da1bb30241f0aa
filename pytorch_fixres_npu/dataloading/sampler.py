"""Repeated augmentation: the order of a training epoch."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from common.data.order import Sample, epoch_order, steps_per_epoch
from pytorch_fixres_npu.config import Config


def _repeats(config: Config) -> int:
    return 1 if config.is_finetune else config.repeats


def steps(config: Config, size: int) -> int:
    samples = size if config.is_finetune else min(size * config.repeats, config.max_epoch_samples)
    return steps_per_epoch(samples, config.batch_size, config.replicas or 1)


def batches(
    config: Config,
    size: int,
    epoch: int,
    rank: int,
    world: int,
    labels: NDArray[np.int64] | None = None,
    first: int = 0,
) -> Iterator[list[Sample]]:
    """One process's batches: `replicas // world` for each step from the `first`.

    As published, a shuffled list with each image several times in a row is cut to twice the
    data's size and then read in a circle; replica r takes entries r, r + replicas, and so on.
    """
    replicas = config.replicas or 1
    shuffled = epoch_order(size, config.seed, epoch, labels if config.class_balanced else None)
    entries = np.repeat(shuffled, _repeats(config))[: 2 * size]
    per_step = config.batch_size * replicas
    for step in range(first, steps(config, size)):
        for replica in range(rank, replicas, world):
            positions = range(step * per_step + replica, (step + 1) * per_step, replicas)
            yield [
                Sample(int(entries[p % len(entries)]), (config.seed, epoch, p)) for p in positions
            ]
