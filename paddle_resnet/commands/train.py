"""The train command: resume or start, run the epochs, then export and report.

With --fit-classifier, epoch 0 is a linear probe: it fits the classifier and nothing else. The other
epochs, `config.gradient_epochs`, use the optimiser on `data.finetune_split`, which is the training
images less any that are held out to compare the result with the probe's.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, cast

from common import checkpoints
from common.data import datasets, order
from common.images.results import diagnosis
from common.images.results.scoring import ClassificationMetrics
from common.images.splits import ImageData, Split
from common.images.tuning import plan, probe_guard
from common.logging import SUMMARY_STEP, Log
from common.run import report
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState
from paddle_resnet import APP, PACKAGES, resolve
from paddle_resnet.config import MODELS, Config
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.deploy import exporting, int8, weight_loader
from paddle_resnet.deploy.records import AmpSummary, Int8Summary
from paddle_resnet.deploy.weight_loader import WeightSource
from paddle_resnet.distributed import process_group
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import checkpointing, evaluation, probe, step_check
from paddle_resnet.engine.epoch import train_one_epoch
from paddle_resnet.engine.meters import drop_epoch_time, format_for_log, log_settings
from paddle_resnet.engine.profiler import Profiler
from paddle_resnet.engine.program import Trainer
from paddle_resnet.modeling.architectures import BN_DECAY

_REAL_DATA_COMMAND = "train --recipe own-data --data CLASS_FOLDERS"  # suggested after the demo


def train(request: Config, group: ProcessGroup) -> None:
    """Train the run that the command line asks for, unless it has already finished."""
    config, data, source = resolve.resolve_training(request, group)
    is_planned = config.budget is not None  # --budget plans the settings from the data
    if is_planned:
        group.info(plan.describe(config, len(data.train)))
    progress = TrainingState()
    export_folder = config.inference_dir
    with TrainingRun(APP, PACKAGES, config, data, group, progress, MODELS, export_folder) as run:
        if not run.is_finished(is_evaluated=config.is_evaluated):
            trainer = _create_trainer(run, config, group, data, source)
            loader = Loader(config, group)
            _open_run(run, trainer, loader, data)
            _check_backend(run, trainer, loader, data)
            val_meter = _run_epochs(run, trainer, loader, data)
            if group.is_main:
                _export_and_report(run, trainer, data, val_meter)
    run.print_result(_REAL_DATA_COMMAND)


def _create_trainer(
    run: TrainingRun,
    config: Config,
    group: ProcessGroup,
    data: ImageData,
    source: WeightSource | None,
) -> Trainer:
    """Build the trainer from the run's checkpoint, from named weights or from scratch."""
    process_group.check_memory(config, group)
    profiler = Profiler(on_gpu=group.has_gpu)
    if profiler.is_enabled:
        group.info(f"Profiling: each epoch ends at step {profiler.stop_step}.")
    if run.checkpoint:
        return checkpointing.resume(config, group, run.checkpoint, run.progress)
    return checkpointing.start(config, group, source, data.classes, run.progress)


def _open_run(run: TrainingRun, trainer: Trainer, loader: Loader, data: ImageData) -> None:
    """Set up the run's folder and log, and say what is about to be trained."""
    config = trainer.config
    run.start(
        export_files=exporting.list_file_names(config),
        details={},  # this app adds nothing to the summary at the start
        checkpoint_folder=config.model,  # named after the model, as in NVIDIA's reference
        log_file=config.report_file,
    )
    log_settings(run.log, config, run.progress.next_epoch)
    data_name = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    run.log.info(
        f"Training {config.model} on {data_name}: {len(data.train)} training and "
        f"{len(data.val)} validation images of {len(data.classes)} classes\n"
        f"{trainer.group.size} x {trainer.group.device_name}, {loader.name} loader, "
        f"{trainer.backend} back end, batches of {config.replicas} x {config.batch_size}"
    )


def _check_backend(run: TrainingRun, trainer: Trainer, loader: Loader, data: ImageData) -> None:
    """Compare a fused or compiled step with the eager one, if the run has steps left to take."""
    config = trainer.config
    group = trainer.group
    has_steps_left = any(epoch >= run.progress.next_epoch for epoch in config.gradient_epochs)
    if not (has_steps_left and step_check.is_needed(trainer)):
        return
    split = data.finetune_split
    sample_lists = order.draw_training_batches(
        len(split),
        config.batch_size,
        replicas=group.size,
        seed=config.seed,
        epoch=0,
        rank=group.rank,
        world=group.size,
    )
    (batch,) = loader.load_batches(split, [next(sample_lists)])
    step_check.require_agreement(trainer, batch)
    run.log.info(f"The {trainer.backend} back end agrees with the eager step on one batch.")


def _run_epochs(
    run: TrainingRun, trainer: Trainer, loader: Loader, data: ImageData
) -> ClassificationMetrics | None:
    """Train, evaluate and save the remaining epochs. Return the last validation results, if any."""
    config = trainer.config
    steps_per_epoch = _count_steps_per_epoch(trainer, data)
    save = partial(checkpointing.save_checkpoint, trainer, data, run.progress)
    val_meter = None
    scores: dict[str, dict[str, float]] = {}  # the latest epoch's, by split
    for epoch in run.epochs():
        with run.show_progress(steps_per_epoch, trainer.images_per_step):
            if epoch in config.gradient_epochs:
                scores = {"train": _train_with_gradients(run, trainer, loader, data, epoch)}
            else:
                scores = {"train": probe.fit_classifier(trainer, loader, data, epoch, run.log)}
        _return_to_probe_if_better(run, trainer, loader, data, epoch)
        # A record's first argument is its position in the run: [epoch], or [epoch, step].
        run.log.record([epoch], format_for_log("train", scores["train"]))

        is_last_epoch = epoch == config.epochs - 1
        if config.is_evaluated and (epoch % config.eval_interval == 0 or is_last_epoch):
            val_meter, scores["val"] = _evaluate(trainer, loader, data.val, run.log, epoch)
        history = {split: drop_epoch_time(values) for split, values in scores.items()}
        # Adds the scores to the run's history, and calls `save` for a checkpoint.
        run.end_epoch(steps_per_epoch * trainer.images_per_step, history, save)

    if not scores:  # no epoch was left: the run had stopped after its last checkpoint
        scores["train"] = _get_last_training_scores(run.progress)
        if config.is_evaluated:
            val_meter, scores["val"] = _evaluate(trainer, loader, data.val, Log(active=False))
    for split, values in scores.items():
        run.log.record(SUMMARY_STEP, format_for_log(split, values))
    return val_meter


def _count_steps_per_epoch(trainer: Trainer, data: ImageData) -> int:
    # `images_per_step` already counts the batches of all replicas.
    return order.count_steps_per_epoch(
        len(data.finetune_split), trainer.images_per_step, replicas=1
    )


def _get_last_training_scores(progress: TrainingState) -> dict[str, float]:
    """Return the training scores of the last finished epoch, from the run's history."""
    return {
        name.removeprefix("train."): value
        for name, value in progress.history[-1].items()
        if name.startswith("train.")
    }


def _train_with_gradients(
    run: TrainingRun, trainer: Trainer, loader: Loader, data: ImageData, epoch: int
) -> dict[str, float]:
    """Train one epoch with the optimiser, from the run's present step, and return its scores."""
    config = trainer.config
    split = data.finetune_split
    draw_samples = partial(
        order.draw_training_batches,
        len(split),
        config.batch_size,
        trainer.batches_per_step * trainer.group.size,  # the batches of a step, on all ranks
        config.seed,
        epoch,
        trainer.group.rank,
        trainer.group.size,
        split.labels if config.class_balanced else None,  # to draw each class equally often
    )
    steps_per_epoch = _count_steps_per_epoch(trainer, data)
    # `draw_samples` takes the step to begin at, which is not 0 if the run resumes in the epoch.
    batches = loader.load_batches(split, draw_samples(run.progress.step))
    save = partial(checkpointing.save_checkpoint, trainer, data, run.progress)
    scores = train_one_epoch(trainer, batches, steps_per_epoch, run.steps, save)

    # After few steps, BN's running statistics still lag behind the weights.
    has_statistics = bool(trainer.trained_statistics)
    if has_statistics and run.progress.needs_recalibration(config, steps_per_epoch, BN_DECAY):
        trainer.recalibrate_bn(loader.load_batches(split, draw_samples()))
    return scores


def _return_to_probe_if_better(
    run: TrainingRun, trainer: Trainer, loader: Loader, data: ImageData, epoch: int
) -> None:
    """After the last epoch, undo a fine-tuning that scores worse than epoch 0's linear probe.

    The network gets the weights of the probe's checkpoint, and the classifier is fitted anew.
    """

    def score(split: Split) -> ClassificationMetrics:
        meter, _ = _evaluate(trainer, loader, split, Log(active=False))
        return meter

    last_epoch = trainer.config.epochs - 1
    # This is None before the last epoch, and if the fine-tuning is no worse.
    probe_checkpoint = probe_guard.find_better_probe(run, data, last_epoch, score)
    if probe_checkpoint:
        weights = weight_loader.read_stored(probe_checkpoint).weights
        trainer.network.set_state_dict(cast(Any, weights))
        probe.fit_classifier(trainer, loader, data, epoch, run.log)


def _evaluate(
    trainer: Trainer, loader: Loader, split: Split, log: Log, epoch: int = 0
) -> tuple[ClassificationMetrics, dict[str, float]]:
    """Return each image's result with the present weights, and the scores."""
    classify = evaluation.create_classifier(trainer.config, trainer.group, trainer.network)
    return evaluation.evaluate(trainer.config, trainer.group, classify, loader, split, log, epoch)


def _export_and_report(
    run: TrainingRun, trainer: Trainer, data: ImageData, val_meter: ClassificationMetrics | None
) -> None:
    """Export the last checkpoint, and write the summary and the report.

    `val_meter` has each validation image's result, or is None if the run does not evaluate. With
    --qat the scores are those of the exported INT8 file, since that is what will be served.
    """
    config = trainer.config
    source = weight_loader.read_stored(run.last_checkpoint())
    exporting.export(config, source, data.classes, run.export_folder)

    details: dict[str, Any] = {}
    if config.amp:
        details |= asdict(AmpSummary(trainer.scaler.skipped_steps))
    if config.qat and val_meter:
        int8_name = config.model + int8.SUFFIX
        float_name = f"{config.model}.onnx"
        sizes = {
            name: (run.export_folder / name).stat().st_size for name in (int8_name, float_name)
        }
        details |= asdict(Int8Summary(int8_name, val_meter.scores(), sizes))
        val_meter = _evaluate_int8_file(trainer, data, run.export_folder)
    sections = {"Curves": report.draw_history(run.progress.history, "top1")}
    # Writes the report with these `sections`, and the summary with the further keys `details`.
    diagnosis.finish(run, config, data, val_meter, sections, **details)


def _evaluate_int8_file(trainer: Trainer, data: ImageData, export: Path) -> ClassificationMetrics:
    """Evaluate the export on this rank alone, since the other ranks have ended."""
    config = resolve.resolve_export_scoring(trainer.config)
    group = ProcessGroup(gpu=trainer.group.gpu)
    source = weight_loader.read_stored(checkpoints.verify(export, APP))
    classify = evaluation.open_classifier(config, group, source)
    loader = Loader(config, group)
    meter, _ = evaluation.evaluate(config, group, classify, loader, data.val, Log(active=False))
    return meter
