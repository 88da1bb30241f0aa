"""The benchmark command. It touches no run."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import ExitStack

from common.cli import timing
from common.errors import UsageError
from common.images import classification
from common.logging import Log
from pytorch_fixres_npu import resolve
from pytorch_fixres_npu.commands import baseline, tracing
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import cache, loader, sampler
from pytorch_fixres_npu.dataloading.loader import Batch, Loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine.trainer import Trainer
from pytorch_fixres_npu.modeling import networks


def _steps(trainer: Trainer, batches: Iterator[Batch]) -> Iterator[object]:
    trainer.set_training()
    while True:
        yield trainer.step(batches, lr=1e-3)


def run(request: Config, group: ProcessGroup) -> None:
    if request.baseline and request.is_finetune:
        raise UsageError("--baseline times the first stage. Give a recipe of that stage.")
    log = Log(request.report_file, active=group.is_main)
    with ExitStack() as stack:
        config, origin = stack.enter_context(resolve.for_benchmark(request, group))
        data = classification.load_for_training(config, group, scoring=False)
        decoded = cache.open_cache(config, data.train) if config.cache else None
        source = Loader(config, group, data.train, decoded)
        workers = loader.worker_count(config, group)
        log.info(
            f"Timing {config.model} at {config.image_size} px on {group.size} x "
            f"{group.device.name} ({group.device.precision(config)}), batch {config.batch_size}, "
            f"{workers} loader processes, with {origin}{', cached' if decoded else ''}."
        )

        def batches() -> Generator[Batch, None, None]:
            place = (group.rank, group.size)
            epochs = (
                sampler.batches(config, len(data.train), e, *place) for e in itertools.count()
            )
            return source.batches(itertools.chain.from_iterable(epochs))

        network = networks.create(config.model, len(data.classes), size=config.image_size)
        trainer = Trainer(config, group, network)
        one_batch = itertools.repeat(next(batches()))
        loops: dict[str, timing.Loop] = {
            "input": batches,
            "model": lambda: _steps(trainer, one_batch),
            "whole": lambda: _steps(trainer, batches()),
        }
        if config.baseline:
            loops["baseline"] = stack.enter_context(baseline.loop(config, group, data))
        settle = 2 * loader.BATCHES_AHEAD * workers
        seconds = timing.time_interleaved(loops, config, group.device.wait, settle)
        per_core = timing.measure_rate_per_core(batches, config.batch_size, max(settle, 4))
        if config.profile:
            timing.profile(
                log, loops["whole"], group.device.wait, tracing.trace, is_main=group.is_main
            )
    timing.report(log, seconds, config.batch_size * group.size, group.device.peak_bytes(), per_core)
