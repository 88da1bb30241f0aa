"""The train command: resume or start, run the epochs, then export, score the export and report."""

from functools import partial

from common import checkpoints, settings
from common.data import datasets, order
from common.images.splits import ImageData
from common.images.tuning import plan, probe_guard
from common.run.run_folder import EXPORT
from common.run.summaries import shorten_path
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState
from mindspore_slb import APP, PACKAGES, resolve
from mindspore_slb.config import FLOAT, Config
from mindspore_slb.deploy import exporting, weight_loader
from mindspore_slb.deploy.weight_loader import Weights
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine import checkpointing, results, transfer
from mindspore_slb.engine.checkpointing import Run
from mindspore_slb.engine.schedules import Schedule
from mindspore_slb.engine.trainer import Trainer
from mindspore_slb.modeling import resnet
from mindspore_slb.modeling.quant_types import Arrays


def train(request: Config, group: ProcessGroup) -> None:
    config, data, source = resolve.for_training(request, group)
    if source and config.pretrained:
        group.info(_describe_plan(config, source, data))
    run = _train_on(data, config, group, source)
    if group.is_main:
        real_data = "train --recipe own-data --data CLASS_FOLDERS"
        run.print_result(real_data, after=results.describe(run.summary))


def _train_on(
    data: ImageData, config: Config, group: ProcessGroup, source: Weights | None
) -> TrainingRun:
    progress, data = TrainingState(), probe_guard.hold_out_if_needed(config, data)
    with TrainingRun(APP, PACKAGES, config, data, group, progress, [config.checkpoint_path]) as run:
        if not run.is_finished():
            state = _start(run, config, group, data, source)
            _run_epochs(run, Trainer(state, run.steps))
    return run


def _run_epochs(run: TrainingRun, trainer: Trainer) -> None:
    """Train the remaining epochs. `ms.Model` owns the loop, and calls back after each epoch."""

    def end_epoch(losses: dict[str, float], **baselines: dict[str, float]) -> None:
        data, last = trainer.run.data, run.config.epochs - 1
        if first := probe_guard.find_better_probe(run, data, last, trainer.score):
            resnet.load(trainer.run.network, weight_loader.from_stored(first).weights)
            transfer.fit_classifier(trainer.run)
        weights, scores = trainer.evaluate(losses)
        save = partial(checkpointing.save_checkpoint, trainer.run, weights)
        run.end_epoch(trainer.per_epoch, scores | baselines, save)

    if run.progress.next_epoch < trainer.run.schedule.fitted_epochs:
        if trainer.run.teacher:
            end_epoch({}, **transfer.fit_levels(trainer.run, run.log))
        else:
            end_epoch(transfer.fit_classifier(trainer.run))
    for epochs, boost in trainer.phases():
        trainer.train_epochs(epochs, boost, end_epoch)
    results.finish(run, trainer)


def _start(
    run: TrainingRun, config: Config, group: ProcessGroup, data: ImageData, source: Weights | None
) -> Run:
    """Build the network from the run's checkpoint, from named weights or from scratch."""
    steps = order.steps_per_epoch(len(data.finetune_split), config.batch_size, config.replicas or 1)
    schedule = Schedule(config, steps)
    schedule.check()
    network = resnet.for_training(config, len(data.classes))
    state = Run(config, group, data, schedule, network, run.progress, schedule.fitted_epochs)
    if source and config.pretrained and config.quant_type != FLOAT:
        state.teacher = _teacher(run, config, group, data, source)
    if run.checkpoint:
        checkpointing.resume(state, run.checkpoint)
    elif source and not config.pretrained:
        checkpointing.start_from(state, source)
    elif source and not state.teacher:
        body = {name: a for name, a in source.arrays.items() if not name.startswith("end_point.")}
        resnet.load(network, body, whole=False)
    details = {"quant_type": config.quant_type}
    run.start(exporting.file_names(config), details, config.checkpoint_path)
    run.log.record("PARAMETER", settings.to_dict(config), line="")
    run.log.info(_opening(state))
    return state


def _teacher(
    run: TrainingRun, config: Config, group: ProcessGroup, data: ImageData, source: Weights
) -> Arrays:
    """Return float weights for the data's classes, fine-tuning any that are for others."""
    if resolve.has_classes(config, source, data):
        rows = [source.classes.index(name) for name in data.classes]
        head = {name: a[rows] for name, a in source.arrays.items() if name.startswith("end_point.")}
        return source.arrays | head
    stage = resolve.float_stage(config)
    assert stage.out
    if not (run.checkpoint and (stage.out / EXPORT).exists()):
        group.info(f"The float network is a run of its own, in {shorten_path(stage.out)}")
        _train_on(data, stage, group, source)
        group.barrier()
    return weight_loader.from_stored(checkpoints.verify(stage.out / EXPORT, APP)).weights


def _opening(state: Run) -> str:
    config, images = state.config, state.data
    where = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    lines = [
        f"Training {config.model} ({config.quant_type}) on {where}: {len(images.train)} "
        f"training and {len(images.val)} validation images of {len(images.classes)} classes",
        f"{state.group.size} x {state.group.device}, {config.mode_name} mode, "
        f"batches of {config.replicas} x {config.batch_size}",
    ]
    if (
        "comp_algo" in config.origins
        and config.quant_type != FLOAT
        and config.score_init == "normal"
    ):
        lines.append("Unused: conv_init. With --score-init conv_init it would draw the scores.")
    return "\n".join(lines)


def _describe_plan(config: Config, source: Weights, data: ImageData) -> str:
    steps = []
    if not resolve.has_classes(config, source, data):
        steps.append("fit the classifier to features that are computed once")
        if (
            epochs := (config if config.quant_type == FLOAT else resolve.float_stage(config)).epochs
            - 1
        ):
            steps.append(f"fine-tune for {epochs} epochs with {config.frozen_stages} stages frozen")
    if config.quant_type != FLOAT:
        steps.append(f"fit {config.quant_type} weights layer by layer")
        if config.epochs > 1:
            steps.append(f"search for {config.epochs - 1} epochs")
    listed = f"{', then '.join(steps)}, {plan.describe_views(config)}"
    taught = f" and taught by {shorten_path(config.teacher)}" if config.teacher else ""
    return f"Plan for {len(data.train)} images, from {config.pretrained}{taught}: {listed}."
