"""Passes over the training data: an epoch of updates, and one that only measures BN."""

import itertools
import math
import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
import tensorflow as tf

from common.data import order
from common.errors import RunError
from common.logging import Log
from common.run.recalibration import mean_statistics
from tensorflow_epl_resnet.dataloading import loader
from tensorflow_epl_resnet.engine import checkpointing
from tensorflow_epl_resnet.engine.checkpointing import Run


def _batches(run: Run, epoch: int, size: int) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
    config, group, train = run.config, run.group, run.data.train
    shape = (len(train), config.batch_size, config.replicas or 1)
    plan = order.training_batches(*shape, config.seed, epoch, group.rank, group.size)
    return loader.batches(config, train, list(itertools.chain(*plan)), size)


def recalibrate(run: Run, epoch: int) -> None:
    """Give BN the statistics of the current weights on an epoch's batches."""
    statistics = run.trainer.statistics

    def from_zero(batch: tuple[tf.Tensor, tf.Tensor]) -> Any:
        for variable in statistics:
            variable.assign(tf.zeros(variable.shape))
        run.trainer.model(batch[0], training=True)
        return np.concatenate([variable.numpy() for variable in statistics])

    batches = _batches(run, epoch, run.config.batch_size // run.config.pipeline_num_micro_batch)
    mean = mean_statistics(batches, from_zero, run.config.bn_decay, run.group)
    parts = tf.split(mean, [variable.shape[0] for variable in statistics])
    for variable, part in zip(statistics, parts, strict=True):
        variable.assign(part)


def train_one_epoch(run: Run, epoch: int, steps: int, log: Log) -> dict[str, float]:
    config, group, trainer = run.config, run.group, run.trainer
    replicas, skipped = config.replicas or 1, int(trainer.loss_scale.skipped_steps)
    per_step = config.batch_size * replicas
    losses, marks = [], [time.perf_counter()]
    batches = _batches(run, epoch, per_step // group.size)
    for index, batch in enumerate(batches, epoch * steps):
        loss = float(trainer.step(*batch))
        if math.isfinite(loss):
            losses.append(loss)
        elif not trainer.may_overflow:
            raise checkpointing.diverged(f"the loss of step {index} is")
        marks.append(time.perf_counter())
        line = f"[Iteration {index} ], Time: {marks[-1] - marks[-2]:.4} ."
        log.record([epoch, index % steps], {"train.loss": loss}, line)
        log.advance(per_step, loss)
    if not losses:
        raise checkpointing.diverged("every loss of an epoch was")
    is_stuck = not (config.amp_level and trainer.loss_scale.is_dynamic)
    if is_stuck and int(trainer.loss_scale.skipped_steps) - skipped == steps:
        raise RunError(
            "every step of an epoch overflowed in float16. Start a run with --amp-loss-scale "
            "dynamic, or a lower --communication-fp16-scale."
        )
    return {"loss": fmean(losses), "ips": steps * per_step / (marks[-1] - marks[0])}
