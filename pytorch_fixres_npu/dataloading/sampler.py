"""Repeated augmentation: the order of a training epoch."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from common.data.order import Sample, count_steps_per_epoch, draw_epoch_order
from pytorch_fixres_npu.config import Config


def count_steps(config: Config, image_count: int) -> int:
    """Return the number of optimiser steps in an epoch.

    Outside fine-tuning, an epoch counts each image --repeats times, up to --max-epoch-samples.
    """
    if config.is_finetune:
        samples = image_count
    else:
        samples = min(image_count * config.repeats, config.max_epoch_samples)
    return count_steps_per_epoch(samples, config.batch_size, config.replicas or 1)


def order_batches(
    config: Config,
    image_count: int,
    epoch: int,
    rank: int,
    world_size: int,
    labels: NDArray[np.int64] | None = None,
    first_step: int = 0,
) -> Iterator[list[Sample]]:
    """Yield the samples of each of one rank's batches in an epoch.

    A step has `config.replicas` batches, which the ranks share, so the order does not depend on
    their number. As published, a shuffled list with each image several times in a row is cut to
    twice the data's size and then read in a circle; replica r takes entries r, r + replicas, and
    so on. A sample's augmentation is drawn from the seed, the epoch and its position.

    --class-balanced needs the images' `labels`. A resumed epoch goes on from `first_step`.
    """
    replicas = config.replicas or 1
    repeats = 1 if config.is_finetune else config.repeats
    labels_to_balance = labels if config.class_balanced else None
    shuffled = draw_epoch_order(image_count, config.seed, epoch, labels_to_balance)
    entries = np.repeat(shuffled, repeats)[: 2 * image_count]
    per_step = config.batch_size * replicas
    for step in range(first_step, count_steps(config, image_count)):
        for replica in range(rank, replicas, world_size):
            positions = range(step * per_step + replica, (step + 1) * per_step, replicas)
            yield [
                Sample(int(entries[position % len(entries)]), (config.seed, epoch, position))
                for position in positions
            ]
