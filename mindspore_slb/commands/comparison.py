"""benchmark --compare: the cost of a training step of each variant, in float steps.

A variant is a --quant-type with a way to train it. Its cost in "float steps" is the time of its
step divided by that of the float network's step.
"""

import itertools
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor

from common import machine
from common.cli import timing
from common.logging import Log, silence_output
from common.scratch import scratch_folder
from mindspore_slb.config import FLOAT, Config
from mindspore_slb.distributed import framework, process_group
from mindspore_slb.engine import train_step
from mindspore_slb.modeling import networks, slb

# The ways to train, as the table names them.
_PUBLISHED_SEARCH = ""
_LATENT_SEARCH = "latent"
_AFTER_SEARCH = "after the end flag"
_GOLDEN_STICK = "Golden Stick"  # the published search, in Huawei's own library

_DEFAULT_CLASSES = 10
_STEPS_FOR_PEAK_MEMORY = 2
_BYTES_PER_MB = 2**20


class Variant(NamedTuple):
    quant_type: str
    method: str = _PUBLISHED_SEARCH

    @property
    def title(self) -> str:
        """The name of its row in the table, such as "W4" or "W4, latent"."""
        if self.method == _PUBLISHED_SEARCH:
            return self.quant_type
        return f"{self.quant_type}, {self.method}"


class _Measurement(NamedTuple):
    step_seconds: float
    float_step_seconds: float
    peak_mb: float  # before the float network was built


def compare(config: Config, log: Log) -> None:
    """Print a table with a row for each variant."""
    variants = [Variant(quant_type, _LATENT_SEARCH) for quant_type in ("W4", "W2", "W1")]
    variants += [Variant(quant_type) for quant_type in ("W4", "W2", "W1", "W4A8")]
    variants.append(Variant("W4", _AFTER_SEARCH))
    if find_spec("mindspore_gs"):
        variants += [Variant(quant_type, _GOLDEN_STICK) for quant_type in ("W4", "W1")]
    else:
        log.info("Golden Stick is not installed (requirements-oracle.txt), so it is left out.")
    log.info(
        f"Timing {config.model} at {config.image_size} px, batch {config.batch_size}. "
        "Each row has a process of its own, where it takes turns with the float network.\n"
        f"{'':24}{'ms a step':>12}{'float steps':>12}{'peak MB':>12}"
    )
    for variant in variants:
        try:
            seconds, float_seconds, peak_mb = _measure_in_child(config, variant)
            cells = f"{seconds * 1e3:12.0f}{seconds / float_seconds:12.2f}{peak_mb:12.0f}"
        except BrokenProcessPool:
            cells = "   its process was killed, probably for want of memory"
        log.info(f"{variant.title:24}{cells}")


def _measure_in_child(config: Config, variant: Variant) -> _Measurement:
    """Measure in a new process, so that the peak memory is this variant's alone."""
    spawn = multiprocessing.get_context("spawn")
    with (
        scratch_folder() as scratch,
        ProcessPoolExecutor(1, spawn, initializer=framework.import_in_child_process) as child,
    ):
        child.submit(os.chdir, scratch)  # Golden Stick writes code where it runs
        return child.submit(_measure, config, variant).result()


def _measure(config: Config, variant: Variant) -> _Measurement:
    """Take the variant's peak memory, then its median step in turns with the float network's."""

    def wait_for_device() -> None:
        """Do nothing, since each step waits for its loss."""

    # The parent process has already told the user which of the given settings have no effect.
    group = process_group.init(replace(config, unused=()))
    variant_loop = _build_loop(config, variant)
    timing.time_steps(variant_loop(), _STEPS_FOR_PEAK_MEMORY, wait_for_device)
    if group.device == "cpu":
        peak_mb = machine.read_peak_memory_mb()
    else:
        peak_mb = ms.runtime.max_memory_allocated() / _BYTES_PER_MB
    loops = {"variant": variant_loop, FLOAT: _build_loop(config, Variant(FLOAT))}
    # No loader has a queue to fill or empty, so a turn needs no untimed steps to settle.
    seconds = timing.time_interleaved(loops, config, wait_for_device, settle=0)
    return _Measurement(
        statistics.median(seconds["variant"]), statistics.median(seconds[FLOAT]), peak_mb
    )


def _build_loop(request: Config, variant: Variant) -> timing.Loop:
    """Return a function that starts endless steps of the variant, all on one random batch."""
    # The published search trains a score for each level of each weight. The latent search trains
    # one number for each weight, and needs AdamW.
    is_latent = variant.method == _LATENT_SEARCH
    config = replace(
        request,
        quant_type=variant.quant_type,
        search="latent" if is_latent else "scores",
        optimizer="AdamW" if is_latent else "Momentum",
        frozen_stages=0,
        freeze_bn=False,
    )
    classes = config.class_num or _DEFAULT_CLASSES
    if variant.method == _GOLDEN_STICK:
        network = _build_with_golden_stick(config, classes)
    else:
        network = networks.build_for_training(config, classes)
    # Only a type with 8-bit activations, such as W4A8, is affected.
    slb.quantise_activations(network)
    if variant.method == _AFTER_SEARCH:
        slb.end_search(network)
    take_step = train_step.build_timed_step(config, network)

    random = np.random.default_rng(0)
    shape = (config.batch_size, 3, config.image_size, config.image_size)
    images = Tensor(random.standard_normal(shape, dtype=np.float32))
    labels = Tensor(random.integers(classes, size=config.batch_size, dtype=np.int32))
    return lambda: (take_step(images, labels) for _ in itertools.count())


def _build_with_golden_stick(config: Config, classes: int) -> Any:
    """Return our float network, with its convolutions replaced by Golden Stick's SLB layers."""
    with silence_output():
        from mindspore.common.dtype import QuantDtype
        from mindspore_gs.quantization.slb import SlbQuantAwareTraining

        algorithm = SlbQuantAwareTraining()
        algorithm.set_weight_quant_dtype(QuantDtype[f"INT{config.bits}"])
        float_network = networks.build_for_training(replace(config, quant_type=FLOAT), classes)
        return algorithm.apply(float_network)
