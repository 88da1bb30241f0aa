"""benchmark --compare: the speed of a training step under each back end, without the loader."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping
from functools import partial

from common.cli import timing
from common.errors import RunError
from common.logging import SUMMARY_STEP, Log
from common.run.training_state import TrainingState
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Batch
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import backends, checkpointing, step_check
from paddle_resnet.engine.program import Trainer

LEARNING_RATE = 1e-3  # small enough that the weights stay finite


def compare(
    config: Config, group: ProcessGroup, classes: list[str], batch: Batch, log: Log
) -> None:
    """Time every back end that can run here and passes its check, all on the one `batch`.

    If one fails its check, the others are still timed, and then the command fails.
    """
    loops: dict[str, timing.Loop] = {}
    start_seconds: dict[str, float] = {}
    problems: dict[str, str] = {}
    failed: list[str] = []
    for backend in backends.FLAGS:
        if obstacle := backends.find_obstacle(backend, config, group):
            problems[backend] = f"{obstacle}."
            continue
        log.info(f"Starting {backends.FLAGS[backend]}")  # a compiler can take minutes
        started = time.perf_counter()
        trainer = _build_trainer(config, group, classes, backend)
        if step_check.is_needed(trainer) and (problem := step_check.find_problem(trainer, batch)):
            problems[backend] = problem
            failed.append(backends.FLAGS[backend])
            continue
        loops[backend] = partial(_train_forever, trainer, batch)
        timing.time_steps(loops[backend](), 1, group.wait_for_device)
        start_seconds[backend] = time.perf_counter() - started

    step_seconds = timing.time_interleaved(loops, config, group.wait_for_device)
    images_per_step = config.batch_size * group.size
    speeds = {
        backend: images_per_step / statistics.fmean(seconds)
        for backend, seconds in step_seconds.items()
    }
    _report(log, speeds, start_seconds, problems)
    log.info(f"With these settings, a training takes {backends.FLAGS[backends.choose(config)]}.")
    if failed:
        raise RunError(f"do not train with {' or '.join(failed)} here. The table gives the cause.")


def _build_trainer(
    config: Config, group: ProcessGroup, classes: list[str], backend: str
) -> Trainer:
    """Build a trainer with random weights, whose step is one batch on each rank."""
    has_units = backend == "resunit"
    variant = dataclasses.replace(
        config,
        backend="fused" if has_units else backend,
        fuse_resunit=has_units,
        eager=False,
        replicas=group.size,
    )
    trainer = checkpointing.start(
        variant, group, source=None, classes=classes, progress=TrainingState()
    )
    trainer.optimizer.set_lr(LEARNING_RATE)
    trainer.set_training_mode()
    return trainer


def _train_forever(trainer: Trainer, batch: Batch) -> Iterator[object]:
    batches = itertools.repeat(batch)
    while True:
        yield trainer.step(batches)


def _report(
    log: Log,
    speeds: Mapping[str, float],
    start_seconds: Mapping[str, float],
    problems: Mapping[str, str],
) -> None:
    """Print a row for each back end, and log the same as one record. "ips" is images a second."""
    record: dict[str, float | str] = {}
    log.info(f"{'':18}{'images/s':>10}{'over eager':>12}{'start s':>10}")
    for backend, flags in backends.FLAGS.items():
        if backend in problems:
            record[f"{backend}.problem"] = problems[backend]
            log.info(f"{flags:18}{problems[backend]}")
            continue
        speed = speeds[backend]
        record[f"{backend}.ips"] = speed
        record[f"{backend}.start_seconds"] = start_seconds[backend]
        ratio = speed / speeds["eager"]
        log.info(f"{flags:18}{speed:10.1f}{ratio:12.2f}{start_seconds[backend]:10.1f}")
    # The empty `line` keeps the record off the console, which has the table.
    log.record(SUMMARY_STEP, record, line="")
