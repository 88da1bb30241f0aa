"""Passes over the training data: an epoch of updates, and measuring BN's statistics anew.

A copy is one data-parallel instance of the network: a worker, or a pipeline with a worker for each
stage. A replica is one batch of --batch-size in each step, and a copy may stand for several.
"""

import itertools
import time
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import tensorflow as tf

from common.data import order
from common.errors import RunError
from common.images.tuning.weight_average import compute_decay
from common.run.recalibration import average_statistics
from common.run.steps import Steps
from tensorflow_epl_resnet.dataloading import loader
from tensorflow_epl_resnet.engine import checkpointing, optimizers, replica_statistics
from tensorflow_epl_resnet.engine.loss_log import LossLog
from tensorflow_epl_resnet.engine.training import DivergedError, Training


def train_one_epoch(training: Training, steps_per_epoch: int, steps: Steps) -> dict[str, float]:
    """Do the steps that are left of the epoch. Return the whole epoch's mean loss, and the speed.

    `steps` counts them, and decides when to save a checkpoint.

    With --ema-decay, the network holds the moving average of the weights between epochs. So the
    trained weights are swapped in before the first step, and out again after the last.
    """
    config = training.config
    trainer = training.trainer
    average = training.average
    epoch = training.progress.next_epoch
    # The schedule and the average begin after the linear probe's epoch, if there is one.
    earlier_updates = (epoch - config.gradient_epochs.start) * steps_per_epoch
    learning_rate_at = optimizers.create_schedule(config, steps_per_epoch)
    # A step is skipped if its gradients overflow in float16.
    skipped_before = int(trainer.loss_scale.skipped_steps)

    batches = _load_epoch(
        training,
        epoch,
        batch_size=config.global_batch_size // trainer.num_copies,
        first_step=training.progress.step,
        with_pixels=trainer.stage_index == 0,  # a pipeline's later stages need only the labels
    )
    if average and earlier_updates + training.progress.step == 0:  # the run's very first step
        average.start_from_network()
    elif average:
        average.swap()  # the network held the average, and now gets the trained weights
    # Says under which index, and of how many, a checkpoint inside the epoch stores this copy's
    # state.
    steps.replica = (trainer.copy_index, trainer.num_copies)
    loss_log = LossLog(training, steps, steps_per_epoch, _resume_inside_epoch(training, steps))

    remaining_steps = steps.begin(steps_per_epoch, config.global_batch_size)
    for step, (pixels, labels) in zip(remaining_steps, steps.time_batches(batches), strict=True):
        update = earlier_updates + step  # as the schedule and the average count
        started = time.perf_counter()
        loss = trainer.step(pixels, labels)
        if average:
            average.update(tf.constant(compute_decay(config, update)))
        loss_log.add(step, loss, seconds=time.perf_counter() - started)
        should_save = steps.end(loss, partial(learning_rate_at, update))
        if should_save:
            _save_inside_epoch(training, steps, loss_log.read_losses())
    losses = loss_log.read_losses()

    trainer.average_statistics()  # batch normalisation's, over the workers
    if average:
        average.swap()
        trainer.average_statistics()  # now those of the moving average
    if not losses:
        raise DivergedError("every loss of an epoch was not finite")
    skipped_steps = int(trainer.loss_scale.skipped_steps) - skipped_before
    can_lower_scale = config.amp_level and trainer.loss_scale.is_dynamic
    if skipped_steps == steps_per_epoch and not can_lower_scale:
        raise RunError(
            "every step of an epoch overflowed in float16. Start a run with --amp-loss-scale "
            "dynamic, or a lower --communication-fp16-scale."
        )
    return {"loss": fmean(losses), "ips": steps.speed()}


def recalibrate_statistics(training: Training, epoch: int) -> None:
    """Give batch normalisation the statistics of the current weights on an epoch's batches."""
    config = training.config
    backbone = training.trainer.model
    statistics = backbone.list_moving_statistics()

    def measure_batch(batch: loader.Batch) -> Any:
        """Return one batch's statistics times (1 - BN's decay), as one vector.

        That is what a single update leaves in running statistics that start from zero.
        """
        pixels, _ = batch
        for variable in statistics:
            variable.assign(tf.zeros(variable.shape))
        backbone(pixels, training=True)
        return np.concatenate([variable.numpy() for variable in statistics])

    micro_batch_size = config.batch_size // config.pipeline_num_micro_batch
    batches = _load_epoch(training, epoch, micro_batch_size)
    # This divides that factor out, and averages over the batches of all workers.
    means = average_statistics(batches, measure_batch, config.bn_decay, training.group)
    sizes = [variable.shape[0] for variable in statistics]
    for variable, values in zip(statistics, tf.split(means, sizes), strict=True):
        variable.assign(values)


def _load_epoch(
    training: Training,
    epoch: int,
    batch_size: int,
    first_step: int = 0,
    *,
    with_pixels: bool = True,
) -> Iterator[loader.Batch]:
    """Return an epoch's batches for this worker's copy of the network, from step `first_step` on.

    The images are in the training order, regrouped into batches of `batch_size`. If `with_pixels`
    is false they are zeros, for a pipeline's later stages, which need only the labels.
    """
    config = training.config
    split = training.data.finetune_split
    labels_to_balance = split.labels if config.class_balanced else None
    replica_batches = order.draw_training_batches(
        len(split),
        config.batch_size,
        config.replicas or 1,
        config.seed,
        epoch,
        training.trainer.copy_index,
        training.trainer.num_copies,
        labels_to_balance,
        first_step,
    )
    samples = list(itertools.chain.from_iterable(replica_batches))
    return loader.load_batches(config, split, samples, batch_size, with_pixels=with_pixels)


def _resume_inside_epoch(training: Training, steps: Steps) -> list[float]:
    """Restore what `_save_inside_epoch` stored, if anything, and return the losses so far."""
    replica_state = steps.restore_replica_state()
    if not replica_state:
        return []
    replica_statistics.assign(training, replica_state["statistics"])
    return list(replica_state["losses"].tolist())


def _save_inside_epoch(training: Training, steps: Steps, losses: list[float]) -> None:
    """Save a checkpoint, with each copy's own statistics and the epoch's losses so far."""
    # The values of a pipeline's stages are added up, so only the first gives the losses.
    is_first_stage = training.trainer.stage_index == 0
    replica_state = {
        "statistics": replica_statistics.read(training),
        "losses": np.array(losses) if is_first_stage else np.zeros(len(losses)),
    }

    def write() -> None:
        # As between epochs, the checkpoint's network is the moving average.
        if training.average:
            training.average.swap()
        checkpointing.save_checkpoint(training)
        if training.average:
            training.average.swap()

    steps.save(replica_state, write, is_sharded=True)
