"""The benchmark command, and main.py's --benchmark. Neither touches a run."""

import itertools
import statistics
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from common.cli import timing
from common.metrics import summarise_latency
from tensorflow_vnet import resolve
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import discovery, layouts, splits, task
from tensorflow_vnet.dataloading.cases import Batch
from tensorflow_vnet.dataloading.splits import Split
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.deploy import inference
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import evaluation, tracing
from tensorflow_vnet.engine.step import TrainStep
from tensorflow_vnet.imaging import grid
from tensorflow_vnet.imaging.files import reading
from tensorflow_vnet.modeling.networks import build_network
from tensorflow_vnet.modeling.vnet import VNet


def _batches(config: Config, group: ProcessGroup, loaded: Split) -> Iterator[Batch]:
    for epoch in itertools.count():
        yield from splits.training_batches(config, loaded, epoch, group)


def _steps(step: TrainStep, batches: Iterator[Batch]) -> Iterator[tf.Tensor]:
    return (step(volumes, masks, step.config.base_lr) for volumes, masks in batches)


def _wait() -> None:
    tf.test.experimental.sync_devices()


def run(request: Config, group: ProcessGroup) -> None:
    config, found, loaded = resolve.for_benchmark(request, group)
    log = group.log(config.report_file)
    log.info(
        f"Timing V-Net at {' x '.join(map(str, config.input_shape))} on {group.size} x "
        f"{group.device}, batch {config.batch_size}, with {found.name}."
    )
    step = TrainStep(
        config, group, build_network(config, len(found.modalities), found.labels), loaded.targets
    )
    on_device = tuple(tf.constant(values) for values in next(_batches(config, group, loaded)))
    loops: dict[str, timing.Loop] = {
        "input": lambda: _batches(config, group, loaded),
        "model": lambda: _steps(step, itertools.repeat(on_device)),
        "whole": lambda: _steps(step, _batches(config, group, loaded)),
    }
    counts: Any = SimpleNamespace(benchmark_steps=config.warmup_steps, benchmark_warmup_steps=5)
    seconds = timing.time_interleaved(loops, counts, _wait)
    per_core = timing.measure_rate_per_core(loops["input"], config.batch_size)
    if config.profile:
        timing.profile(log, loops["whole"], _wait, tracing.trace, is_main=group.is_main)
    peak = (
        None if group.device == "cpu" else tf.config.experimental.get_memory_info("GPU:0")["peak"]
    )
    timing.report(log, seconds, config.batch_size * group.size, peak, per_core)


def _predictions(config: Config, found: Task) -> Iterator[object]:
    files = task.require_tests(found)
    scans = (reading.read_scan(reading.Source(file), found.modalities) for file in files)
    prepared = []
    for scan in scans:
        grid.check_fit(config, {str(scan.path): scan.shape})
        prepared.append(grid.scan_to_grid(config, scan.voxels, found.modalities))
    network = VNet(config, len(found.modalities), found.labels.outputs)
    forward = inference.compile_forward(
        network, tf.float16 if config.use_amp else tf.float32, use_xla=config.use_xla
    )
    endless = itertools.cycle(prepared)
    while True:
        yield forward(np.stack(list(itertools.islice(endless, config.batch_size)))).numpy()


def as_reference(request: Config, group: ProcessGroup) -> None:
    """Twice --warmup-steps steps of an untrained network, the second half timed one by one."""
    config, log = resolve.for_timing(request, group), group.log(request.report_file)
    evaluation.log_settings(log, config)
    steps: Iterator[object]
    if config.exec_mode == "predict":
        steps = _predictions(config, discovery.complete_task(layouts.read(config)))
    else:
        _, found, loaded = resolve.for_benchmark(config, group)
        step = TrainStep(
            config, group, VNet(config, len(found.modalities), found.labels.outputs), loaded.targets
        )
        steps = map(float, _steps(step, _batches(config, group, loaded)))
    seconds = timing.time_steps(steps, 2 * config.warmup_steps, _wait)[config.warmup_steps :]
    latency, speed = (
        summarise_latency(seconds),
        config.batch_size * group.size / statistics.fmean(seconds),
    )
    record = {"Throughput Avg": speed, "Latency Avg:": latency["latency_avg"]}
    record |= {f"Latency_{q}%:": latency[f"latency_p{q}"] for q in (90, 95, 99)}
    log.record([], {key: str(value) for key, value in record.items()})
    log.info(f"{speed:.1f} volumes/s, {latency['latency_avg']:.1f} ms a step")
