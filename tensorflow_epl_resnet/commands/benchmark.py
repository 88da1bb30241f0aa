"""The benchmark command, and the measurements behind one row of --compare. They touch no run."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from common.cli import timing
from common.data import order
from common.images import classification, sources
from common.logging import Log
from tensorflow_epl_resnet import parallel, resolve
from tensorflow_epl_resnet.commands import comparison, mock
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.dataloading import loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import optimizers, tracing
from tensorflow_epl_resnet.modeling import resnet
from tensorflow_epl_resnet.parallel import shards


def _bare_loop(config: Config, classes: int, batch: tuple[tf.Tensor, tf.Tensor]) -> timing.Loop:
    """A textbook Keras loop in float32, on one worker's batch."""
    backbone, dense = resnet.in_float32(config), keras.layers.Dense(classes, dtype="float32")
    dense.build((None, backbone.features))
    variables = [*backbone.trainable_variables, *dense.trainable_variables]
    optimizer, loss_of = (
        optimizers.optimizer(config),
        keras.losses.SparseCategoricalCrossentropy(True),
    )
    optimizer.build(variables)

    def train(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        labels = tf.nest.flatten(labels)[0]  # mixed images have more
        with tf.GradientTape() as tape:
            loss = loss_of(labels, dense(backbone(images, training=True)))
        optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    compiled = tf.function(train, autograph=False)
    return lambda: (float(compiled(*batch)) for _ in itertools.count())


def run(request: Config, group: ProcessGroup) -> None:
    log = Log(active=group.is_main)
    with sources.provide_benchmark_data(request, group.size) as (config, origin):
        data = classification.load_for_training(config, group, scoring=False)
        trainer = optimizers.build(config, len(data.classes))
        log.info(
            f"Timing {config.model} at {config.image_size} px on {group.size} x "
            f"{group.device} ({optimizers.describe(config)}), batch {config.batch_size}, "
            f"with {origin}.\n"
            "The model alone is a bare Keras loop on one batch."
        )
        needed = config.batch_size * (config.benchmark_steps + config.benchmark_warmup_steps + 4)
        shape = (len(data.train), needed, trainer.num_copies, config.seed)
        samples = next(order.training_batches(*shape, 0, trainer.copy_index, trainer.num_copies))

        def batches() -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
            return loader.batches(config, data.train, samples, config.batch_size)

        loops = {
            "input": batches,
            "model": _bare_loop(config, len(data.classes), next(batches())),
            "whole": lambda: (float(trainer.step(*batch)) for batch in batches()),
        }
        seconds = timing.time_interleaved(loops, config, lambda: None)
        per_core = timing.measure_rate_per_core(
            lambda: (batch for _ in itertools.count() for batch in batches()), config.batch_size
        )
        if config.profile:
            timing.profile(log, loops["whole"], lambda: None, tracing.trace, is_main=group.is_main)
    timing.report(
        log, seconds, config.batch_size * trainer.num_copies, group.device_bytes(), per_core
    )


def _megabytes(variables: Sequence[Any]) -> float:
    return sum(4 * math.prod(variable.shape) for variable in variables) / 2**20


def _held(trainer: parallel.Trainer) -> dict[str, float]:
    entries = shards.entries(trainer)
    of_classifier = [e.variable for name, e in entries.items() if f"/{trainer.loss.name}/" in name]
    return {
        "optimizer": _megabytes(trainer.optimizer.variables),
        "classifier": _megabytes(of_classifier),
    }


def measure_row(request: Config, group: ProcessGroup) -> None:
    """Measure one row of --compare. Each figure is the largest over the workers."""
    config = resolve.for_row(request, group)
    batch, classes = next(mock.batches(config, group)), config.class_num or mock.CLASSES
    idle = group.peak_mb()
    trainer = optimizers.build(config, classes)
    loops = {"own": lambda: (float(trainer.step(*batch)) for _ in itertools.count())}
    if comparison.row_name() == "bare":
        loops["bare"] = _bare_loop(config, classes, batch)
    seconds = timing.time_interleaved(loops, config, lambda: None, settle=0)
    figures = {name: statistics.median(times) for name, times in seconds.items()}
    figures |= {"peak": group.peak_mb() - idle, **_held(trainer)}
    figures["in flight"] = trainer.step.pipeline.most_in_flight if config.stages > 1 else 1
    table = np.zeros((group.size, len(figures)))
    table[group.rank] = list(figures.values())
    largest = dict(zip(figures, group.all_reduce_sum(table).max(0).tolist(), strict=True))
    if group.is_main:
        comparison.hand_back(largest)
