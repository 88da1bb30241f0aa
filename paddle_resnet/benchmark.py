"""Timing: the benchmark command, and the reference's --benchmark mode. Neither touches a run."""

import dataclasses
import functools
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import paddle

from common import datasets, machine, order, processes
from common.image_folders import Split
from common.log import Log
from common.metrics import latency_ms
from paddle_resnet import data, evaluation, model, precision, program, runtime, sources, state
from paddle_resnet.config import Config
from paddle_resnet.loaders import Batch, Loader
from paddle_resnet.meters import keyed, log_settings
from paddle_resnet.profiler import Profiler
from paddle_resnet.runtime import Group

_ROUNDS = 3  # the loops take turns, so that a change in the machine's speed meets them all


def _endless(
    config: Config, group: Group, split: Split, augment: bool = True
) -> Iterator[list[order.Sample]]:
    shape = (len(split), config.batch_size, group.size)
    for epoch in itertools.count():
        for samples in order.training_batches(*shape, config.seed, epoch, group.rank, group.size):
            yield samples if augment else [order.Sample(sample.item) for sample in samples]


def _time(step: Callable[[], object], count: int, group: Group) -> list[float]:
    """Seconds per step. The device is awaited once, at the end, as in training."""
    marks = [time.perf_counter()]
    for index in range(count):
        step()
        if index == count - 1:
            group.wait_for_device()
        marks.append(time.perf_counter())
        processes.heartbeat()
    return list(np.diff(marks))


def _bare_step(config: Config, classes: int, batch: Batch) -> Callable[[], None]:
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

    def step() -> None:
        with precision.autocast(config):
            loss = paddle.nn.functional.cross_entropy(network(batch.images), batch.labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def _time_loops(config: Config, group: Group, split: Split, classes: int) -> dict[str, list[float]]:
    loader = Loader(config, group)
    built = program.build(config, model.create(config, classes), group)
    built.optimizer.set_lr(1e-3)
    built.set_training()
    bare = _bare_step(config, classes, next(loader.batches(split, _endless(config, group, split))))
    loops: dict[str, Callable[[Iterator[Batch]], object]] = {
        "input": next,
        "model": lambda _: bare(),
        "whole": built.step,
    }
    seconds: dict[str, list[float]] = {name: [] for name in loops}
    for turn, steps in enumerate(np.array_split(range(config.benchmark_steps), _ROUNDS)):
        for name, loop in loops.items():
            with closing(loader.batches(split, _endless(config, group, split))) as batches:
                step = functools.partial(loop, batches)
                _time(step, max(config.benchmark_warmup_steps * (turn == 0), 1), group)
                seconds[name] += _time(step, len(steps), group)
    return seconds


def compare(config: Config, group: Group) -> None:
    config = runtime.with_cpu_defaults(
        config, group, batch_size=8, benchmark_steps=12, benchmark_warmup_steps=2
    )
    config = dataclasses.replace(config, replicas=group.size)
    runtime.check_memory(config, group)
    log = Log(config.report_file, active=group.leads)
    with tempfile.TemporaryDirectory(prefix="reprise-") as scratch:
        origin = f"the images of {config.data}"
        if config.data is None:
            # An ImageNet photo is about 500 x 375 for a crop of 224.
            size = (config.crop_size * 500 // 224, config.crop_size * 375 // 224)
            datasets.write_sample(Path(scratch), train=16, val=1, size=size)
            config = dataclasses.replace(config, data=Path(scratch), classes=None, val_labels=None)
            config = dataclasses.replace(config, val_fraction=None)
            origin = f"a generated sample of {size[0]} x {size[1]} JPEG files"
        images = data.load(config, group)
        log.say(
            f"Timing {config.model_arch_name} at {config.crop_size} px on {group.size} x "
            f"{group.device_name}, batch {config.batch_size}, with {origin}"
        )
        seconds = _time_loops(config, group, images.train, len(images.classes))
    _report(config, group, seconds, log)


def _report(config: Config, group: Group, seconds: dict[str, list[float]], log: Log) -> None:
    titles = {"input": "input alone", "model": "model alone (bare loop)", "whole": "both"}
    speed = {k: config.batch_size * group.size / statistics.fmean(v) for k, v in seconds.items()}
    record: dict[str, float | str] = {}
    log.say(f"{'':24}{'images/s':>10}{'p50 ms':>10}{'p90 ms':>10}{'p99 ms':>10}")
    for name, title in titles.items():
        latency = latency_ms(seconds[name])
        record |= keyed(name, {"ips": speed[name], **latency})
        cells = [speed[name], *(latency[f"latency_p{q}"] for q in (50, 90, 99))]
        log.say(f"{title:24}" + "".join(f"{cell:10.1f}" for cell in cells))
    limit, ratio = min(("input", "model"), key=speed.__getitem__), speed["whole"] / speed["model"]
    memory = {"peak_memory_mb": machine.peak_memory_mb()}
    if group.gpu is not None:
        memory["peak_gpu_memory_mb"] = paddle.device.cuda.max_memory_allocated() / 2**20
    log.record([], {**record, "limit": limit, "whole_over_model": ratio, **memory}, line="")
    log.say(
        f"The limit is the {limit}. The whole step runs at {ratio:.2f} of the bare loop's speed."
    )
    log.say("Peak memory: " + " and on the GPU ".join(f"{mb:.0f} MB" for mb in memory.values()))


def time_scope(config: Config, group: Group) -> None:
    """--benchmark: time training or evaluation on the real data, with the reference's keys."""
    source = sources.load(config, group.say)
    config = sources.adopt(config, source) if source else config
    config = dataclasses.replace(config, replicas=group.size)
    is_training = config.run_scope == "train_only"
    images = data.load(config, group, training=is_training)
    split = images.train if is_training else images.val
    batches = Loader(config, group).batches(split, _endless(config, group, split, is_training))
    log = Log(config.report_file, active=group.leads)
    log_settings(log, config, start_epoch=0)
    step: Callable[[], object]
    if is_training:
        runtime.check_memory(config, group)
        built = state.start(config, group, source, images.classes, state.Progress())
        built.optimizer.set_lr(1e-3)
        built.set_training()
        step = functools.partial(built.step, batches)
    else:
        if source is None:
            log.say("No weights were named: timing a network with random ones.")
            weights = model.create(config, len(images.classes)).weights()
            source = sources.Source(Path(), config.model_arch_name, weights)
        classify = evaluation.open_classifier(config, group, source)
        step = functools.partial(lambda found: classify(next(found).images), batches)
    profiler, numbers = Profiler(group.gpu is not None), itertools.count()

    def profiled() -> None:
        with profiler.step(next(numbers), "Training" if is_training else "Evaluation"):
            step()

    _time(profiled, config.benchmark_warmup_steps, group)
    seconds = _time(profiled, config.benchmark_steps, group)
    speed = {"ips": config.batch_size * group.size / statistics.fmean(seconds)}
    record = keyed("train", speed) if is_training else keyed("val", speed | latency_ms(seconds))
    log.record([], record)
    if sys.stdout.isatty():
        log.say("  ".join(f"{key} {value:.2f}" for key, value in record.items()))
