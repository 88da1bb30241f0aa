"""The train command: resume or start, run the epochs, then export and report."""

from functools import partial

from common import settings
from common.checkpoints import Checkpoint
from common.data import datasets, order
from common.images.results import diagnosis
from common.images.results.scoring import ClassificationMetrics
from common.images.splits import ImageData, Split
from common.images.tuning import plan, probe_guard
from common.metrics import flatten_scores
from common.run import report
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState
from tensorflow_epl_resnet import APP, PACKAGES, resolve
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import exporting, hub_weights
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import checkpointing, evaluation, optimizers
from tensorflow_epl_resnet.engine.checkpointing import Run
from tensorflow_epl_resnet.engine.epoch import fit_classifier, recalibrate, train_one_epoch


def train(request: Config, group: ProcessGroup) -> None:
    config, data, start = resolve.for_training(request, group)
    if config.budget is not None:
        group.info(plan.describe(config, len(data.train)))
    with TrainingRun(APP, PACKAGES, config, data, group, TrainingState()) as run:
        if not run.is_finished():
            _run_epochs(run, *_start(run, config, group, data, start))
    run.print_result("train --recipe own-data --data CLASS_FOLDERS")


def _run_epochs(run: TrainingRun, state: Run, steps: int) -> None:
    """Train the remaining epochs, then export and report the final weights."""
    config, group, val, log, meter = state.config, state.group, state.data.val, run.log, None
    per_step = config.batch_size * (config.replicas or 1)
    ranking = evaluation.of_trainer(config, state.trainer, with_confidence=True)

    def evaluate(split: Split) -> ClassificationMetrics:
        return evaluation.evaluate(config, group, ranking(), split, log)

    for epoch in run.epochs():
        is_probe = epoch not in config.gradient_epochs
        if not is_probe:
            with run.progress_bar(steps, per_step):
                scores = {"train": train_one_epoch(state, steps, run.steps)}
        with state.trainer.whole_model():
            if is_probe:
                with run.progress_bar(steps, per_step):
                    scores = {"train": fit_classifier(state, epoch, log)}
            is_moving = state.trainer.model.statistics() and not is_probe
            if is_moving and run.progress.needs_recalibration(config, steps, config.bn_decay):
                recalibrate(state, epoch)
            if first := probe_guard.find_better_probe(run, state.data, config.epochs - 1, evaluate):
                checkpointing.load_weights(state, first, with_classifier=False)
                fit_classifier(state, epoch, log)
            if is_probe or (epoch + 1) % config.eval_interval == 0 or epoch + 1 == config.epochs:
                meter = evaluate(val)
                scores["val"] = meter.scores()
        log.record([epoch], flatten_scores(scores))
        save = partial(checkpointing.save_checkpoint, state)
        run.end_epoch(steps * per_step, scores, save, is_sharded=True)
    with state.trainer.whole_model():  # with no epoch left, nothing has been evaluated yet
        meter = meter or evaluate(val)
    if group.is_main:
        _finish(run, state, meter)


def _start(
    run: TrainingRun, config: Config, group: ProcessGroup, data: ImageData, start: resolve.Start
) -> tuple[Run, int]:
    """Build the trainer from the run's checkpoint, from named weights or from scratch.

    Also returns the number of steps in an epoch.
    """
    steps = order.steps_per_epoch(len(data.finetune_split), config.batch_size, config.replicas or 1)
    state = Run(
        config, group, data, optimizers.build(config, len(data.classes), steps), run.progress
    )
    if run.checkpoint:
        checkpointing.resume(state, run.checkpoint)
    elif isinstance(start, Checkpoint):
        with state.trainer.whole_model():
            checkpointing.start_from(state, start)
    elif start:
        with state.trainer.whole_model():
            hub_weights.load(state.trainer.model, start)
        group.info(f"Starting from {config.pretrained}, with a new classifier")
    run.start(exporting.FILES, {"strategies": optimizers.describe(config)})
    run.log.record("PARAMETER", settings.to_dict(config), line="")
    run.log.info(_opening(state))
    return state, steps


def _opening(state: Run) -> str:
    config, data = state.config, state.data
    where = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    return (
        f"Training {config.model} on {where}: {len(data.train)} training and "
        f"{len(data.val)} validation images of {len(data.classes)} classes\n"
        f"{state.group.size} x {state.group.device}, {optimizers.describe(config)}, "
        f"batches of {config.replicas} x {config.batch_size}"
    )


def _finish(run: TrainingRun, state: Run, meter: ClassificationMetrics) -> None:
    exporting.export(state.config, run.last_checkpoint(), run.export_folder)
    run.log.record([], flatten_scores({"val": meter.scores()}), "[Finished]")
    sections = {"Curves": report.draw_history(run.progress.history, "top1")}
    skipped = {"skipped_steps": int(state.trainer.loss_scale.skipped_steps)}
    details = skipped if state.trainer.may_overflow else {}
    diagnosis.finish(run, state.config, state.data, meter, sections, **details)
