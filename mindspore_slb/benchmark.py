"""The benchmark command. It touches no run."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import mindspore as ms

from common import timing
from common.log import Log
from mindspore_slb import comparison, data, loader, model, slb
from mindspore_slb.config import Config
from mindspore_slb.runtime import Group


def measure(config: Config, group: Group) -> None:
    log = Log(active=group.leads)
    if config.compare:
        return comparison.compare(config, log)
    with timing.with_images(config, config.train_image_size) as (config, origin):
        config = data.with_transforms(replace(config, replicas=group.size))
        images = data.for_training(config, group, scoring=False)
        log.say(
            f"Timing {config.net_name} ({config.quant_type}) at {config.train_image_size} px on "
            f"{group.size} x {group.device}, batch {config.batch_size}, with {origin}."
        )
        network = model.for_training(config, len(images.classes))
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
        seconds = timing.take_turns(loops, config, lambda: None)
    peak = None if group.device == "cpu" else ms.runtime.max_memory_allocated()
    timing.report(log, seconds, config.batch_size * group.size, peak)
