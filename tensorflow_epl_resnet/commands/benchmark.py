"""The benchmark command: it times the input, the model and the whole step, and touches no run.

A copy is one data-parallel instance of the network: a worker, or a pipeline of workers. Each copy
has batches of its own.
"""

import itertools
from collections.abc import Iterator

from common.cli import timing
from common.data import order
from common.images import classification, sources
from common.images.splits import Split
from common.logging import Log
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.dataloading import loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import profiling, strategies, timed_loops

_SPARE_BATCHES = 4  # for the untimed steps with which a measurement begins


def run(requested: Config, group: ProcessGroup) -> None:
    """Time the loading of batches alone, a bare Keras step alone, and whole training steps."""
    log = Log(active=group.is_main)
    with sources.provide_benchmark_data(requested, group.size) as (config, data_description):
        data = classification.load_for_training(config, group, scoring=False)
        class_count = len(data.classes)
        trainer = strategies.build_trainer(config, class_count)
        log.info(
            f"Timing {config.model} at {config.image_size} px on {group.size} x "
            f"{group.device} ({strategies.describe(config)}), batch {config.batch_size}, "
            f"with {data_description}.\n"
            "The model alone is a bare Keras loop on one batch."
        )
        samples = _choose_samples(config, data.train, trainer)

        def load_batches() -> Iterator[loader.Batch]:
            return loader.load_batches(config, data.train, samples, config.batch_size)

        def load_batches_endlessly() -> Iterator[loader.Batch]:
            for _ in itertools.count():
                yield from load_batches()

        def train_on_batches() -> Iterator[float]:
            for pixels, labels in load_batches():
                yield float(trainer.step(pixels, labels))

        loops: dict[str, timing.Loop] = {
            "input": load_batches,
            "model": timed_loops.make_bare_loop(config, class_count, next(load_batches())),
            "whole": train_on_batches,
        }
        wait = timed_loops.wait_for_device
        seconds = timing.time_interleaved(loops, config, wait, loader.PREFETCHED_BATCHES)
        rate_per_core = timing.measure_rate_per_core(load_batches_endlessly, config.batch_size)
        if config.profile:
            timing.profile(log, train_on_batches, wait, profiling.trace, is_main=group.is_main)
    images_per_step = config.batch_size * trainer.num_copies
    timing.report(log, seconds, images_per_step, group.read_peak_gpu_bytes(), rate_per_core)


def _choose_samples(config: Config, split: Split, trainer: parallel.Trainer) -> list[order.Sample]:
    """Return this worker's training samples for all steps of the benchmark.

    They are drawn as one huge batch, since a batch that is larger than the split repeats its
    images. So even a small split gives enough.
    """
    step_count = config.benchmark_steps + config.benchmark_warmup_steps + _SPARE_BATCHES
    epoch = 0
    huge_batches = order.draw_training_batches(
        len(split),
        config.batch_size * step_count,
        trainer.num_copies,
        config.seed,
        epoch,
        trainer.copy_index,
        trainer.num_copies,
    )
    return next(huge_batches)
