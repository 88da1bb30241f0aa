"""The benchmark command. It touches no run."""

import itertools
from collections.abc import Iterator
from typing import Any

import mindspore as ms

from common.cli import timing
from common.logging import Log
from mindspore_slb import resolve
from mindspore_slb.commands import comparison, latency, tracing
from mindspore_slb.config import Config
from mindspore_slb.dataloading import loader, splits
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.modeling import resnet, slb


def run(request: Config, group: ProcessGroup) -> None:
    log = Log(active=group.is_main)
    if request.compare:
        return comparison.compare(request, log)
    if request.checkpoint:
        return latency.run(request, log)
    with resolve.for_benchmark(request, group) as (config, origin):
        images = splits.load_for_training(config, group, scoring=False)
        log.info(
            f"Timing {config.model} ({config.quant_type}) at {config.image_size} px on "
            f"{group.size} x {group.device}, batch {config.batch_size}, with {origin}."
        )
        network = resnet.for_training(config, len(images.classes))
        slb.quantise_activations(network)
        train = comparison.step_function(config, network)
        plan = loader.training_plan(config, group, len(images.train), range(2**30))

        def batches() -> Iterator[Any]:
            with loader.dataset(config, images.train, plan, 2**30) as rows:
                yield from rows.create_tuple_iterator(num_epochs=1)

        first = next(batches())
        loops = {
            "input": batches,
            "model": lambda: (train(*batch) for batch in itertools.repeat(first)),
            "whole": lambda: (train(*batch) for batch in batches()),
        }
        seconds = timing.time_interleaved(loops, config, lambda: None)
        per_core = timing.measure_rate_per_core(batches, config.batch_size)
        if config.profile:
            timing.profile(log, loops["whole"], lambda: None, tracing.trace, is_main=group.is_main)
    peak = None if group.device == "cpu" else ms.runtime.max_memory_allocated()
    timing.report(log, seconds, config.batch_size * group.size, peak, per_core)
