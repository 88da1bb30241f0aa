"""Either stage as a run: resume or start, run the epochs, then export and report."""

from dataclasses import replace
from functools import partial

from common import settings
from common.data import datasets
from common.images.results import diagnosis
from common.images.splits import ImageData, Split
from common.images.tuning import probe_guard
from common.run import report, summaries
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState
from pytorch_fixres_npu import APP, PACKAGES, resolve
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import cache, sampler
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.deploy import exporting, weight_loader
from pytorch_fixres_npu.deploy.weight_loader import Weights
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import checkpointing, evaluation, planning, probe, suspects
from pytorch_fixres_npu.engine.checkpointing import CHECKPOINTS, LATEST, State
from pytorch_fixres_npu.engine.epoch import train_one_epoch
from pytorch_fixres_npu.engine.scores import Meter, lead_name, lead_of_validation
from pytorch_fixres_npu.engine.trainer import BN_DECAY


def train(request: Config, group: ProcessGroup, is_last_stage: bool = True) -> float:
    """Train one stage, and return its validation top-1."""
    progress = TrainingState()
    config, data, source = resolve.for_training(request, group)
    if config.budget is not None:
        group.info(planning.describe(config, len(data.train)))
    with TrainingRun(APP, PACKAGES, config, data, group, progress, (CHECKPOINTS, LATEST)) as run:
        if run.checkpoint:
            checkpointing.check_precision(config, group, run.checkpoint)
        if run.is_finished():
            top1 = float(run.summary.metrics["top1"])
        else:
            state = _start(run, config, group, data, source)
            top1 = _finish(run, state, _run_epochs(run, state))
    sizes = run.summary.stored.get("sizes") if group.is_main else None
    sweep = evaluation.describe_sweep(sizes) + "\n" if sizes else ""
    if (table := run.out / suspects.FILE).exists() and config.calibrate:
        sweep += f"Training labels to check: {summaries.shorten_path(table)}\n"
    if is_last_stage:
        run.print_result("train --recipe own-data --data CLASS_FOLDERS", before=sweep)
    else:
        run.print_result("", before=sweep, after="\n")
    run.log.info_on_pipe(f"Validation accuracy: {top1}")
    return top1


def _run_epochs(run: TrainingRun, state: State) -> Meter:
    """Train the remaining epochs, and return the validation results of the final weights."""
    trainer, data, log, meter = state.engine, state.data, run.log, None
    config, group = trainer.config, trainer.group
    decoded = cache.open_cache(config, data.finetune_split) if config.cache else None
    loader, val = (
        Loader(config, group, data.finetune_split, decoded),
        Loader(config, group, data.val),
    )
    evaluate = partial(evaluation.evaluate, config, group, trainer.network, val, log)
    steps = sampler.steps(config, len(data.finetune_split))
    per_step = config.batch_size * trainer.micro_batches * group.size
    if config.is_finetune and not run.checkpoint:
        state.top1_before = evaluate()[1]["top1"]
        log.info(f"Accuracy before fine-tuning : {state.top1_before}")
    for epoch in run.epochs():
        log.info_on_pipe(f"Start epoch {epoch}")
        with run.progress_bar(steps, per_step):
            scores = {"train": _train_one_epoch(run, state, loader, epoch)}
        is_probe_restored = _keep_the_better(run, state, epoch, scores["train"].get("check_score"))
        if epoch + 1 == config.epochs and config.gradient_epochs and not is_probe_restored:
            state.suspects = None
        values = {f"train.{name}": value for name, value in scores["train"].items()}
        log.record([epoch], values, f"\nEpoch {epoch}: {values['train.ips']:.1f} fps\n")
        is_due = (epoch + 1) % config.eval_interval == 0 or epoch + 1 == config.epochs
        if is_due or not (epoch in config.gradient_epochs or config.calibrate):
            meter, scores["val"] = evaluate()
            evaluation.log_scores(log, [epoch], scores["val"], len(data.val))
            log.info_on_pipe(f"accuracy val epoch {epoch} acc= {scores['val']['top1']}")
        run.end_epoch(steps * per_step, scores, partial(checkpointing.save_checkpoint, state))
    meter = meter or evaluate()[0]  # with no epoch left, the last checkpoint was there already
    log.record([], {f"val.{name}": value for name, value in meter.scores().items()}, line="")
    return meter


def _train_one_epoch(
    run: TrainingRun, state: State, loader: Loader, epoch: int
) -> dict[str, float]:
    trainer, train = state.engine, state.data.finetune_split
    config, group = trainer.config, trainer.group
    if epoch not in (epochs := config.gradient_epochs):
        return probe.fit_classifier(state, epoch, run.log)
    steps, place = sampler.steps(config, len(train)), (group.rank, group.size)
    order = partial(sampler.batches, config, len(train), epoch, *place, train.labels)
    batches, save = loader.batches(order(run.progress.step)), checkpointing.save_checkpoint
    scores = train_one_epoch(trainer, batches, steps, run.steps, partial(save, state))
    until_now = replace(config, epochs=epochs.stop)
    if run.progress.needs_recalibration(until_now, steps, BN_DECAY, is_frozen=config.is_finetune):
        trainer.recalibrate(loader.batches(order()))
    return scores


def _keep_the_better(run: TrainingRun, state: State, epoch: int, tuned: float | None) -> bool:
    """Go back to the linear probe if fine-tuning did worse, and return whether it did."""
    trainer, config, group = state.engine, state.engine.config, state.engine.group

    def evaluate(split: Split) -> Meter:
        loader = Loader(config, group, split)
        return evaluation.evaluate(config, group, trainer.network, loader, run.log)[0]

    if not (config.keep_probe and config.fit_classifier):
        return False
    last, score = config.gradient_epochs.stop - 1, "top1"
    if config.calibrate:  # its classifier is final only after the last fit
        last, score = config.epochs - 1, lead_name(config)
    if first := probe_guard.find_better_probe(run, state.data, last, evaluate, score, tuned):
        trainer.network.load_state_dict(weight_loader.from_stored(first).weights)
        if epoch + 1 == config.epochs:
            probe.fit_classifier(state, epoch, run.log)
    return first is not None


def _start(
    run: TrainingRun, config: Config, group: ProcessGroup, data: ImageData, source: Weights | None
) -> State:
    """Build the trainer from the run's checkpoint, from named weights or from scratch."""
    if run.checkpoint:
        state = checkpointing.resume(config, group, data, run.checkpoint, run.progress)
    else:
        state = checkpointing.start(config, group, data, source, run.progress)
    details = {"input_size": config.image_size, "precision": group.device.precision(config)}
    if config.calibrate and group.is_main and not run.checkpoint:
        suspects.check_place(run.out)  # a run that resumes writes beside an edited table
    run.start(exporting.FILES, details, log_file=config.report_file)
    run.log.record("PARAMETER", settings.to_dict(config), line="")
    run.log.info(_opening(state))
    return state


def _opening(state: State) -> str:
    config, group, data = state.engine.config, state.engine.group, state.data
    where = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    return (
        f"{'Fine-tuning' if config.is_finetune else 'Training'} {config.model} at "
        f"{config.image_size} px on {where}: {len(data.train)} training and {len(data.val)} "
        f"validation images of {len(data.classes)} classes\n{group.size} x {group.device.name}, "
        f"{group.device.precision(config)}, batches of {config.replicas} x {config.batch_size}"
    )


def _finish(run: TrainingRun, state: State, meter: Meter) -> float:
    """Evaluate at the other test sizes, export and report. Returns the top-1."""
    trainer, data, known = state.engine, state.data, {"top1": meter.scores()["top1"]}
    config, group = trainer.config, trainer.group
    if state.top1_before is not None:
        known["top1_before"] = state.top1_before
    sizes = [*config.sizes, *filter(None, [state.trained_at])]
    sweep = evaluation.sweep(config, group, trainer.network, data.val, state.before, sizes, known)
    if group.is_main:
        last = run.last_checkpoint()
        checkpointing.link(run.out, last)
        exporting.export(config, weight_loader.from_stored(last), data.classes, run.export_folder)
        sections = evaluation.sweep_section(sweep)
        lead = lead_of_validation(config, data.val)
        sections["Curves"] = report.draw_history(run.progress.history, lead, "top1")
        skipped = {"skipped_steps": trainer.skipped} if trainer.scaler.is_enabled() else {}
        if config.calibrate and config.fit_classifier:
            if state.suspects is None:
                run.log.info(suspects.WITHHELD)
            else:
                sections |= suspects.publish(run.out, data.train, state.suspects)
        if config.multi_label:
            thresholds = state.confidence and state.confidence.label_thresholds
            sections |= meter.sections(data.val, data.classes, thresholds)
            run.finish(meter.scores(), sections, sizes=sweep, **skipped)
        else:
            diagnosis.finish(run, config, data, meter, sections, sizes=sweep, **skipped)
    return known["top1"]
