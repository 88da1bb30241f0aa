"""The benchmark command, and main.py's --benchmark. Neither touches a run.

The *reference* is NVIDIA's V-Net for TensorFlow, whose scripts and flags this app also offers.
"""

import itertools
import statistics
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from common.cli import timing
from common.distributed.collectives import broadcast_from_main
from common.logging import SUMMARY_STEP
from common.metrics import summarise_latency
from tensorflow_vnet import resolve
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import discovery, layouts, splits
from tensorflow_vnet.dataloading.auto import patches
from tensorflow_vnet.dataloading.cases import Batch
from tensorflow_vnet.dataloading.splits import Split
from tensorflow_vnet.dataloading.task import Task, require_tests
from tensorflow_vnet.deploy import inference
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import evaluation, tracing
from tensorflow_vnet.engine.step import TrainStep
from tensorflow_vnet.imaging import grid
from tensorflow_vnet.imaging.files import reading
from tensorflow_vnet.modeling.networks import build_network
from tensorflow_vnet.modeling.vnet import VNet

_UNTIMED_STEPS = 5


def _repeat_batches(config: Config, group: ProcessGroup, split: Split) -> Iterator[Batch]:
    """Yield this rank's training batches, epoch after epoch without end."""
    for epoch in itertools.count():
        yield from splits.load_training_batches(config, split, epoch, group)


def _train_on(step: TrainStep, batches: Iterator[Batch]) -> Iterator[tf.Tensor]:
    """Do a training step, and yield its loss, each time that the iterator is advanced."""
    return (step(volumes, masks, step.config.base_lr) for volumes, masks in batches)


def _wait_for_device() -> None:
    tf.test.experimental.sync_devices()


def run(request: Config, group: ProcessGroup) -> None:
    """Time the input pipeline alone, the training step alone, and both together."""
    # `request` has the flags and the recipe. `split` has all of the task's cases, loaded.
    config, task, split = resolve.resolve_benchmark(request, group)
    log = group.open_log(config.report_file)
    log.info(
        f"Timing V-Net at {' x '.join(map(str, config.input_shape))} on {group.size} x "
        f"{group.device}, batch {config.batch_size}, with {task.name}."
    )
    network = build_network(config, len(task.modalities), task.labels)
    step = TrainStep(config, group, network, split.targets)
    first_batch = next(_repeat_batches(config, group, split))
    on_device = tuple(tf.constant(values) for values in first_batch)
    loops: dict[str, timing.Loop] = {
        "input": lambda: _repeat_batches(config, group, split),
        "model": lambda: _train_on(step, itertools.repeat(on_device)),
        "whole": lambda: _train_on(step, _repeat_batches(config, group, split)),
    }
    # As in the reference, --warmup-steps is also the number of timed steps.
    counts: Any = SimpleNamespace(
        benchmark_steps=config.warmup_steps, benchmark_warmup_steps=_UNTIMED_STEPS
    )
    threads = patches.count_threads() if config.uses_patches else 1
    # All ranks must take the same steps, also on machines with other numbers of cores.
    threads = int(broadcast_from_main(group, threads))
    seconds = timing.time_interleaved(loops, counts, _wait_for_device, threads, workers=threads)
    # The volumes that the input pipeline loads in a second of CPU time.
    per_core = timing.measure_rate_per_core(loops["input"], config.batch_size, workers=threads)
    if config.profile:
        timing.profile(log, loops["whole"], _wait_for_device, tracing.trace, is_main=group.is_main)
    peak_memory = None
    if group.device != "cpu":
        peak_memory = tf.config.experimental.get_memory_info("GPU:0")["peak"]
    timing.report(log, seconds, config.batch_size * group.size, peak_memory, per_core)


def _repeat_predictions(config: Config, task: Task) -> Iterator[object]:
    """Yield an untrained network's logits for batches of the test scans, without end."""
    prepared = []
    for file in require_tests(task):
        scan = reading.read_scan(reading.Source(file), task.modalities)
        grid.check_fit(config, {str(scan.path): scan.shape})
        prepared.append(grid.fit_scan_to_grid(config, scan.voxels, task.modalities))
    network = VNet(config, len(task.modalities), task.labels.outputs)
    dtype = tf.float16 if config.use_amp else tf.float32
    forward = inference.compile_forward(network, dtype, use_xla=config.use_xla)
    endless = itertools.cycle(prepared)
    while True:
        batch = np.stack(list(itertools.islice(endless, config.batch_size)))
        yield forward(batch).numpy()


def run_as_reference(request: Config, group: ProcessGroup) -> None:
    """Run main.py's --benchmark, which times training or prediction with an untrained network.

    As in the reference, it runs twice --warmup-steps steps and times the second half.
    """
    config = resolve.resolve_timing(request, group)
    log = group.open_log(request.report_file)
    evaluation.log_settings(log, config)
    steps: Iterator[object]
    if config.exec_mode == "predict":
        steps = _repeat_predictions(config, discovery.complete_task(layouts.read(config)))
    else:
        _, task, split = resolve.resolve_benchmark(config, group)
        network = VNet(config, len(task.modalities), task.labels.outputs)
        step = TrainStep(config, group, network, split.targets)
        steps = map(float, _train_on(step, _repeat_batches(config, group, split)))
    all_seconds = timing.time_steps(steps, 2 * config.warmup_steps, _wait_for_device)
    seconds = all_seconds[config.warmup_steps :]
    latency = summarise_latency(seconds)
    speed = config.batch_size * group.size / statistics.fmean(seconds)
    record = {"Throughput Avg": speed, "Latency Avg:": latency["latency_avg"]}
    for percentile in (90, 95, 99):
        record[f"Latency_{percentile}%:"] = latency[f"latency_p{percentile}"]
    log.record(SUMMARY_STEP, {key: str(value) for key, value in record.items()})
    log.info(f"{speed:.1f} volumes/s, {latency['latency_avg']:.1f} ms a step")
