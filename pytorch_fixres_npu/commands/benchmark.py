"""The benchmark command. It touches no run."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace

from common import settings
from common.data import classification
from common.errors import UsageError
from common.logging import Log
from common.run import timing
from pytorch_fixres_npu.commands import baseline
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import cache, loader, sampler
from pytorch_fixres_npu.dataloading.loader import Batch, Loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import tracing
from pytorch_fixres_npu.engine.trainer import Trainer
from pytorch_fixres_npu.modeling import resnet

_ON_A_CPU = {"benchmark_steps": 4, "benchmark_warmup_steps": 1}


def _steps(trainer: Trainer, batches: Iterator[Batch]) -> Iterator[object]:
    trainer.set_training()
    while True:
        yield trainer.step(batches, lr=1e-3)


def run(config: Config, group: ProcessGroup) -> None:
    if group.device.kind == "cpu":
        config = settings.inherit(config, _ON_A_CPU, _ON_A_CPU)
    if config.baseline and config.is_finetune:
        raise UsageError("--baseline times the first stage. Give a recipe of that stage.")
    log, is_generated = Log(config.report_file, active=group.is_main), config.data is None
    config = replace(config, replicas=group.size)
    with ExitStack() as stack:
        config, origin = stack.enter_context(timing.with_images(config, config.input_size))
        data = classification.load_images(config, group, scoring=False)
        if is_generated and config.data:
            config = replace(config, cache_dir=config.data / ".cache")
        decoded = cache.open_cache(config, data.train) if config.cache else None
        source = Loader(config, group, data.train, decoded)
        workers = loader.worker_count(config, group)
        log.info(
            f"Timing {config.architecture} at {config.input_size} px on {group.size} x "
            f"{group.device.name} ({group.device.precision(config)}), batch {config.batch_size}, "
            f"{workers} loader processes, with {origin}{', cached' if decoded else ''}."
        )

        def batches() -> Generator[Batch, None, None]:
            place = (group.rank, group.size)
            epochs = (
                sampler.batches(config, len(data.train), e, *place) for e in itertools.count()
            )
            return source.batches(itertools.chain.from_iterable(epochs))

        trainer = Trainer(config, group, resnet.create(config.architecture, len(data.classes)))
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
        if config.profile:
            timing.profile(log, group.is_main, loops["whole"], group.device.wait, tracing.trace)
    timing.report(log, seconds, config.batch_size * group.size, group.device.peak_bytes())
