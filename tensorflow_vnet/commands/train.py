"""A training as a run: resume or start, run the epochs, then export and report."""

from dataclasses import replace
from functools import partial
from typing import Any

from common import settings
from common.data import datasets
from common.errors import UsageError
from common.run import report, run_folder, verdict
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState
from tensorflow_vnet import APP, PACKAGES, resolve
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.auto import planning
from tensorflow_vnet.dataloading.splits import Data
from tensorflow_vnet.deploy import exporting, inference
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.distributed.process_group import LOG_STYLE, ProcessGroup
from tensorflow_vnet.engine import (
    case_table,
    checkpointing,
    components,
    evaluation,
    figures,
    forecast,
    scores,
)
from tensorflow_vnet.engine.checkpointing import CHECKPOINTS, LATEST, State
from tensorflow_vnet.engine.epoch import recalibrate, train_one_epoch
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.imaging.predictor import Predictor
from tensorflow_vnet.modeling.networks import compute_type


def train(request: Config, group: ProcessGroup) -> None:
    if request.out and (run_folder.read_settings(request.out, APP) or {}).get("fold") == "all":
        raise UsageError(f"{request.out} holds a run with --fold all. Choose another --out.")
    if request.replicas not in (None, group.size):
        group.info(
            f"The recipe is for {request.replicas} processes, and this run has {group.size}."
        )
    config, data, source = resolve.for_training(request, group)
    reserved = (CHECKPOINTS, LATEST, case_table.FILE)
    with TrainingRun(APP, PACKAGES, config, data, group, TrainingState(), reserved) as run:
        if not run.is_finished():
            _run_epochs(run, _start(run, config, group, data, source))
    if not group.is_main:
        return
    legend = case_table.describe(run.summary.stored)
    run.print_result("train --recipe auto --data FOLDER", before=legend and f"\n{legend}")


def _run_epochs(run: TrainingRun, state: State) -> None:
    """Train the remaining epochs, then export and report the final weights."""
    config, group, data, log = state.step.config, state.step.group, state.data, run.log
    steps, per_step, meter = state.steps_per_epoch, config.batch_size * group.size, None
    dtype = compute_type(replace(config, use_amp=False))
    predictor = Predictor(
        config, data.task.labels, [inference.compiled(state.step.network, dtype=dtype)]
    )
    if run.checkpoint:
        stored = settings.pick(run.checkpoint.manifest.preprocessing, ["whole_labels"])
        predictor = replace(predictor, config=settings.resolve(config, checkpoint=stored))
    evaluate = partial(evaluation.evaluate, group=group, found=data.task, val=data.val, log=log)

    def save() -> None:
        checkpointing.save_checkpoint(state, predictor.config)

    for epoch in run.epochs():
        with run.progress_bar(steps, per_step):
            results = {"train": train_one_epoch(state, run.steps, save)}
        group.average_variables(state.statistics)  # so that every rank evaluates the saved network
        if run.progress.needs_recalibration(config, steps, config.bn_decay):
            recalibrate(state, epoch)
        if epoch + 1 == config.epochs:
            predictor = components.decided(predictor, data, group)
        is_due = (epoch + 1) % config.eval_interval == 0 or epoch + 1 == config.epochs
        if is_due and len(data.val):
            meter = evaluate(predictor, with_surfaces=epoch + 1 == config.epochs)
            results["val"] = meter.scores()
        record = {name: str(value) for name, value in run.progress.entry(**results).items()}
        log.record([(epoch + 1) * steps - 1], record)
        run.end_epoch(steps * per_step, results, save)
    if len(data.val):
        meter = meter or evaluate(predictor, with_surfaces=True)  # if no epoch was left
        log.record([], scores.reference_record(meter.scores()))
    if group.is_main:
        _finish(run, state, predictor, meter)


def _start(
    run: TrainingRun, config: Config, group: ProcessGroup, data: Data, source: Weights | None
) -> State:
    """Build the network from the run's checkpoint, from named weights or from scratch."""
    if run.checkpoint:
        last = Weights(run.checkpoint.folder, run.checkpoint.manifest)
        state = checkpointing.resume(config, group, data, last, run.progress)
    else:
        state = checkpointing.start(config, group, data, source, run.progress)
    details: dict[str, object] = {"engine": group.engine}
    if config.uses_patches:
        details |= {"plan": planning.to_json(config), "precision": compute_type(config).name}
    run.start(exporting.FILES, details, log_file=config.report_file, **LOG_STYLE)
    evaluation.log_settings(run.log, config)
    for line in (
        _opening(state),
        *(f"Warning: {text}" for text in (*data.warnings, *data.overlap.warnings())),
    ):
        run.log.info(line)
    if config.uses_patches and run.epochs():
        run.log.info(forecast.describe(state))
    return state


def _opening(state: State) -> str:
    config, group, data = state.step.config, state.step.group, state.data
    where = "the generated sample" if config.dataset == datasets.SAMPLE else data.task.name
    parameters = sum(variable.shape.num_elements() for variable in state.step.variables)
    return (
        f"Training a V-Net of {parameters:,} parameters on {where}: {len(data.train)} training "
        f"and {len(data.val)} held-out cases, labels {', '.join(data.task.labels.names)}\n"
        f"{group.size} x {group.device}, engine {group.engine}, batches of {group.size} x "
        f"{config.batch_size} at {' x '.join(map(str, config.input_shape))}"
    )


def _finish(
    run: TrainingRun, state: State, predictor: Predictor, meter: SegmentationMetrics | None
) -> None:
    config, data, last = predictor.config, state.data, run.last_checkpoint()
    exporting.export(config, Weights(last.folder, last.manifest), run.export_folder)
    sections = {"Curves": report.draw_history(run.progress.history, "mean_dice")}
    details: dict[str, Any] = {}
    if meter:
        sections |= figures.report_sections(predictor, data.task, data.val, meter)
        case_table.write(run.out, [case.name for case in data.val.cases], meter)
        details |= case_table.summary_keys(meter, config.surface_tolerance)
    if config.use_amp:
        details["skipped_steps"] = int(state.step.loss_scale.skipped_steps)
    metrics = scores.named(meter.scores(), are_scribbles=data.has_scribbles) if meter else {}
    metrics |= verdict.pick_stated(config.expected, details.get("surfaces", {}))
    run.finish(metrics, sections, **details)
