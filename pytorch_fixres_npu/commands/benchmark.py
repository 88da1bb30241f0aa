"""The benchmark command. It touches no run.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

import itertools
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from functools import partial

from common.cli import timing
from common.distributed.collectives import broadcast_from_main
from common.errors import UsageError
from common.images import classification
from common.logging import Log
from pytorch_fixres_npu import resolve
from pytorch_fixres_npu.commands import baseline, tracing
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import sampler, training_input
from pytorch_fixres_npu.dataloading.batches import Batch
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.dataloading.workers import BATCHES_AHEAD
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import compiling
from pytorch_fixres_npu.engine.trainer import Trainer
from pytorch_fixres_npu.modeling import networks

_LR = 1e-3  # any rate takes the same time
_FEWEST_SKIPPED_BATCHES = 4  # before the loader's speed for each core is measured


def _train_forever(trainer: Trainer, batches: Iterator[Batch]) -> Iterator[object]:
    trainer.set_training()
    while True:
        yield trainer.step(batches, lr=_LR)


def _load_forever(
    config: Config, group: ProcessGroup, image_loader: Loader
) -> Generator[Batch, None, None]:
    """Return an endless generator of training batches, one epoch after another."""
    image_count = len(image_loader.split)
    epochs = (
        sampler.order_batches(config, image_count, epoch, group.rank, group.size)
        for epoch in itertools.count()
    )
    return image_loader.batches(itertools.chain.from_iterable(epochs))


def run(request: Config, group: ProcessGroup) -> None:
    """Time the loader alone, the network alone on one batch, and both together, and report."""
    if request.baseline and request.is_finetune:
        raise UsageError("--baseline times the first stage. Give a recipe of that stage.")
    log = Log(request.report_file, active=group.is_main)
    device = group.device
    with ExitStack() as stack:
        config, data_description = stack.enter_context(resolve.resolve_benchmark(request, group))
        data = classification.load_for_training(config, group, scoring=False)
        # Generated images stand for a set that is too large to stay on the GPU.
        loader_kind = training_input.choose(
            config, group, data.train, may_be_resident=bool(request.data)
        )
        image_loader = training_input.open_loader(config, group, data.train, loader_kind)
        workers = image_loader.workers
        if config.cache:
            data_description += ", cached"
        if device.kind == "cuda":
            data_description += f", {training_input.DESCRIPTIONS[loader_kind]}"
        log.info(
            f"Timing {config.model} at {config.image_size} px on {group.size} x "
            f"{device.name} ({device.precision(config)}), batch {config.batch_size}, "
            f"{workers} loader processes, with {data_description}."
        )

        network = networks.create(config.model, len(data.classes), size=config.image_size)
        trainer = Trainer(config, group, network, compiles=compiling.prepare(config, group))
        load_batches = partial(_load_forever, config, group, image_loader)
        one_batch = itertools.repeat(next(load_batches()))
        loops: dict[str, timing.Loop] = {
            "input": load_batches,
            "model": lambda: _train_forever(trainer, one_batch),
            "whole": lambda: _train_forever(trainer, load_batches()),
        }
        if config.baseline:
            loops["baseline"] = stack.enter_context(baseline.open_loop(config, group, data))

        # All ranks must take the same steps, also on machines with other numbers of cores.
        workers = int(broadcast_from_main(group, workers))
        # The batches that the workers have loaded ahead would flatter the loader's time.
        untimed_batches = 2 * BATCHES_AHEAD * workers
        workers = max(workers, 1)  # without any, the rank loads its batches itself
        seconds = timing.time_interleaved(
            loops, config, device.wait, untimed_batches, workers=workers
        )
        skipped_batches = max(untimed_batches, _FEWEST_SKIPPED_BATCHES)
        rate_per_core = timing.measure_rate_per_core(
            load_batches, config.batch_size, skipped_batches, workers=workers
        )
        if config.profile:
            timing.profile(log, loops["whole"], device.wait, tracing.trace, is_main=group.is_main)
    timing.report(log, seconds, config.batch_size * group.size, device.peak_bytes(), rate_per_core)
