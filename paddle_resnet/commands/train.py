"""The train command: resume or start, run the epochs, then export and report."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from common import checkpoints
from common.data import datasets, order
from common.images.results import diagnosis
from common.images.results.scoring import ClassificationMetrics
from common.images.splits import ImageData, Split
from common.images.tuning import plan, probe_guard
from common.logging import Log
from common.run import report
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState
from paddle_resnet import APP, PACKAGES, resolve
from paddle_resnet.config import MODELS, Config
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.deploy import exporting, int8, weight_loader
from paddle_resnet.deploy.weight_loader import Weights
from paddle_resnet.distributed import process_group
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import checkpointing, evaluation, probe
from paddle_resnet.engine.epoch import train_one_epoch
from paddle_resnet.engine.meters import for_history, keyed, log_settings
from paddle_resnet.engine.profiler import Profiler
from paddle_resnet.engine.program import Program
from paddle_resnet.modeling.architectures import BN_DECAY


def train(request: Config, group: ProcessGroup) -> None:
    config, data, source = resolve.for_training(request, group)
    if config.budget is not None:
        group.info(plan.describe(config, len(data.train)))
    progress, export_folder = TrainingState(), config.inference_dir
    with TrainingRun(APP, PACKAGES, config, data, group, progress, MODELS, export_folder) as run:
        if not run.is_finished(is_evaluated=config.run_scope != "train_only"):
            _run_epochs(run, *_start(run, config, group, data, source), data)
    run.print_result("train --recipe own-data --data CLASS_FOLDERS")


def _run_epochs(run: TrainingRun, trainer: Program, loader: Loader, data: ImageData) -> None:
    """Train the remaining epochs, then export and report the final weights."""
    config, group, log, quiet = trainer.config, trainer.group, run.log, Log(active=False)
    per_step = config.batch_size * trainer.micro_batches * group.size
    steps = order.steps_per_epoch(len(data.finetune_split), per_step, 1)

    def evaluate(
        log: Log, epoch: int = 0, split: Split = data.val
    ) -> tuple[ClassificationMetrics, dict[str, float]]:
        classify = evaluation.frozen(config, group, trainer.network)
        return evaluation.evaluate(config, group, classify, loader, split, log, epoch)

    save = partial(checkpointing.save_checkpoint, trainer, data, run.progress)
    is_evaluated, meter, scores = config.run_scope != "train_only", None, {}
    for epoch in run.epochs():
        with run.progress_bar(steps, per_step):
            scores = {"train": _train_one_epoch(run, trainer, loader, data, epoch)}
        if first := probe_guard.find_better_probe(
            run, data, config.epochs - 1, lambda s: evaluate(quiet, 0, s)[0]
        ):
            trainer.network.set_state_dict(cast(Any, weight_loader.from_stored(first).weights))
            probe.fit_classifier(trainer, loader, data, epoch, log)
        log.record([epoch], keyed("train", scores["train"]))
        if is_evaluated and (epoch % config.eval_interval == 0 or epoch == config.epochs - 1):
            meter, scores["val"] = evaluate(log, epoch)
        history = {split: for_history(values) for split, values in scores.items()}
        run.end_epoch(steps * per_step, history, save)
    if not scores:  # the last checkpoint was there already, and its epoch is in the log
        last = run.progress.history[-1].items()
        scores = {"train": {k.removeprefix("train."): v for k, v in last if k.startswith("train.")}}
        if is_evaluated:
            meter, scores["val"] = evaluate(quiet)
    for split, values in scores.items():
        log.record([], keyed(split, values))
    if group.is_main:
        _finish(run, trainer, data, meter)


def _train_one_epoch(
    run: TrainingRun, trainer: Program, loader: Loader, data: ImageData, epoch: int
) -> dict[str, float]:
    config, group, train = trainer.config, trainer.group, data.finetune_split
    if epoch not in config.gradient_epochs:
        return probe.fit_classifier(trainer, loader, data, epoch, run.log)
    shape = (len(train), config.batch_size, trainer.micro_batches * group.size)
    steps, balance = order.steps_per_epoch(*shape), train.labels if config.class_balanced else None
    place = (config.seed, epoch, group.rank, group.size)
    samples = partial(order.training_batches, *shape, *place, balance)
    batches = loader.batches(train, samples(run.progress.step))
    save = partial(checkpointing.save_checkpoint, trainer, data, run.progress)
    scores = train_one_epoch(trainer, batches, steps, run.steps, save)
    if trainer.statistics and run.progress.needs_recalibration(config, steps, BN_DECAY):
        trainer.recalibrate(loader.batches(train, samples()))
    return scores


def _start(
    run: TrainingRun, config: Config, group: ProcessGroup, data: ImageData, source: Weights | None
) -> tuple[Program, Loader]:
    """Build the program from the run's checkpoint, from named weights or from scratch."""
    process_group.check_memory(config, group)
    if (profiler := Profiler(group.gpu is not None)).enabled:
        group.info(f"Profiling: each epoch ends at step {profiler.stop}.")
    if run.checkpoint:
        trainer = checkpointing.resume(config, group, run.checkpoint, run.progress)
    else:
        trainer = checkpointing.start(config, group, source, data.classes, run.progress)
    loader = Loader(config, group)
    run.start(exporting.file_names(config), {}, config.model, config.report_file)
    log_settings(run.log, config, run.progress.next_epoch)
    run.log.info(_opening(trainer, loader, data))
    return trainer, loader


def _opening(trainer: Program, loader: Loader, data: ImageData) -> str:
    config, group = trainer.config, trainer.group
    where = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    return (
        f"Training {config.model} on {where}: {len(data.train)} training and "
        f"{len(data.val)} validation images of {len(data.classes)} classes\n"
        f"{group.size} x {group.device_name}, {loader.name} loader, "
        f"batches of {config.replicas} x {config.batch_size}"
    )


def _finish(
    run: TrainingRun, trainer: Program, data: ImageData, meter: ClassificationMetrics | None
) -> None:
    config, source = trainer.config, weight_loader.from_stored(run.last_checkpoint())
    exporting.export(config, source, data.classes, run.export_folder)
    details: dict[str, Any] = {"skipped_steps": trainer.scaler.skipped} if config.amp else {}
    if config.qat and meter:
        names = [config.model + suffix for suffix in (int8.SUFFIX, ".onnx")]
        sizes = {name: (run.export_folder / name).stat().st_size for name in names}
        details |= {"scored_from": names[0], "checkpoint_metrics": meter.scores(), "bytes": sizes}
        meter = _evaluate_int8(trainer, data, run.export_folder)
    sections = {"Curves": report.draw_history(run.progress.history, "top1")}
    diagnosis.finish(run, config, data, meter, sections, **details)


def _evaluate_int8(trainer: Program, data: ImageData, export: Path) -> ClassificationMetrics:
    """Evaluate the file that will be served, on this rank alone: the others have ended."""
    config = replace(trainer.config, amp=False, dali_output_fp16=False)
    alone = ProcessGroup(gpu=trainer.group.gpu)
    source = weight_loader.from_stored(checkpoints.verify(export, APP))
    classify, loader = evaluation.open_classifier(config, alone, source), Loader(config, alone)
    return evaluation.evaluate(config, alone, classify, loader, data.val, Log(active=False))[0]
