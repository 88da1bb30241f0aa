"""A training as a run: resume or start, run the epochs, then export and report."""

import time
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from common import checkpoints, datasets, processes, report, runs, settings
from common.errors import RunError, UsageError
from common.log import Log
from common.progress import Progress
from tensorflow_vnet import APP, cases, evaluation, exporting, inference, pictures, scores, sources
from tensorflow_vnet import state as states
from tensorflow_vnet.config import NETWORK, PREPROCESSING, Config
from tensorflow_vnet.inference import Predictor
from tensorflow_vnet.optimizers import learning_rate
from tensorflow_vnet.runtime import Group
from tensorflow_vnet.scores import Tally
from tensorflow_vnet.sources import Source
from tensorflow_vnet.state import CHECKPOINTS, LATEST, State


def train(config: Config, group: Group) -> None:
    out, progress = config.out, Progress()
    assert out
    if config.replicas not in (None, group.size):
        group.say(f"The recipe is for {config.replicas} processes, and this run has {group.size}.")
    config, source = _with_source(replace(config, replicas=group.size), group)
    data = states.load_data(config, group)
    with ExitStack() as stack:
        if group.leads:
            stack.enter_context(runs.claim(out, APP, "train", also_writes=(CHECKPOINTS, LATEST)))
        group.barrier()
        checkpoints.check_export_folder(out / runs.EXPORT, exporting.FILES)
        if last := checkpoints.latest(out, APP, group.say):
            if (before := last.manifest["settings"]["replicas"]) != group.size:
                raise UsageError(
                    f"{out} holds a run of {before} processes. Resume it with as many (--nproc), "
                    f"or choose another --out (with --checkpoint {out} to start from its weights)."
                )
            runs.check_same_training(config, last.manifest, data.identity())
            if runs.is_finished(out, out / runs.EXPORT, last.manifest, len(data.val)):
                group.say("This run is already finished. To train anew, choose another --out.")
                return _conclude(config, group, runs.read_summary(out))
            state = states.resume(config, group, data, Source(last.folder, last.manifest), progress)
        else:
            state = states.start(config, group, data, source, progress)
        log = group.log(config.report_file or out / runs.LOG, out / "tensorboard")
        stack.enter_context(closing(log))
        group.barrier()  # every rank has read the folder before rank 0 changes it
        if group.leads:
            runs.write_settings(config, APP, "train")
            stack.enter_context(runs.recording_failure(out, _summary(state)))
        predictor = Predictor(config, inference.compiled(state.step.network))
        tally = _run_epochs(state, predictor, log)
        if group.leads:
            _conclude(config, group, _finish(state, predictor, tally))


def _with_source(config: Config, group: Group) -> tuple[Config, Source | None]:
    """A warm start's weights and settings. Once the run has a checkpoint, that has both."""
    assert config.out
    if not config.checkpoint:
        return config, None
    if last := checkpoints.latest(config.out, APP, warn=lambda _: None):
        return settings.inherit(config, last.manifest["settings"], (*NETWORK, *PREPROCESSING)), None
    source = sources.load(config, group.say)
    return sources.adopt(config, source), source


def _run_epochs(state: State, predictor: Predictor, log: Log) -> Tally | None:
    """Train the remaining epochs; give the results of the final weights."""
    config, group, data, progress = state.step.config, state.step.group, state.data, state.progress
    evaluation.log_settings(log, config)
    log.say(_opening(state))
    per_epoch, tally = state.steps_per_epoch * config.batch_size * group.size, None
    statistics = [variable for variable in state.step.network.variables if not variable.trainable]
    for epoch in range(progress.next_epoch, config.epochs):
        title, started = f"epoch {epoch + 1}/{config.epochs}", time.perf_counter()
        with log.progress(title, config.epochs * per_epoch, epoch * per_epoch):
            loss = _run_epoch(state, epoch, log)
        results = {"train": {"loss": loss, "ips": per_epoch / (time.perf_counter() - started)}}
        group.agree(statistics)  # so that every rank scores, and resumes from, the saved network
        is_due = (epoch + 1) % config.eval_interval == 0 or epoch + 1 == config.epochs
        if is_due and len(data.val):
            tally = evaluation.evaluate(predictor, group, data.task, data.val, log)
            results["val"] = tally.scores()
        progress.finish_epoch(per_epoch, **results)
        if group.leads:
            states.save(state)
        record = {name: str(value) for name, value in progress.history[-1].items()}
        log.record([(epoch + 1) * state.steps_per_epoch - 1], record)
        log.epoch(progress.history[-1], config.epochs)
    if len(data.val):
        # With no epoch left, the last checkpoint was there already.
        tally = tally or evaluation.evaluate(predictor, group, data.task, data.val, log)
        log.record([], scores.reference_record(tally.scores()))
    return tally


def _run_epoch(state: State, epoch: int, log: Log) -> float:
    """Gives the mean loss."""
    config, group, steps = state.step.config, state.step.group, state.steps_per_epoch
    batches = cases.training_batches(config, state.data.train, epoch, group.rank, group.size)
    pending, losses = [], []
    for number, (volumes, masks) in enumerate(batches, start=epoch * steps):
        rate = learning_rate(config, number, config.epochs * steps)
        pending.append(state.step(volumes, masks, rate))
        is_logged = number % config.log_every == 0
        # Reading a loss waits for the GPU, so it is put off until it is needed.
        if is_logged or (number + 1) % steps == 0 or group.device == "cpu":
            losses += [_checked(state, float(loss), number) for loss in pending]
            pending.clear()
        if is_logged:
            log.record([number], {"total_loss": str(losses[-1])})
        log.advance(config.batch_size * group.size, losses[-1] if losses else None)
        processes.heartbeat()
    if not np.isfinite(losses).any():
        raise RunError("the loss was not finite for a whole epoch. Leave out --amp.")
    return float(np.mean([loss for loss in losses if np.isfinite(loss)]))


def _checked(state: State, loss: float, number: int) -> float:
    if not (np.isfinite(loss) or state.step.config.use_amp):
        raise RunError(
            f"the loss is not finite by step {number}; earlier checkpoints are kept. "
            "Start a run with a lower --base-lr."
        )
    return loss


def _opening(state: State) -> str:
    config, group, data = state.step.config, state.step.group, state.data
    where = "the generated sample" if config.dataset == datasets.SAMPLE else data.task.name
    parameters = sum(variable.shape.num_elements() for variable in state.step.variables)
    return (
        f"Training a V-Net of {parameters:,} parameters on {where}: {len(data.train)} training "
        f"and {len(data.val)} held-out cases, labels {', '.join(data.task.labels.values())}\n"
        f"{group.size} x {group.device}, engine {group.engine}, batches of {group.size} x "
        f"{config.batch_size} at {' x '.join(map(str, config.input_shape))}"
    )


def _summary(state: State, tally: Tally | None = None, digest: str | None = None) -> dict[str, Any]:
    step, data = state.step, state.data
    summary = evaluation.summarise(
        step.config,
        step.group,
        tally,
        data.train.skipped + data.val.skipped,
        sizes={"train": len(data.train), "val": len(data.val)},
        samples=state.progress.samples,
        seconds=state.progress.seconds,
        weights_sha256=digest,
    )
    if step.config.use_amp:
        summary["skipped_steps"] = int(step.loss_scale.skipped_steps)
    return summary


def _finish(state: State, predictor: Predictor, tally: Tally | None) -> dict[str, Any]:
    config, data = state.step.config, state.data
    assert config.out
    last = checkpoints.verify(config.out / CHECKPOINTS / str(config.epochs - 1), APP)
    exporting.export(config, Source(last.folder, last.manifest), config.out / runs.EXPORT)
    processes.heartbeat()
    summary = _summary(state, tally, last.manifest["weights_sha256"])
    sections = {"Curves": report.history_charts(state.progress.history)}
    if tally:
        sections |= pictures.sections(predictor, data.task, data.val, tally)
    runs.write_result(config.out, summary, config.expected, sections)
    return summary


def _conclude(config: Config, group: Group, summary: dict[str, Any]) -> None:
    assert config.out
    legend = f"\n{scores.LEGEND}" if summary["metrics"] else ""
    group.say(legend + runs.conclusion(config, summary, CHECKPOINTS, config.out / runs.EXPORT))
    if config.dataset == datasets.SAMPLE:
        group.say(f"Real data:    {runs.program()} train --recipe fast --data FOLDER")
