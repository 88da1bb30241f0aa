"""Passes over the training data: an epoch of updates, a linear probe, and measuring BN."""

import itertools
import math
import time
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import tensorflow as tf

from common.data import order
from common.errors import RunError
from common.images.splits import Split
from common.images.tuning import linear_probe, weight_average
from common.logging import Log
from common.run.recalibration import average_statistics
from common.run.steps import Steps
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.dataloading import loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import checkpointing, optimizers
from tensorflow_epl_resnet.engine.checkpointing import Run


def _batches(
    run: Run, epoch: int, size: int, with_pixels: bool = True, first: int = 0
) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
    """Yield the batches of this worker's copy of the network."""
    config, train, place = (
        run.config,
        run.data.finetune_split,
        (run.trainer.copy_index, run.trainer.num_copies),
    )
    shape = (len(train), config.batch_size, config.replicas or 1)
    balance = train.labels if config.class_balanced else None
    samples = order.training_batches(*shape, config.seed, epoch, *place, balance, first)
    return loader.batches(config, train, list(itertools.chain(*samples)), size, with_pixels)


def extractor(
    config: Config, group: ProcessGroup, model: Any, log: Log
) -> linear_probe.FeatureExtractor:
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
    mean = average_statistics(batches, from_zero, run.config.bn_decay, run.group)
    parts = tf.split(mean, [variable.shape[0] for variable in statistics])
    for variable, part in zip(statistics, parts, strict=True):
        variable.assign(part)


def train_one_epoch(run: Run, count: int, steps: Steps) -> dict[str, float]:
    """Do what is left of `count` steps; return the mean loss of all, and the speed."""
    config, trainer, epoch = run.config, run.trainer, run.progress.next_epoch
    per_step, skipped = (
        config.batch_size * (config.replicas or 1),
        int(trainer.loss_scale.skipped_steps),
    )
    is_first, first = trainer.stage_index == 0, config.gradient_epochs.start * count
    batches = _batches(run, epoch, per_step // trainer.num_copies, is_first, run.progress.step)
    steps.replica, losses = (trainer.copy_index, trainer.num_copies), []
    if run.average:
        (run.average.begin if epoch * count + run.progress.step == first else run.average.swap)()
    if own := steps.restore_replica_state():
        run.set_own_statistics(own["statistics"])
        losses = own["losses"].tolist()
    for step, batch in zip(steps.begin(count, per_step), steps.time_batches(batches), strict=True):
        index, started = epoch * count + step, time.perf_counter()
        loss = float(trainer.step(*batch))
        if run.average:
            run.average.update(tf.constant(weight_average.compute_decay(config, index - first)))
        if math.isfinite(loss):
            losses.append(loss)
        elif not trainer.may_overflow:
            raise checkpointing.diverged(f"the loss of step {index} is")
        line = f"[Iteration {index} ], Time: {time.perf_counter() - started:.4} ."
        steps.log.record([epoch, step], {"train.loss": loss}, line)
        steps.log.advance(0, loss)
        if steps.end(loss, partial(optimizers.schedule(config, count), index - first)):
            own = {"statistics": run.own_statistics(), "losses": np.array(losses) * is_first}
            steps.save(own, partial(_save_inside, run), is_sharded=True)
    trainer.average_statistics()
    if run.average:
        run.average.swap()
        trainer.average_statistics()
    _check_overflows(run, losses, int(trainer.loss_scale.skipped_steps) - skipped == count)
    return {"loss": fmean(losses), "ips": steps.speed()}


def _save_inside(run: Run) -> None:
    """As between epochs, the checkpoint's network is the moving average."""
    swap = run.average.swap if run.average else lambda: None
    swap()
    checkpointing.save_checkpoint(run)
    swap()


def _check_overflows(run: Run, losses: list[float], are_all_skipped: bool) -> None:
    if not losses:
        raise checkpointing.diverged("every loss of an epoch was")
    if are_all_skipped and not (run.config.amp_level and run.trainer.loss_scale.is_dynamic):
        raise RunError(
            "every step of an epoch overflowed in float16. Start a run with --amp-loss-scale "
            "dynamic, or a lower --communication-fp16-scale."
        )
