"""Timing: the benchmark command, and the reference's --benchmark mode. Neither touches a run."""

import dataclasses
import itertools
import statistics
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

import paddle

from common import classification, order, timing
from common.image_folders import Split
from common.log import Log
from common.metrics import latency_ms
from common.progress import Progress
from paddle_resnet import evaluation, model, precision, program, runtime, sources, state
from paddle_resnet.config import Config
from paddle_resnet.loader import Batch, Loader
from paddle_resnet.meters import keyed, log_settings
from paddle_resnet.profiler import Profiler
from paddle_resnet.program import Program
from paddle_resnet.runtime import Group


def _endless(
    config: Config, group: Group, split: Split, augment: bool = True
) -> Iterator[list[order.Sample]]:
    shape = (len(split), config.batch_size, group.size)
    for epoch in itertools.count():
        for samples in order.training_batches(*shape, config.seed, epoch, group.rank, group.size):
            yield samples if augment else [order.Sample(sample.item) for sample in samples]


def _bare_loop(config: Config, classes: int, batch: Batch) -> timing.Loop:
    """A textbook Paddle loop on one batch that is already on the device."""
    network = model.create(config, classes)
    precision.cast_network(config, network)
    trained = network.fc if config.freeze_backbone else network
    if config.freeze_backbone:
        program.freeze_backbone(network)
        network.eval()
    optimizer = paddle.optimizer.Momentum(
        1e-3, config.momentum, trained.parameters(), multi_precision=config.use_pure_fp16
    )

    def steps() -> Iterator[None]:
        while True:
            with precision.autocast(config):
                loss = paddle.nn.functional.cross_entropy(network(batch.images), batch.labels)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            yield

    return steps


def _training_steps(built: Program, batches: Generator[Batch, None, None]) -> Iterator[object]:
    built.optimizer.set_lr(1e-3)
    built.set_training()
    with closing(batches):
        while True:
            yield built.step(batches)


def compare(config: Config, group: Group) -> None:
    config = runtime.with_cpu_defaults(
        config, group, batch_size=8, benchmark_steps=12, benchmark_warmup_steps=2
    )
    config = dataclasses.replace(config, replicas=group.size)
    runtime.check_memory(config, group)
    log = Log(config.report_file, active=group.leads)
    with timing.with_images(config, config.crop_size) as (config, origin):
        data, loader = classification.load(config, group, scoring=False), Loader(config, group)
        log.say(
            f"Timing {config.model_arch_name} at {config.crop_size} px on {group.size} x "
            f"{group.device_name}, batch {config.batch_size}, with {origin}.\n"
            "The model alone is a bare Paddle loop on one batch."
        )

        def batches() -> Generator[Batch, None, None]:
            return loader.batches(data.train, _endless(config, group, data.train))

        built = state.start(config, group, None, data.classes, Progress())
        loops = {
            "input": batches,
            "model": _bare_loop(config, len(data.classes), next(batches())),
            "whole": lambda: _training_steps(built, batches()),
        }
        seconds = timing.take_turns(loops, config, group.wait_for_device)
    peak = None if group.gpu is None else paddle.device.cuda.max_memory_allocated()
    timing.report(log, seconds, config.batch_size * group.size, peak)


def time_scope(config: Config, group: Group) -> None:
    """--benchmark: time training or evaluation on the real data, with the reference's keys."""
    source = sources.load(config, group.say)
    is_training = config.run_scope == "train_only"
    if source:
        config = (sources.adopt if is_training else sources.as_trained)(config, source)
    config = dataclasses.replace(config, replicas=group.size)
    images = classification.load(config, group, training=is_training, scoring=not is_training)
    split = images.train if is_training else images.val
    batches = Loader(config, group).batches(split, _endless(config, group, split, is_training))
    log = Log(config.report_file, active=group.leads)
    log_settings(log, config, start_epoch=0)
    steps: Iterator[object]
    if is_training:
        runtime.check_memory(config, group)
        built = state.start(config, group, source, images.classes, Progress())
        steps = _training_steps(built, batches)
    else:
        if source is None:
            log.say("No weights were named: timing a network with random ones.")
            weights = model.create(config, len(images.classes)).weights()
            source = sources.Source(Path(), config.model_arch_name, weights)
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
    record = keyed("train", speed) if is_training else keyed("val", speed | latency_ms(seconds))
    log.record([], record)
    if sys.stdout.isatty():
        log.say("  ".join(f"{key} {value:.2f}" for key, value in record.items()))
