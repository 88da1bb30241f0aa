"""The benchmark command. It touches no run."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace

from common import classification, settings, timing
from common.errors import UsageError
from common.log import Log
from pytorch_fixres_npu import baseline, cache, loader, model, sampler
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.loader import Batch, Loader
from pytorch_fixres_npu.runtime import Group
from pytorch_fixres_npu.step import Engine

_ON_A_CPU = {"benchmark_steps": 4, "benchmark_warmup_steps": 1}


def _steps(engine: Engine, batches: Iterator[Batch]) -> Iterator[object]:
    engine.set_training()
    while True:
        yield engine.step(batches, lr=1e-3)


def compare(config: Config, group: Group) -> None:
    if group.device.kind == "cpu":
        config = settings.inherit(config, _ON_A_CPU, _ON_A_CPU)
    if config.baseline and config.is_finetune:
        raise UsageError("--baseline times the first stage. Give a recipe of that stage.")
    log, is_generated = Log(config.report_file, active=group.leads), config.data is None
    config = replace(config, replicas=group.size)
    with ExitStack() as stack:
        config, origin = stack.enter_context(timing.with_images(config, config.input_size))
        data = classification.load(config, group, scoring=False)
        if is_generated and config.data:
            config = replace(config, cache_dir=config.data / ".cache")
        decoded = cache.open_cache(config, data.train) if config.cache else None
        source = Loader(config, group, data.train, decoded)
        workers = loader.worker_count(config, group)
        log.say(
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

        engine = Engine(config, group, model.create(config.architecture, len(data.classes)))
        one_batch = itertools.repeat(next(batches()))
        loops: dict[str, timing.Loop] = {
            "input": batches,
            "model": lambda: _steps(engine, one_batch),
            "whole": lambda: _steps(engine, batches()),
        }
        if config.baseline:
            loops["baseline"] = stack.enter_context(baseline.loop(config, group, data))
        settle = 2 * loader.BATCHES_AHEAD * workers
        seconds = timing.take_turns(loops, config, group.device.wait, settle)
    timing.report(log, seconds, config.batch_size * group.size, group.device.peak_bytes())
