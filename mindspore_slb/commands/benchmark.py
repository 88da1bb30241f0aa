"""The benchmark command, which times the input, the training step and both. It touches no run.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import mindspore as ms

from common.cli import timing
from common.distributed.collectives import broadcast_from_main
from common.images.splits import ImageData
from common.logging import Log
from mindspore_slb import resolve
from mindspore_slb.commands import comparison, latency, tracing
from mindspore_slb.config import Config
from mindspore_slb.dataloading import loader, splits
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine import train_step
from mindspore_slb.modeling import networks, slb

_ENDLESS = 2**30  # epochs or batches; the timer stops long before


def run(request: Config, group: ProcessGroup) -> None:
    """Time a training, or else the variants of --compare, or the ONNX files of --checkpoint."""
    log = Log(active=group.is_main)
    if request.compare:
        comparison.compare(request, log)
        return
    if request.checkpoint:
        latency.run(request, log)
        return
    with resolve.resolve_benchmark(request, group) as (config, data_description):
        data = splits.load_for_training(config, group, scoring=False)
        log.info(
            f"Timing {config.model} ({config.quant_type}) at {config.image_size} px on "
            f"{group.size} x {group.device}, batch {config.batch_size}, with {data_description}."
        )
        _time_training(config, group, data, log)


def _time_training(config: Config, group: ProcessGroup, data: ImageData, log: Log) -> None:
    """Time loading alone, steps on one batch, and steps on loaded batches, and report them."""
    network = networks.build_for_training(config, len(data.classes))
    slb.quantise_activations(network)
    take_step = train_step.build_timed_step(config, network)
    sampler = loader.create_training_sampler(config, group, len(data.train), range(_ENDLESS))

    def load_batches() -> Iterator[Any]:
        with loader.open_dataset(config, data.train, sampler, _ENDLESS) as dataset:
            yield from dataset.create_tuple_iterator(num_epochs=1)

    def wait_for_device() -> None:
        """Do nothing, since each step waits for its loss."""

    first_batch = next(load_batches())
    loops = {
        # Each loop is a function that starts an endless iterator, whose items are timed.
        "input": load_batches,
        "model": lambda: (take_step(*batch) for batch in itertools.repeat(first_batch)),
        "whole": lambda: (take_step(*batch) for batch in load_batches()),
    }
    # All ranks must take the same steps, also on machines with other numbers of cores.
    workers = int(broadcast_from_main(group, loader.count_workers(config, data.train)))
    ahead = workers + loader.PREFETCHED_BATCHES
    seconds = timing.time_interleaved(loops, config, wait_for_device, ahead, workers=workers)
    images_per_core = timing.measure_rate_per_core(
        load_batches, config.batch_size, ahead, workers=workers
    )
    if config.profile:
        timing.profile(log, loops["whole"], wait_for_device, tracing.trace, is_main=group.is_main)
    peak_bytes = None if group.device == "cpu" else ms.runtime.max_memory_allocated()
    timing.report(log, seconds, config.batch_size * group.size, peak_bytes, images_per_core)
