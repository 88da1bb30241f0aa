"""benchmark --compare: what a step of each kind costs, in steps of the float network."""

import itertools
import multiprocessing
import os
import statistics
from collections.abc import Callable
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
from mindspore_slb.config import FLOAT, QUANT_TYPES, Config
from mindspore_slb.distributed import launch, process_group
from mindspore_slb.engine import optimizers
from mindspore_slb.modeling import resnet, slb

_ENDED, _GOLDEN_STICK, _LATENT = "after the end flag", "Golden Stick", "latent"


class Variant(NamedTuple):
    quant_type: str
    kind: str = ""


def step_function(config: Config, network: Any) -> Callable[[Tensor, Tensor], Any]:
    """One step of `ms.Model`, awaited."""
    cell = optimizers.build(config, network, 1e-3).train_network.set_train()
    return lambda images, labels: cell(images, labels).asnumpy()


def _golden_stick(config: Config, classes: int) -> Any:
    with silence_output():
        from mindspore.common.dtype import QuantDtype
        from mindspore_gs.quantization.slb import SlbQuantAwareTraining

        algorithm = SlbQuantAwareTraining()
        algorithm.set_weight_quant_dtype(QuantDtype[f"INT{QUANT_TYPES[config.quant_type].bits}"])
        return algorithm.apply(resnet.for_training(replace(config, quant_type=FLOAT), classes))


def _loop(base: Config, variant: Variant) -> timing.Loop:
    search, optimizer = ("latent", "AdamW") if variant.kind == _LATENT else ("scores", "Momentum")
    config = replace(
        base,
        quant_type=variant.quant_type,
        search=search,
        optimizer=optimizer,
        frozen_stages=0,
        freeze_bn=False,
    )
    classes = config.class_num or 10
    build = _golden_stick if variant.kind == _GOLDEN_STICK else resnet.for_training
    network = build(config, classes)
    slb.quantise_activations(network)
    if variant.kind == _ENDED:
        slb.end_search(network)
    train, random = step_function(config, network), np.random.default_rng(0)
    shape = (config.batch_size, 3, config.image_size, config.image_size)
    images = Tensor(random.standard_normal(shape, dtype=np.float32))
    labels = Tensor(random.integers(classes, size=config.batch_size, dtype=np.int32))
    return lambda: (train(images, labels) for _ in itertools.count())


def _against_float(config: Config, variant: Variant) -> tuple[float, float, float]:
    """The median seconds of a step and of a float step, in turns, and the peak memory alone."""
    group = process_group.init(replace(config, unused=()))
    loops = {"own": _loop(config, variant)}
    timing.time_steps(loops["own"](), 2, lambda: None)
    is_cpu = group.device == "cpu"
    peak = machine.peak_memory_mb() if is_cpu else ms.runtime.max_memory_allocated() / 2**20
    loops[FLOAT] = _loop(config, Variant(FLOAT))
    own, plain = map(
        statistics.median, timing.time_interleaved(loops, config, lambda: None, 0).values()
    )
    return own, plain, peak


def compare(config: Config, log: Log) -> None:
    variants = [Variant(name, _LATENT) for name in ("W4", "W2", "W1")]
    variants += [*(Variant(name) for name in ("W4", "W2", "W1", "W4A8")), Variant("W4", _ENDED)]
    if find_spec("mindspore_gs"):
        variants += [Variant(name, _GOLDEN_STICK) for name in ("W4", "W1")]
    else:
        log.info("Golden Stick is not installed (requirements-oracle.txt), so it is left out.")
    log.info(
        f"Timing {config.model} at {config.image_size} px, batch {config.batch_size}. "
        "Each row has a process of its own, where it takes turns with the float network.\n"
        f"{'':24}{'ms a step':>12}{'float steps':>12}{'peak MB':>12}"
    )
    for variant in variants:
        context = multiprocessing.get_context("spawn")
        with scratch_folder() as scratch, ProcessPoolExecutor(1, context, launch.as_child) as pool:
            pool.submit(os.chdir, scratch)  # Golden Stick writes code where it runs
            try:
                own, plain, peak = pool.submit(_against_float, config, variant).result()
                cells = f"{own * 1e3:12.0f}{own / plain:12.2f}{peak:12.0f}"
            except BrokenProcessPool:
                cells = "   its process was killed, probably for want of memory"
        log.info(f"{', '.join(filter(None, variant)):24}{cells}")
