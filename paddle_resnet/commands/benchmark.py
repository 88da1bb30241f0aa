"""Timing: the benchmark command, and the --benchmark flag of NVIDIA's reference.

Neither touches a run. What is timed is an endless iterator that does one step for each item.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

import itertools
import statistics
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

import paddle

from common.cli import timing
from common.data import order
from common.images import classification
from common.images.splits import Split
from common.images.tuning.augmentation import MixedLabels
from common.logging import SUMMARY_STEP, Log
from common.metrics import summarise_latency
from common.run.training_state import TrainingState
from paddle_resnet import resolve
from paddle_resnet.commands import backend_comparison
from paddle_resnet.commands.backend_comparison import LEARNING_RATE
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import BATCHES_AHEAD, Batch, Loader
from paddle_resnet.deploy.weight_loader import WeightSource
from paddle_resnet.distributed import process_group
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import checkpointing, evaluation, precision, program, step_check, tracing
from paddle_resnet.engine.meters import format_for_log, log_settings
from paddle_resnet.engine.profiler import Profiler
from paddle_resnet.engine.program import Trainer
from paddle_resnet.modeling import resnet


def _take_timed_images(config: Config, group: ProcessGroup, train: Split) -> Split:
    """Return as many random training images as the timed steps need, the same on every rank.

    DALI needs the size of each image in its split. A benchmark's index has none, and reading all of
    a large set for them would take far longer than the timing.
    """
    steps = config.benchmark_warmup_steps + config.benchmark_steps
    count = steps * config.batch_size * group.size
    shuffled_items = order.draw_epoch_order(len(train), config.seed, epoch=0)
    return train.take(shuffled_items[:count])


def _draw_samples_forever(
    config: Config, group: ProcessGroup, split: Split, *, augment: bool
) -> Iterator[list[order.Sample]]:
    """Yield this rank's full batches of shuffled samples, epoch after epoch.

    Without `augment`, the samples have no random seed, so they are loaded as for an evaluation.
    """
    replicas = group.size
    for epoch in itertools.count():
        for samples in order.draw_training_batches(
            len(split), config.batch_size, replicas, config.seed, epoch, group.rank, group.size
        ):
            if augment:
                yield samples
            else:
                yield [order.Sample(sample.item) for sample in samples]


def _create_bare_loop(config: Config, classes: int, batch: Batch) -> timing.Loop:
    """Return a textbook Paddle training loop on one batch that is already on the device.

    Its speed is that of the model alone, without the loader and without this app's trainer.
    """
    network = resnet.create(config, classes)
    precision.cast_network(config, network)
    trained_part = network.fc if config.freeze_backbone else network
    if config.freeze_backbone:
        program.freeze_backbone(network)
        network.eval()
    optimizer = paddle.optimizer.Momentum(
        LEARNING_RATE,
        config.momentum,
        trained_part.parameters(),
        multi_precision=config.use_pure_fp16,
    )
    # After mixup or CutMix an image has two labels, of which this loop takes the first.
    labels = batch.labels.first if isinstance(batch.labels, MixedLabels) else batch.labels

    def train_forever() -> Iterator[None]:
        while True:
            with precision.autocast(config):
                loss = paddle.nn.functional.cross_entropy(network(batch.images), labels)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            yield

    return train_forever


def _train_forever(trainer: Trainer, batches: Generator[Batch, None, None]) -> Iterator[object]:
    """Do one of the app's training steps for each item that the caller takes."""
    trainer.optimizer.set_lr(LEARNING_RATE)
    trainer.set_training_mode()
    with closing(batches):
        while True:
            yield trainer.step(batches)


def run(request: Config, group: ProcessGroup) -> None:
    """Time the input alone, the model alone and the whole training; or compare the back ends."""
    log = Log(request.report_file, active=group.is_main)
    with resolve.resolve_benchmark(request, group) as (config, data_description):
        process_group.check_memory(config, group)
        data = classification.load_for_training(config, group, scoring=False)
        train = _take_timed_images(config, group, data.train)
        loader = Loader(config, group)
        log.info(
            f"Timing {config.model} at {config.image_size} px on {group.size} x "
            f"{group.device_name}, batch {config.batch_size}, with {data_description}."
        )

        def load_forever() -> Generator[Batch, None, None]:
            samples = _draw_samples_forever(config, group, train, augment=True)
            return loader.load_batches(train, samples)

        batch = next(load_forever())
        if config.compare:
            backend_comparison.compare(config, group, data.classes, batch, log)
            return
        # With no `source` of weights, the network starts from random ones.
        trainer = checkpointing.start(
            config, group, source=None, classes=data.classes, progress=TrainingState()
        )
        log.info(
            f"The model alone is a bare Paddle loop on one batch. The loader is {loader.name}, "
            f"and the back end is {trainer.backend}."
        )
        if step_check.is_needed(trainer):
            step_check.require_agreement(trainer, batch)
        loops = {
            "input": load_forever,
            "model": _create_bare_loop(config, len(data.classes), batch),
            "whole": lambda: _train_forever(trainer, load_forever()),
        }
        seconds = timing.time_interleaved(
            loops, config, group.wait_for_device, BATCHES_AHEAD, workers=loader.batch_threads
        )
        rate_per_core = timing.measure_rate_per_core(
            loops["input"], config.batch_size, workers=loader.batch_threads
        )
        python_seconds = getattr(loader.decoder, "python_seconds", None)  # only with DALI
        if python_seconds:
            milliseconds = statistics.median(python_seconds) * 1000
            log.info(f"Python's share of a DALI batch is {milliseconds:.3f} ms an image.")
        if config.profile:
            timing.profile(
                log, loops["whole"], group.wait_for_device, tracing.trace, is_main=group.is_main
            )
    peak_memory = paddle.device.cuda.max_memory_allocated() if group.has_gpu else None
    timing.report(log, seconds, config.batch_size * group.size, peak_memory, rate_per_core)


def time_scope(request: Config, group: ProcessGroup) -> None:
    """Time training or evaluation steps on the real data, for --benchmark.

    --run-scope says which of the two. The result is logged under the keys of NVIDIA's reference, in
    which "ips" is images a second.
    """
    config, source = resolve.resolve_timed_scope(request, group)
    is_training = config.run_scope == "train_only"
    manifest = source.manifest if source else None
    if is_training:
        data = classification.load_for_training(config, group, manifest, scoring=False)
    else:
        data = classification.load_for_scoring(config, group, manifest)
    split = _take_timed_images(config, group, data.train) if is_training else data.val
    samples = _draw_samples_forever(config, group, split, augment=is_training)
    batches = Loader(config, group).load_batches(split, samples)
    log = Log(config.report_file, active=group.is_main)
    log_settings(log, config, start_epoch=0)

    if is_training:
        process_group.check_memory(config, group)
        trainer = checkpointing.start(config, group, source, data.classes, TrainingState())
        if step_check.is_needed(trainer):
            step_check.require_agreement(trainer, next(batches))
        seconds = _time_steps(config, group, _train_forever(trainer, batches), "Training")
    else:
        if source is None:
            log.info("No weights were named: timing a network with random ones.")
            random_weights = resnet.create(config, len(data.classes)).copy_weights()
            source = WeightSource(Path(), config.model, random_weights)
        classify = evaluation.open_classifier(config, group, source)
        steps = (classify(batch.images) for batch in batches)
        seconds = _time_steps(config, group, steps, "Evaluation")

    speed = {"ips": config.batch_size * group.size / statistics.fmean(seconds)}
    if is_training:
        record = format_for_log("train", speed)
    else:
        record = format_for_log("val", speed | summarise_latency(seconds))
    log.record(SUMMARY_STEP, record)
    if sys.stdout.isatty():  # a terminal does not show the log's records
        log.info("  ".join(f"{key} {value:.2f}" for key, value in record.items()))


def _time_steps(
    config: Config, group: ProcessGroup, steps: Iterator[object], range_name: str
) -> list[float]:
    """Warm up, and return the seconds of each later step. Nsight shows them as `range_name`."""
    profiler = Profiler(on_gpu=group.has_gpu)  # marks steps only if ENABLE_PROFILE is set

    def mark_steps() -> Iterator[None]:
        for step in itertools.count():
            with profiler.mark_step(step, range_name):
                next(steps)
            yield

    marked_steps = mark_steps()
    # The times of the warm-up are discarded.
    timing.time_steps(marked_steps, config.benchmark_warmup_steps, group.wait_for_device)
    return timing.time_steps(marked_steps, config.benchmark_steps, group.wait_for_device)
