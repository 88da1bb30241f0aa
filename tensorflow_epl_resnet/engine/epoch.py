"""Passes over the training data: an epoch of updates, a linear probe, and measuring BN."""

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
from common.images.splits import Split
from common.images.tuning import linear_probe, plan
from common.logging import Log
from common.run.recalibration import mean_statistics
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.dataloading import loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import checkpointing
from tensorflow_epl_resnet.engine.checkpointing import Run


def _batches(
    run: Run, epoch: int, size: int, with_pixels: bool = True
) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
    """Yield the batches of this worker's copy of the network."""
    config, train, place = (
        run.config,
        run.data.tuned,
        (run.trainer.copy_index, run.trainer.num_copies),
    )
    shape = (len(train), config.batch_size, config.replicas or 1)
    balance = train.labels if config.class_balanced else None
    samples = order.training_batches(*shape, config.seed, epoch, *place, balance)
    return loader.batches(config, train, list(itertools.chain(*samples)), size, with_pixels)


def extractor(config: Config, group: ProcessGroup, model: Any, log: Log) -> linear_probe.Features:
    backbone = tf.function(model, autograph=False)

    def features_of(split: Split) -> Iterator[tuple[list[int], Any]]:
        with log.progress("features", len(split)):
            for items, pixels, _ in loader.padded_batches(config, group, split):
                log.advance(len(items) * group.size)
                yield items, backbone(pixels).numpy()[: len(items)]

    return features_of


def fit_classifier(run: Run, epoch: int, log: Log) -> dict[str, float]:
    """Fit the classifier alone, under the test transform. Returns its training scores."""
    config, group, classifier = run.config, run.group, run.trainer.loss
    features_of = extractor(config, group, run.trainer.model, log)
    probe = linear_probe.fit_to_data(config, group, run.data, features_of, epoch)
    classifier.kernel.assign(probe.weight[classifier.own])
    classifier.bias.assign(probe.bias[classifier.own])
    return probe.scores


def recalibrate(run: Run, epoch: int) -> None:
    """Give BN the statistics of the current weights on an epoch's batches."""
    statistics = run.trainer.model.statistics()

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
    config, trainer = run.config, run.trainer
    replicas, skipped = config.replicas or 1, int(trainer.loss_scale.skipped_steps)
    per_step = config.batch_size * replicas
    losses, marks = [], [time.perf_counter()]
    batches = _batches(run, epoch, per_step // trainer.num_copies, trainer.stage_index == 0)
    first = config.gradient_epochs.start
    if run.average:
        (run.average.begin if epoch == first else run.average.swap)()
    for index, batch in enumerate(batches, epoch * steps):
        loss = float(trainer.step(*batch))
        if run.average:
            run.average.update(tf.constant(plan.average_decay(config, index - first * steps)))
        if math.isfinite(loss):
            losses.append(loss)
        elif not trainer.may_overflow:
            raise checkpointing.diverged(f"the loss of step {index} is")
        marks.append(time.perf_counter())
        line = f"[Iteration {index} ], Time: {marks[-1] - marks[-2]:.4} ."
        log.record([epoch, index % steps], {"train.loss": loss}, line)
        log.advance(per_step, loss)
    trainer.average_statistics()
    if run.average:
        run.average.swap()
        trainer.average_statistics()
    if not losses:
        raise checkpointing.diverged("every loss of an epoch was")
    is_stuck = not (config.amp_level and trainer.loss_scale.is_dynamic)
    if is_stuck and int(trainer.loss_scale.skipped_steps) - skipped == steps:
        raise RunError(
            "every step of an epoch overflowed in float16. Start a run with --amp-loss-scale "
            "dynamic, or a lower --communication-fp16-scale."
        )
    return {"loss": fmean(losses), "ips": steps * per_step / (marks[-1] - marks[0])}
