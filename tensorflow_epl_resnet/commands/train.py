"""The train command: resume or start, run the epochs, then export and report."""

from functools import partial

from common import settings
from common.data import classification, datasets, order
from common.data.image_folders import ImageData
from common.metrics import ClassificationMetrics, flat
from common.run import class_report, report, run_folder
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState
from common.tuning import plan
from tensorflow_epl_resnet import APP, PACKAGES
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import exporting, hub_weights, weight_loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import checkpointing, evaluation, optimizers
from tensorflow_epl_resnet.engine.checkpointing import Run
from tensorflow_epl_resnet.engine.epoch import fit_classifier, recalibrate, train_one_epoch


def train(config: Config, group: ProcessGroup) -> None:
    progress = TrainingState()
    data = classification.load_images(config, group)
    config = plan.complete(
        config, group, data, config.image_size, ("train_size", "rand_crop_scale")
    )
    with TrainingRun(APP, PACKAGES, config, data, group, progress) as run:
        config = run.with_saving_of_run(config)
        if run.checkpoint:
            config = checkpointing.inherit_settings(config, run.checkpoint)
        if not run.is_finished(config):
            _run_epochs(run, *_start(run, config, group, data))
    run.print_result("train --recipe own-data --data CLASS_FOLDERS")


def _run_epochs(run: TrainingRun, state: Run, steps: int) -> None:
    """Train the remaining epochs, then export and report the final weights."""
    config, group, val, log, meter = state.config, state.group, state.data.val, run.log, None
    samples = steps * config.batch_size * (config.replicas or 1)
    ranking = evaluation.of_trainer(config, state.trainer, with_confidence=True)
    for epoch in run.epochs():
        is_probe = epoch not in plan.gradient_epochs(config)
        with run.progress_bar(samples):
            losses = (
                fit_classifier(state, log)
                if is_probe
                else train_one_epoch(state, epoch, steps, log)
            )
        is_moving = state.trainer.statistics and not is_probe
        if is_moving and run.progress.needs_recalibration(config, steps, config.bn_decay):
            recalibrate(state, epoch)
        scores = {"train": losses}
        if is_probe or (epoch + 1) % config.eval_interval == 0 or epoch + 1 == config.epochs:
            meter = evaluation.evaluate(config, group, ranking(), val, log)
            scores["val"] = meter.scores()
        log.record([epoch], flat(scores))
        run.end_epoch(
            samples, scores, partial(checkpointing.save_checkpoint, state), is_sharded=True
        )
    # With no epoch left, the last checkpoint was there already.
    meter = meter or evaluation.evaluate(config, group, ranking(), val, log)
    if group.is_main:
        _finish(run, state, meter)


def _start(
    run: TrainingRun, config: Config, group: ProcessGroup, data: ImageData
) -> tuple[Run, int]:
    """Build the trainer from the run's checkpoint, from named weights or from scratch.

    Also returns the number of steps in an epoch.
    """
    source, pretrained = None, None
    if config.checkpoint and not run.checkpoint:
        config, source = weight_loader.load(config, group.info)
    elif config.pretrained and not run.checkpoint:
        config, pretrained = weight_loader.load_pretrained(config)
    config = run_folder.with_replicas(config, group.size)
    steps = order.steps_per_epoch(len(data.train), config.batch_size, config.replicas or 1)
    state = Run(
        config, group, data, optimizers.build(config, len(data.classes), steps), run.progress
    )
    if run.checkpoint:
        checkpointing.resume(state, run.checkpoint)
    elif source:
        checkpointing.start_from(state, source)
    elif pretrained:
        hub_weights.load(state.trainer.model, pretrained)
        group.info(f"Starting from {config.pretrained}, with a new classifier")
    run.start(config, exporting.FILES, {"strategies": optimizers.describe(config)})
    run.log.record("PARAMETER", settings.to_dict(config), line="")
    run.log.info(_opening(state))
    return state, steps


def _opening(state: Run) -> str:
    config, data = state.config, state.data
    where = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    return (
        f"Training ResNet-{config.depth} on {where}: {len(data.train)} training and "
        f"{len(data.val)} validation images of {len(data.classes)} classes\n"
        f"{state.group.size} x {state.group.device}, {optimizers.describe(config)}, "
        f"batches of {config.replicas} x {config.batch_size}"
    )


def _finish(run: TrainingRun, state: Run, meter: ClassificationMetrics) -> None:
    exporting.export(state.config, run.last_checkpoint(), run.export_folder)
    run.log.record([], flat({"val": meter.scores()}), "[Finished]")
    sections = {"Curves": report.history_charts(run.progress.history)}
    sections |= class_report.classification_sections(meter, state.data.val, state.data.classes)
    skipped = {"skipped_steps": int(state.trainer.loss_scale.skipped_steps)}
    run.finish(meter.scores(), sections, **skipped if state.trainer.may_overflow else {})
