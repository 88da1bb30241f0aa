"""The train command: resume or start, run the epochs, then export and report.

With --fit-classifier, the first epoch is a linear probe: it fits the classifier and nothing else.

`requested` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from dataclasses import asdict
from functools import partial

from common import settings
from common.checkpoints import Checkpoint
from common.data import datasets
from common.images.results import diagnosis
from common.images.results.scoring import ClassificationMetrics
from common.images.splits import ImageData
from common.images.tuning import plan, probe_guard
from common.logging import SUMMARY_STEP
from common.metrics import flatten_scores
from common.run import report
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState
from tensorflow_epl_resnet import APP, PACKAGES, resolve
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import exporting, torchvision_weights
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import checkpointing, probing, strategies
from tensorflow_epl_resnet.engine.epoch import recalibrate_statistics, train_one_epoch
from tensorflow_epl_resnet.engine.evaluation import TrainerEvaluator
from tensorflow_epl_resnet.engine.summary_part import OverflowPart, StrategiesPart
from tensorflow_epl_resnet.engine.training import Training, count_steps_per_epoch

_REAL_DATA_COMMAND = "train --recipe own-data --data CLASS_FOLDERS"  # suggested after the demo


def train(requested: Config, group: ProcessGroup) -> None:
    """Settle the settings, start or resume the run in --out, and train it to its end."""
    config, data, initial_weights = resolve.resolve_training(
        requested, group, probing.make_extractor_from_weights
    )
    is_planned = config.budget is not None  # --budget plans the settings from the data
    if is_planned:
        group.info(plan.describe(config, len(data.train)))
    with TrainingRun(APP, PACKAGES, config, data, group, TrainingState()) as run:
        if not run.is_finished():
            training = _start_training(run, config, group, data, initial_weights)
            final_metrics = _run_epochs(run, training)
            if group.is_main:
                _export_and_report(run, training, final_metrics)
    run.print_result(_REAL_DATA_COMMAND)


def _start_training(
    run: TrainingRun,
    config: Config,
    group: ProcessGroup,
    data: ImageData,
    initial_weights: resolve.InitialWeights,
) -> Training:
    """Build the trainer, give it the run's checkpoint or any initial weights, and open the log."""
    steps_per_epoch = count_steps_per_epoch(config, data)
    trainer = strategies.build_trainer(config, len(data.classes), steps_per_epoch)
    training = Training(config, group, data, trainer, run.progress)
    if run.checkpoint:
        checkpointing.resume(training, run.checkpoint)
    elif isinstance(initial_weights, Checkpoint):
        with trainer.whole_model():
            checkpointing.start_from(training, initial_weights)
    elif initial_weights:  # torchvision's tensors, from --pretrained
        with trainer.whole_model():
            torchvision_weights.load(trainer.model, initial_weights)
        group.info(f"Starting from {config.pretrained}, with a new classifier")

    switches = strategies.describe(config)
    # Takes the names of the export's files, and further keys for the summary.
    run.start(exporting.FILES, asdict(StrategiesPart(switches)))
    # The settings go into the log file, and the empty `line` prints nothing.
    run.log.record("PARAMETER", settings.to_dict(config), line="")
    data_name = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    run.log.info(
        f"Training {config.model} on {data_name}: {len(data.train)} training and "
        f"{len(data.val)} validation images of {len(data.classes)} classes\n"
        f"{group.size} x {group.device}, {switches}, "
        f"batches of {config.replicas} x {config.batch_size}"
    )
    return training


def _run_epochs(run: TrainingRun, training: Training) -> ClassificationMetrics:
    """Train, validate and save the remaining epochs. Return the final weights' metrics.

    In a pipeline each worker holds only its own stage's weights, so whatever needs the whole
    network runs inside `trainer.whole_model()`.
    """
    config = training.config
    trainer = training.trainer
    steps_per_epoch = count_steps_per_epoch(config, training.data)
    samples_per_epoch = steps_per_epoch * config.global_batch_size
    evaluator = TrainerEvaluator(config, training.group, trainer, run.log)
    save_checkpoint = partial(checkpointing.save_checkpoint, training)

    metrics = None
    for epoch in run.epochs():
        is_probe = epoch not in config.gradient_epochs
        with run.show_progress(steps_per_epoch, config.global_batch_size):
            if is_probe:
                with trainer.whole_model():
                    train_scores = probing.fit_classifier(training, epoch, run.log)
            else:
                train_scores = train_one_epoch(training, steps_per_epoch, run.steps)
        scores = {"train": train_scores}

        # Only the probe and the last epoch need the whole network for more than their scores.
        is_last = epoch + 1 == config.epochs
        if is_probe or is_last or (epoch + 1) % config.eval_interval == 0:
            with trainer.whole_model():
                if not is_probe and _needs_recalibration(training, steps_per_epoch):
                    recalibrate_statistics(training, epoch)
                _return_to_probe_if_better(run, training, evaluator, epoch)
                metrics = evaluator.evaluate(training.data.val)
            scores["val"] = metrics.scores()
        run.log.record([epoch], flatten_scores(scores))
        # A sharded checkpoint is written by all workers together, each with its own variables.
        run.end_epoch(samples_per_epoch, scores, save_checkpoint, is_sharded=True)

    if metrics is None:  # the run resumed with no epoch left
        with trainer.whole_model():
            metrics = evaluator.evaluate(training.data.val)
    return metrics


def _needs_recalibration(training: Training, steps_per_epoch: int) -> bool:
    """Tell whether batch normalisation's statistics are to be measured anew after this epoch."""
    config = training.config
    if not training.trainer.model.list_moving_statistics():  # all are frozen
        return False
    return training.progress.needs_recalibration(config, steps_per_epoch, config.bn_decay)


def _return_to_probe_if_better(
    run: TrainingRun, training: Training, evaluator: TrainerEvaluator, epoch: int
) -> None:
    """Undo the fine-tuning if it has ended worse than the linear probe, as --keep-probe asks.

    The backbone gets the weights of the probe's checkpoint, and the classifier is fitted anew.
    """
    last_epoch = training.config.epochs - 1
    # The probe's checkpoint. It is None before the last epoch, and if the fine-tuning is no worse.
    probe = probe_guard.find_better_probe(run, training.data, last_epoch, evaluator.evaluate)
    if probe:
        checkpointing.load_weights(training, probe, with_classifier=False)
        probing.fit_classifier(training, epoch, run.log)


def _export_and_report(
    run: TrainingRun, training: Training, metrics: ClassificationMetrics
) -> None:
    """Export the last checkpoint, and write the summary and the report with the final `metrics`."""
    exporting.export(training.config, run.last_checkpoint(), run.export_folder)
    run.log.record(SUMMARY_STEP, flatten_scores({"val": metrics.scores()}), "[Finished]")
    sections = {"Curves": report.draw_history(run.progress.history, "top1")}
    details = {}
    if training.trainer.may_overflow:  # under AMP or with float16 transfer, steps may be skipped
        details = asdict(OverflowPart(int(training.trainer.loss_scale.skipped_steps)))
    # Writes the report with these `sections`, and the summary with the further keys `details`.
    diagnosis.finish(run, training.config, training.data, metrics, sections, **details)
