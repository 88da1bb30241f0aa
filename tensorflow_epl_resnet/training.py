"""The train command: resume or start, run the epochs, then export and report."""

import itertools
import math
import statistics
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from common import checkpoints, classification, datasets, order, processes, report, runs, settings
from common.errors import RunError
from common.log import Log
from common.metrics import Tally
from common.progress import Progress
from tensorflow_epl_resnet import APP, PACKAGES, evaluation, exporting, loader, sources, state, step
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.runtime import Group
from tensorflow_epl_resnet.state import CHECKPOINTS, Run


def train(config: Config, group: Group) -> None:
    out, progress, source = config.out, Progress(), None
    assert out
    data = classification.load(config, group)
    with ExitStack() as stack:
        if group.leads:
            stack.enter_context(runs.claim(out, APP, "train", [CHECKPOINTS]))
        group.barrier()
        if last := checkpoints.latest(out, APP, group.say):
            config = state.resumed_config(config, last, data)
            if runs.is_finished(out, _export_folder(config), last.manifest, len(data.val)):
                group.say("This run is already finished. To train anew, choose another --out.")
                return _say_result(config, group, runs.read_summary(out))
        elif config.checkpoint:
            config, source = sources.load(config, group.say)
        config = runs.with_replicas(config, group.size)
        checkpoints.check_export_folder(_export_folder(config), exporting.FILES)
        steps = order.steps_per_epoch(len(data.train), config.batch_size, config.replicas or 1)
        run = Run(config, group, data, step.build(config, len(data.classes), steps), progress)
        if last:
            state.resume(run, last)
        elif source:
            state.start_from(run, source)
        log = stack.enter_context(closing(Log(out / runs.LOG, out / "tensorboard", group.leads)))
        group.barrier()  # every worker has read the folder before the first one changes it
        if group.leads:
            runs.write_settings(config, APP, "train")
            stack.enter_context(runs.recording_failure(out, _summary(run)))
        log.record("PARAMETER", settings.plain(config), line="")
        log.say(_opening(run))
        tally = _run_epochs(run, steps, log)
        if group.leads:
            _finish(run, tally, log)


def _run_epochs(run: Run, steps: int, log: Log) -> Tally:
    """Train the remaining epochs; give the results of the final weights."""
    config, tally = run.config, None
    per_epoch = steps * config.batch_size * (config.replicas or 1)
    ranking = evaluation.of_trainer(config, run.trainer)
    for epoch in range(run.progress.next_epoch, config.epochs):
        title = f"epoch {epoch + 1}/{config.epochs}"
        with log.progress(title, config.epochs * per_epoch, epoch * per_epoch):
            results = _train_epoch(run, epoch, steps, log)
        run.trainer.average_statistics()
        tally = evaluation.score(config, run.group, ranking(), run.data.val, log)
        scores = {"train": results, "val": tally.scores()}
        log.record([epoch], {f"{m}.{k}": v for m, own in scores.items() for k, v in own.items()})
        run.progress.finish_epoch(per_epoch, **scores)
        state.save(run)
        log.epoch(run.progress.history[-1], config.epochs)
    return tally or evaluation.score(config, run.group, ranking(), run.data.val, log)


def _train_epoch(run: Run, epoch: int, steps: int, log: Log) -> dict[str, float]:
    config, group, trainer, train = run.config, run.group, run.trainer, run.data.train
    replicas, skipped = config.replicas or 1, int(trainer.loss_scale.skipped_steps)
    shape = (len(train), config.batch_size, replicas)
    plan = order.training_batches(*shape, config.seed, epoch, group.rank, group.size)
    samples, per_step = list(itertools.chain(*plan)), config.batch_size * replicas
    losses, marks = [], [time.perf_counter()]
    batches = loader.batches(config, train, samples, per_step // group.size)
    for index, batch in enumerate(batches, epoch * steps):
        loss = float(trainer.step(*batch))
        if math.isfinite(loss):
            losses.append(loss)
        elif not trainer.may_overflow:
            raise state.diverged(f"the loss of step {index} is")
        marks.append(time.perf_counter())
        line = f"[Iteration {index} ], Time: {marks[-1] - marks[-2]:.4} ."
        log.record([epoch, index % steps], {"train.loss": loss}, line)
        log.advance(per_step, loss)
    if not losses:
        raise state.diverged("every loss of an epoch was")
    is_stuck = not (config.amp_level and trainer.loss_scale.is_dynamic)
    if is_stuck and int(trainer.loss_scale.skipped_steps) - skipped == steps:
        raise RunError(
            "every step of an epoch overflowed in float16. Start a run with --amp-loss-scale "
            "dynamic, or a lower --communication-fp16-scale."
        )
    return {"loss": statistics.fmean(losses), "ips": steps * per_step / (marks[-1] - marks[0])}


def _opening(run: Run) -> str:
    config, data = run.config, run.data
    where = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    return (
        f"Training ResNet-{config.depth} on {where}: {len(data.train)} training and "
        f"{len(data.val)} validation images of {len(data.classes)} classes\n"
        f"{run.group.size} x {run.group.device}, {step.describe(config)}, "
        f"batches of {config.replicas} x {config.batch_size}"
    )


def _export_folder(config: Config) -> Path:
    assert config.out
    return config.out / runs.EXPORT


def _summary(run: Run, tally: Tally | None = None, digest: str | None = None) -> dict[str, Any]:
    summary = runs.summarise(
        run.config,
        APP,
        PACKAGES,
        device=run.group.device,
        processes=run.group.size,
        warnings=run.group.warnings,
        sizes={"train": len(run.data.train), "val": len(run.data.val)},
        metrics=tally.scores() if tally else {},
        samples=run.progress.samples,
        seconds=run.progress.seconds,
        weights_sha256=digest,
    )
    summary["strategies"] = step.describe(run.config)
    if run.trainer.may_overflow:
        summary["skipped_steps"] = int(run.trainer.loss_scale.skipped_steps)
    if run.config.skip_bad_files:
        summary["skipped_files"] = run.data.skipped
    return summary


def _finish(run: Run, tally: Tally, log: Log) -> None:
    config = run.config
    assert config.out
    last = checkpoints.verify(config.out / CHECKPOINTS / str(config.epochs - 1), APP)
    exporting.export(config, last, _export_folder(config))
    processes.heartbeat()
    summary = _summary(run, tally, last.manifest["weights_sha256"])
    log.record([], {f"val.{name}": value for name, value in tally.scores().items()}, "[Finished]")
    sections = {"Curves": report.history_charts(run.progress.history)}
    sections |= report.classifier_sections(tally, run.data.val, run.data.classes)
    runs.write_result(config.out, summary, config.expected, sections)
    _say_result(config, run.group, summary)


def _say_result(config: Config, group: Group, summary: dict[str, Any]) -> None:
    group.say(runs.conclusion(config, summary, CHECKPOINTS, _export_folder(config)))
    if config.dataset == datasets.SAMPLE:
        group.say(f"Real data:    {runs.program()} train --recipe photos --data CLASS_FOLDERS")
