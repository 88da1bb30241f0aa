"""The benchmark command, and main.py's --benchmark. Neither touches a run."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from common import settings, timing
from common.metrics import latency_ms
from tensorflow_vnet import cases, evaluation, grid, inference, sample, task
from tensorflow_vnet.cases import Batch, Cases
from tensorflow_vnet.config import Config
from tensorflow_vnet.model import VNet
from tensorflow_vnet.runtime import Group
from tensorflow_vnet.step import Step
from tensorflow_vnet.task import Task

_ON_A_CPU = {"warmup_steps": 24}


def _load(config: Config, group: Group) -> tuple[Task, Cases]:
    found = cases.completed(task.read(config))
    return found, cases.load(config, found, [found.cases], group.say, group.leads)[0]


def _batches(config: Config, group: Group, loaded: Cases) -> Iterator[Batch]:
    for epoch in itertools.count():
        yield from cases.training_batches(config, loaded, epoch, group.rank, group.size)


def _steps(step: Step, batches: Iterator[Batch]) -> Iterator[tf.Tensor]:
    return (step(volumes, masks, step.config.base_lr) for volumes, masks in batches)


def _wait() -> None:
    tf.test.experimental.sync_devices()


def _for_device(config: Config, group: Group) -> Config:
    return settings.inherit(config, _ON_A_CPU, _ON_A_CPU) if group.device == "cpu" else config


def compare(config: Config, group: Group) -> None:
    config, log = _for_device(config, group), group.log(config.report_file)
    if config.data or config.images:
        found, loaded = _load(config, group)
    else:
        with TemporaryDirectory(prefix="reprise-") as scratch:
            sample.write(Path(scratch), cases=8, tests=0, largest=config.input_shape)
            found, loaded = _load(replace(config, data=Path(scratch)), group)
        found = replace(found, name="a generated sample")
    log.say(
        f"Timing V-Net at {' x '.join(map(str, config.input_shape))} on {group.size} x "
        f"{group.device}, batch {config.batch_size}, with {found.name}."
    )
    step = Step(config, group, VNet(config, len(found.modalities), len(found.labels)))
    on_device = tuple(tf.constant(values) for values in next(_batches(config, group, loaded)))
    loops: dict[str, timing.Loop] = {
        "input": lambda: _batches(config, group, loaded),
        "model": lambda: _steps(step, itertools.repeat(on_device)),
        "whole": lambda: _steps(step, _batches(config, group, loaded)),
    }
    counts = SimpleNamespace(benchmark_steps=config.warmup_steps, benchmark_warmup_steps=5)
    seconds = timing.take_turns(loops, counts, _wait)
    peak = (
        None if group.device == "cpu" else tf.config.experimental.get_memory_info("GPU:0")["peak"]
    )
    timing.report(log, seconds, config.batch_size * group.size, peak)


def _predictions(config: Config, found: Task) -> Iterator[object]:
    files = task.require_tests(found)
    scans = (cases.read_scan(file, found.modalities) for file in files)
    prepared = []
    for scan in scans:
        grid.check_fit(config, {str(scan.path): scan.shape})
        prepared.append(grid.scan_to_grid(config, scan.voxels, found.modalities))
    network = VNet(config, len(found.modalities), len(found.labels))
    forward = inference.compiled(network, config.use_amp, config.use_xla)
    endless = itertools.cycle(prepared)
    while True:
        yield forward(np.stack(list(itertools.islice(endless, config.batch_size)))).numpy()


def as_reference(config: Config, group: Group) -> None:
    """Twice --warmup-steps steps of an untrained network, the second half timed one by one."""
    config, log = _for_device(config, group), group.log(config.report_file)
    evaluation.log_settings(log, config)
    steps: Iterator[object]
    if config.exec_mode == "predict":
        steps = _predictions(config, cases.completed(task.read(config)))
    else:
        found, loaded = _load(config, group)
        step = Step(config, group, VNet(config, len(found.modalities), len(found.labels)))
        steps = map(float, _steps(step, _batches(config, group, loaded)))
    seconds = timing.time_steps(steps, 2 * config.warmup_steps, _wait)[config.warmup_steps :]
    latency, speed = latency_ms(seconds), config.batch_size * group.size / statistics.fmean(seconds)
    record = {"Throughput Avg": speed, "Latency Avg:": latency["latency_avg"]}
    record |= {f"Latency_{q}%:": latency[f"latency_p{q}"] for q in (90, 95, 99)}
    log.record([], {key: str(value) for key, value in record.items()})
    log.say(f"{speed:.1f} volumes/s, {latency['latency_avg']:.1f} ms a step")
