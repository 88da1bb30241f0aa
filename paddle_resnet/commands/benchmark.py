"""Timing: the benchmark command, and the reference's --benchmark mode. Neither touches a run."""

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
from common.logging import Log
from common.metrics import summarise_latency
from common.run.training_state import TrainingState
from paddle_resnet import resolve
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Batch, Loader
from paddle_resnet.deploy import weight_loader
from paddle_resnet.distributed import process_group
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import checkpointing, evaluation, precision, program, tracing
from paddle_resnet.engine.meters import keyed, log_settings
from paddle_resnet.engine.profiler import Profiler
from paddle_resnet.engine.program import Program
from paddle_resnet.modeling import resnet


def _endless(
    config: Config, group: ProcessGroup, split: Split, augment: bool = True
) -> Iterator[list[order.Sample]]:
    shape = (len(split), config.batch_size, group.size)
    for epoch in itertools.count():
        for samples in order.training_batches(*shape, config.seed, epoch, group.rank, group.size):
            yield samples if augment else [order.Sample(sample.item) for sample in samples]


def _bare_loop(config: Config, classes: int, batch: Batch) -> timing.Loop:
    """A textbook Paddle loop on one batch that is already on the device."""
    network = resnet.create(config, classes)
    precision.cast_network(config, network)
    trained = network.fc if config.freeze_backbone else network
    if config.freeze_backbone:
        program.freeze_backbone(network)
        network.eval()
    optimizer = paddle.optimizer.Momentum(
        1e-3, config.momentum, trained.parameters(), multi_precision=config.use_pure_fp16
    )

    labels = batch.labels.first if isinstance(batch.labels, MixedLabels) else batch.labels

    def steps() -> Iterator[None]:
        while True:
            with precision.autocast(config):
                loss = paddle.nn.functional.cross_entropy(network(batch.images), labels)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            yield

    return steps


def _training_steps(trainer: Program, batches: Generator[Batch, None, None]) -> Iterator[object]:
    trainer.optimizer.set_lr(1e-3)
    trainer.set_training()
    with closing(batches):
        while True:
            yield trainer.step(batches)


def run(request: Config, group: ProcessGroup) -> None:
    log = Log(request.report_file, active=group.is_main)
    with resolve.for_benchmark(request, group) as (config, origin):
        process_group.check_memory(config, group)
        data, loader = (
            classification.load_for_training(config, group, scoring=False),
            Loader(config, group),
        )
        log.info(
            f"Timing {config.model} at {config.image_size} px on {group.size} x "
            f"{group.device_name}, batch {config.batch_size}, with {origin}.\n"
            f"The model alone is a bare Paddle loop on one batch. The loader is {loader.name}."
        )

        def batches() -> Generator[Batch, None, None]:
            return loader.batches(data.train, _endless(config, group, data.train))

        trainer = checkpointing.start(config, group, None, data.classes, TrainingState())
        loops = {
            "input": batches,
            "model": _bare_loop(config, len(data.classes), next(batches())),
            "whole": lambda: _training_steps(trainer, batches()),
        }
        seconds = timing.time_interleaved(loops, config, group.wait_for_device)
        per_core = timing.measure_rate_per_core(loops["input"], config.batch_size)
        if shares := getattr(loader.decoder, "python_seconds", None):
            share = statistics.median(shares) * 1e3
            log.info(f"Python's share of a DALI batch is {share:.3f} ms an image.")
        if config.profile:
            timing.profile(
                log, loops["whole"], group.wait_for_device, tracing.trace, is_main=group.is_main
            )
    peak = None if group.gpu is None else paddle.device.cuda.max_memory_allocated()
    timing.report(log, seconds, config.batch_size * group.size, peak, per_core)


def time_scope(request: Config, group: ProcessGroup) -> None:
    """--benchmark: time training or evaluation on the real data, with the reference's keys."""
    config, source = resolve.for_timed_scope(request, group)
    is_training = config.run_scope == "train_only"
    manifest = source.manifest if source else None
    if is_training:
        images = classification.load_for_training(config, group, manifest, scoring=False)
    else:
        images = classification.load_for_scoring(config, group, manifest)
    split = images.train if is_training else images.val
    batches = Loader(config, group).batches(split, _endless(config, group, split, is_training))
    log = Log(config.report_file, active=group.is_main)
    log_settings(log, config, start_epoch=0)
    steps: Iterator[object]
    if is_training:
        process_group.check_memory(config, group)
        trainer = checkpointing.start(config, group, source, images.classes, TrainingState())
        steps = _training_steps(trainer, batches)
    else:
        if source is None:
            log.info("No weights were named: timing a network with random ones.")
            weights = resnet.create(config, len(images.classes)).weights()
            source = weight_loader.Weights(Path(), config.model, weights)
        classify = evaluation.open_classifier(config, group, source)
        steps = (classify(batch.images) for batch in batches)

    def profiled(profiler: Profiler) -> Iterator[None]:
        for index in itertools.count():
            with profiler.step(index, "Training" if is_training else "Evaluation"):
                next(steps)
            yield

    timed = profiled(Profiler(group.gpu is not None))
    timing.time_steps(timed, config.benchmark_warmup_steps, group.wait_for_device)
    seconds = timing.time_steps(timed, config.benchmark_steps, group.wait_for_device)
    speed = {"ips": config.batch_size * group.size / statistics.fmean(seconds)}
    record = (
        keyed("train", speed) if is_training else keyed("val", speed | summarise_latency(seconds))
    )
    log.record([], record)
    if sys.stdout.isatty():
        log.info("  ".join(f"{key} {value:.2f}" for key, value in record.items()))
