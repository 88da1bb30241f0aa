"""A training as a run: resume or start, run the epochs, then export and report.

`whole_labels` are the labels of which a prediction keeps only the largest connected component.
"""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from common.data import datasets
from common.errors import UsageError
from common.logging import SUMMARY_STEP
from common.run import report, run_folder
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState
from tensorflow_vnet import APP, PACKAGES, flag_checks, resolve
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import relations
from tensorflow_vnet.dataloading.auto import planning
from tensorflow_vnet.dataloading.splits import Data
from tensorflow_vnet.deploy import device_arrays, exporting, inference
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.distributed.process_group import LOG_STYLE, ProcessGroup
from tensorflow_vnet.engine import (
    background_bias,
    case_table,
    checkpointing,
    components,
    evaluation,
    figures,
    forecast,
    never_found,
    parent_check,
    parent_comparison,
    quick_scoring,
    scores,
)
from tensorflow_vnet.engine.case_table import CaseTable
from tensorflow_vnet.engine.checkpointing import CHECKPOINTS, LATEST, State
from tensorflow_vnet.engine.epoch import recalibrate, train_one_epoch
from tensorflow_vnet.engine.result import summarise
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.engine.summary import VNetSummary
from tensorflow_vnet.engine.warm_start import Parent
from tensorflow_vnet.imaging.predictor import Predictor
from tensorflow_vnet.modeling.networks import choose_dtype

_REAL_DATA_COMMAND = "train --recipe auto --data FOLDER"  # suggested after the demo


def train(request: Config, group: ProcessGroup) -> None:
    """Train one split to its end. `request` has only what the flags and the recipe gave."""
    if request.out and (run_folder.read_settings(request.out, APP) or {}).get("fold") == "all":
        raise UsageError(f"{request.out} holds a run with --fold all. Choose another --out.")
    if request.replicas not in (None, group.size):
        group.info(
            f"The recipe is for {request.replicas} processes, and this run has {group.size}."
        )
    # `parent` is the network to start from, or None for a random start or a resumed run.
    config, data, parent = resolve.resolve_training(request, group)
    # The files and folders that this app writes into --out, beside those of every run.
    reserved = (CHECKPOINTS, LATEST, case_table.FILE)
    unused = flag_checks.list_unused(config)
    run = TrainingRun(
        APP, PACKAGES, config, data, group, TrainingState(), reserved, unused_settings=unused
    )
    with run:
        if not run.is_finished():
            state = _start(run, config, group, data, parent)
            _run_epochs(run, state, _build_predictor(run, state, parent))
    if not group.is_main:
        return
    legend = run.summary.read_part(VNetSummary).describe(run.summary.metrics)
    run.print_result(_REAL_DATA_COMMAND, before=f"\n{legend}" if legend else "")


def _build_predictor(run: TrainingRun, state: State, parent: Parent | None) -> Predictor:
    """Return a predictor on the network that is being trained. It never computes in float16."""
    dtype = choose_dtype(replace(state.config, use_amp=False))
    forward = inference.compile_forward(state.step.network, dtype)
    whole_labels = parent.whole_labels if parent else ()
    # A run that resumes may have chosen those labels already.
    if run.checkpoint:
        whole_labels = Weights(run.checkpoint.folder, run.checkpoint.manifest).whole_labels
    device = device_arrays.find_device()
    return Predictor(state.config, state.data.task.labels, [forward], whole_labels, device=device)


def _settle_final_network(state: State, starting: Predictor) -> tuple[State, Predictor]:
    """Choose the network's bias and whole labels, and undo a warm start that has done harm.

    `starting` is the predictor that the training has used so far.
    """
    background_bias.adjust(state, starting)
    whole_labels = components.find_whole_labels(starting, state.data, state.group)
    predictor = replace(starting, whole_labels=whole_labels)
    state = parent_check.undo_if_worse(state, predictor, starting)
    is_undone = state.parent and state.parent.undone_for
    return state, starting if is_undone else predictor


def _run_epochs(run: TrainingRun, state: State, predictor: Predictor) -> None:
    """Train the remaining epochs, then export and report the final weights."""
    config = state.config
    group = state.group
    data = state.data
    step_count = state.steps_per_epoch
    global_batch_size = config.batch_size * group.size
    evaluate = partial(evaluation.evaluate, group=group, task=data.task, val=data.val, log=run.log)
    meter = None

    def save() -> None:
        checkpointing.save_checkpoint(state, predictor.whole_labels)

    for epoch in run.epochs():
        is_last = epoch + 1 == config.epochs
        with run.show_progress(step_count, global_batch_size):
            results = {"train": train_one_epoch(state, run.steps, save)}
        group.average_variables(state.statistics)  # so that every rank evaluates the saved network
        # Batch normalisation's moving statistics may lag behind the weights.
        if run.progress.needs_recalibration(config, step_count, config.bn_decay):
            recalibrate(state, epoch)
        if is_last:
            state, predictor = _settle_final_network(state, predictor)
        if evaluation.is_due(config, epoch) and len(data.val):
            meter = evaluate(
                quick_scoring.choose_predictor(predictor, state), with_surfaces=is_last
            )
            results["val"] = meter.compute_scores()
        record = {
            name: str(value) for name, value in run.progress.build_history_entry(**results).items()
        }
        # The record is filed under the epoch's last step, counted from the start of the training.
        run.log.record([(epoch + 1) * step_count - 1], record)
        run.end_epoch(step_count * global_batch_size, results, save)
    if len(data.val):
        if meter is None:  # the run resumed after its last epoch
            meter = evaluate(quick_scoring.choose_predictor(predictor, state), with_surfaces=True)
        run.log.record(SUMMARY_STEP, scores.format_as_reference(meter.compute_scores()))
    if group.is_main:
        _finish(run, state, predictor, meter)


def _start(
    run: TrainingRun, config: Config, group: ProcessGroup, data: Data, parent: Parent | None
) -> State:
    """Build the training's state, open the run's log, and say what is about to be trained.

    The weights come from the run's last checkpoint if it resumes, else from `parent`, and else they
    are random.
    """
    if run.checkpoint:
        last = Weights(run.checkpoint.folder, run.checkpoint.manifest)
        state = checkpointing.resume(config, group, data, last, run.progress)
    else:
        state = checkpointing.start(config, group, data, parent, run.progress)
    details: dict[str, object] = {"engine": group.engine}
    if config.uses_patches:
        details |= {"plan": planning.to_json(config), "precision": choose_dtype(config).name}
    # Write the settings, open the log, and check that the final export would replace no user's
    # file.
    run.start(exporting.FILES, details, log_file=config.report_file, **LOG_STYLE)
    evaluation.log_settings(run.log, config)
    run.log.info(_describe_training(state))
    if state.parent and len(data.val):
        parent_dice = parent_check.look_up_held_out(state)
        run.log.info(parent_comparison.describe_parent(parent_dice, data.task.labels.names[1:]))
    for warning in (*data.warnings, *data.overlap.warnings()):
        run.log.info(f"Warning: {warning}")
    if config.uses_patches and run.epochs():
        run.log.info(forecast.describe(state))
    return state


def _describe_training(state: State) -> str:
    """Return two lines for the console: the network and its data, then devices and batches."""
    config = state.config
    group = state.group
    data = state.data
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
    """Write the export, the summary and the report. `meter` is None if no case was held out."""
    config = state.config
    data = state.data
    last = run.last_checkpoint()
    weights = Weights(last.folder, last.manifest)
    exporting.export(config, weights, predictor.whole_labels, run.export_folder)
    sections = {"Curves": report.draw_history(run.progress.history, "mean_dice")}
    metrics: dict[str, Any] = {}
    details: dict[str, Any] = {}
    if meter:
        patients = relations.find_patients(data.task.cases, config.group_by, data.record)
        table = CaseTable([case.name for case in data.val.cases], patients, meter)
        result = summarise(
            table, config.surface_tolerance, config.expected, are_scribbles=data.has_scribbles
        )
        sections |= figures.build_sections(predictor, data.task, data.val, result)
        case_table.write(run.out, table)
        metrics = result.metrics
        details |= result.details
        steps = config.epochs * state.steps_per_epoch
        details["never_found"] = never_found.explain_training(config, data.train, meter, steps)
        run.warnings += never_found.describe(details["never_found"])
    if beside_parent := parent_check.summarise(state, meter):
        sections = beside_parent.build_sections() | sections
        details["parent"] = asdict(beside_parent)
        run.warnings += beside_parent.list_warnings()
    if config.use_amp:
        details["skipped_steps"] = int(state.step.loss_scale.skipped_steps)
    run.finish(metrics, sections, **details)
