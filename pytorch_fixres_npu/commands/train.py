"""The train and finetune commands: resume or start, run the epochs, then export and report.

A *probe* is an epoch that fits only the classifier, or the *heads* that sit on the backbone, to
fixed features. *Suspects* are training images whose labels are probably wrong.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from common import settings
from common.data import datasets
from common.images.results import diagnosis
from common.images.splits import ImageData, Split
from common.images.tuning import probe_guard
from common.logging import SUMMARY_STEP, Log
from common.run import report, summaries
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState
from pytorch_fixres_npu import APP, PACKAGES, resolve
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import sampler, training_input
from pytorch_fixres_npu.dataloading.batches import Batch
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.deploy import exporting, weight_loader
from pytorch_fixres_npu.deploy.stored_parts import SummaryPart, Sweep
from pytorch_fixres_npu.deploy.weight_loader import Weights
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import (
    checkpointing,
    evaluation,
    overlays,
    planning,
    probe,
    report_sections,
    size_sweep,
    suspects,
    target_recall,
    temperature,
)
from pytorch_fixres_npu.engine.assessment import Assessment
from pytorch_fixres_npu.engine.checkpointing import CHECKPOINTS, LATEST, State
from pytorch_fixres_npu.engine.epoch import train_one_epoch
from pytorch_fixres_npu.engine.scores import Meter, name_lead_score, name_validation_lead
from pytorch_fixres_npu.engine.trainer import BN_DECAY

_REAL_DATA_COMMAND = "train --recipe own-data --data CLASS_FOLDERS"  # suggested after the demo


def train(request: Config, group: ProcessGroup, *, is_last_stage: bool = True) -> float:
    """Train or resume the run in --out, print its result, and return its validation top-1.

    A command may have several runs as its stages, as the demo trains and then fine-tunes. Only the
    last stage's result comes with a hint on what to try next.
    """
    progress = TrainingState()
    config, data, source, plan = resolve.resolve_training(request, group)
    is_planned = config.budget is not None  # --budget has the settings chosen from the data
    if is_planned:
        group.info(planning.describe(config, len(data.train)))
    # `finetune_split` is the training split without any images that are kept out for calibration.
    loader_kind = training_input.choose(config, group, data.finetune_split)
    # The last argument has the names that this app writes in the run's folder.
    with TrainingRun(APP, PACKAGES, config, data, group, progress, (CHECKPOINTS, LATEST)) as run:
        if run.checkpoint:
            checkpointing.check_precision(config, group, run.checkpoint)
        if run.is_finished():
            top1 = float(run.summary.metrics["top1"])
        else:
            state = _start(run, config, group, data, source)
            run.log.info(_describe_training(config, group, data, loader_kind))
            if is_planned and not run.checkpoint:
                state.plan = [*plan.reasons, planning.describe(config, len(data.train))]
                state.trial = plan.take_trial()  # the features and heads that planning tried
            meter = _run_epochs(run, state, loader_kind)
            top1 = _finish(run, state, meter)
    findings = _describe_findings(run, config) if group.is_main else ""
    if is_last_stage:
        # After a run on the generated sample, it suggests this command. An empty one is not shown.
        run.print_result(_REAL_DATA_COMMAND, before=findings)
    else:
        run.print_result(real_data="", before=findings, after="\n")
    # The line of the original FixRes code, printed only when the output is no terminal.
    run.log.info_on_pipe(f"Validation accuracy: {top1}")
    return top1


def _describe_findings(run: TrainingRun, config: Config) -> str:
    """Return the lines above a run's result: top-1 by size, target recalls and the suspects."""
    text = ""
    if sweep := run.summary.read_part(SummaryPart).sizes:
        text += size_sweep.describe(sweep) + "\n"
    text += target_recall.describe(run.summary.read_part(target_recall.OutcomesPart).target_recall)
    suspects_file = run.out / suspects.FILE
    if config.calibrate and suspects_file.exists():
        text += f"Training labels to check: {summaries.shorten_path(suspects_file)}\n"
    return text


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
        # Refuse now if the table of suspects would replace a file of the user's. A run that resumes
        # is not refused, since it writes beside an edited table.
        suspects.check_place(run.out)
    run.start(exporting.FILES, details, log_file=config.report_file)
    run.log.record("PARAMETER", settings.to_dict(config), line="")  # to the log file alone
    return state


def _describe_training(
    config: Config, group: ProcessGroup, data: ImageData, loader_kind: str
) -> str:
    """Return the log's first lines: the network and the data, then the devices and the batch."""
    activity = "Fine-tuning" if config.is_finetune else "Training"
    where = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    cropping = (
        f", {training_input.DESCRIPTIONS[loader_kind]}" if group.device.kind == "cuda" else ""
    )
    return (
        f"{activity} {config.model} at {config.image_size} px on {where}: {len(data.train)} "
        f"training and {len(data.val)} validation images of {len(data.classes)} classes\n"
        f"{group.size} x {group.device.name}, {group.device.precision(config)}, "
        f"batches of {config.replicas} x {config.batch_size}{cropping}"
    )


def _run_epochs(run: TrainingRun, state: State, loader_kind: str) -> Meter:
    """Train the remaining epochs, and return the validation results of the final weights.

    `loader_kind` is --loader, with auto decided.
    """
    trainer = state.trainer
    config = trainer.config
    data = state.data
    log = run.log
    train_loader = training_input.open_loader(
        config, trainer.group, data.finetune_split, loader_kind
    )
    val_loader = Loader(config, trainer.group, data.val)
    validate = partial(_validate, state, val_loader, log)
    step_count = sampler.count_steps(config, len(data.finetune_split))
    save_checkpoint = partial(checkpointing.save_checkpoint, state)

    if config.is_finetune and not run.checkpoint:
        state.top1_before = validate().scores["top1"]
        log.info(f"Accuracy before fine-tuning : {state.top1_before}")
    meter = None
    for epoch in run.epochs():
        log.info_on_pipe(f"Start epoch {epoch}")
        with run.show_progress(step_count, trainer.images_per_step):
            if epoch in config.gradient_epochs:
                train_scores = _run_gradient_epoch(run, state, train_loader, epoch)
            else:
                train_scores = probe.fit_classifier(state, epoch, log)
        check_score = train_scores.get("check_score")  # a probe's, on images that it has not seen
        is_probe_restored = _restore_probe_if_better(run, state, epoch, check_score)
        if epoch + 1 == config.epochs and config.gradient_epochs and not is_probe_restored:
            state.suspects = None  # the probe listed them, and the run ends with another network
            if config.ends_with_temperature:
                temperature.fit(trainer, data.calibration_split, log)
        if epoch + 1 == config.epochs:
            _choose_recall_thresholds(state)
        values = {f"train.{name}": value for name, value in train_scores.items()}
        log.record([epoch], values, f"\nEpoch {epoch}: {train_scores['ips']:.1f} fps\n")

        scores = {"train": train_scores}
        if _is_validation_due(config, epoch):
            meter, scores["val"] = validate()
            evaluation.log_scores(log, [epoch], scores["val"], len(data.val))
            log.info_on_pipe(f"accuracy val epoch {epoch} acc= {scores['val']['top1']}")
        run.end_epoch(step_count * trainer.images_per_step, scores, save_checkpoint)

    if meter is None:  # the run resumed from its last checkpoint, with no epoch left
        meter = validate().meter
    log.record(
        SUMMARY_STEP, {f"val.{name}": value for name, value in meter.scores().items()}, line=""
    )
    return meter


def _validate(state: State, loader: Loader, log: Log) -> evaluation.Evaluation:
    """Score the validation images, from cached features if only the heads are being fitted."""
    trainer = state.trainer
    config = trainer.config
    network = trainer.network
    # `gradient_epochs` are the epochs that train the backbone. `classifier_weight` is the share of
    # the backbone's own classifier in the logits, which is 0 once the heads are fitted.
    is_backbone_frozen = config.heads and not config.gradient_epochs
    if is_backbone_frozen and trainer.group.size == 1 and not network.heads.classifier_weight:
        return evaluation.evaluate_heads(config, trainer.group, network, loader.split, log)
    return evaluation.evaluate(config, trainer.group, network, loader, log)


def _choose_recall_thresholds(state: State) -> None:
    """With --target-recall, choose each class's threshold and add it to the state's confidence.

    They are chosen on the last fit's out-of-fold probabilities, which only the main rank has.

    The *confidence* holds what a calibrated network needs besides its weights, such as thresholds.
    An *out-of-fold* probability comes from a classifier that was not fitted to that image.
    """
    text = state.trainer.config.target_recall
    if text and state.confidence and state.out_of_fold:
        recalls = target_recall.find_targets(text, state.data)
        state.confidence = target_recall.add_thresholds(
            state.confidence, recalls, state.out_of_fold
        )


def _is_validation_due(config: Config, epoch: int) -> bool:
    """Return whether to validate after this epoch.

    That is done at --eval-interval, at the end, and after a probe that was not cross-validated.
    """
    epochs_done = epoch + 1
    if epochs_done % config.eval_interval == 0 or epochs_done == config.epochs:
        return True
    return epoch not in config.gradient_epochs and not config.calibrate


def _run_gradient_epoch(
    run: TrainingRun, state: State, loader: Loader, epoch: int
) -> dict[str, float]:
    """Do an epoch's optimiser steps, and return its training scores.

    After a short training, batch normalisation's statistics lag behind the weights. They are then
    measured again on this epoch's batches.
    """
    trainer = state.trainer
    config = trainer.config
    group = trainer.group
    split = loader.split
    step_count = sampler.count_steps(config, len(split))

    def load_batches(first_step: int) -> Iterator[Batch]:
        samples = sampler.order_batches(
            config, len(split), epoch, group.rank, group.size, split.labels, first_step
        )
        return loader.batches(samples)

    if config.heads:  # the heads and their calibration no longer fit once the backbone changes
        # Until they are fitted again, the backbone's own classifier gives the logits.
        trainer.network.heads.defer_to_classifier()
        state.confidence = None
        state.out_of_fold = None
    batches = load_batches(first_step=run.progress.step)
    save_checkpoint = partial(checkpointing.save_checkpoint, state)
    scores = train_one_epoch(trainer, batches, step_count, run.steps, save_checkpoint)
    # The epoch that fits the classifier again has no steps, so it does not count here.
    without_refit = replace(config, epochs=config.gradient_epochs.stop)
    if run.progress.needs_recalibration(
        without_refit, step_count, BN_DECAY, is_frozen=config.is_finetune
    ):
        trainer.recalibrate(load_batches(first_step=0))
    return scores


def _restore_probe_if_better(
    run: TrainingRun, state: State, epoch: int, check_score: float | None
) -> bool:
    """With --keep-probe, go back to the first epoch's linear probe if fine-tuning did worse.

    Returns whether it did. The two are compared once, on training images that neither was fitted
    to. `check_score` is this epoch's score on those, if it is known already.
    """
    trainer = state.trainer
    config = trainer.config
    if not (config.keep_probe and config.fit_classifier):
        return False

    def evaluate(split: Split) -> Meter:
        loader = Loader(config, trainer.group, split)
        return evaluation.evaluate(config, trainer.group, trainer.network, loader, run.log).meter

    if config.calibrate:  # its classifier is final only after the last fit
        deciding_epoch = config.epochs - 1
        score_name = name_lead_score(config)
    else:
        deciding_epoch = config.gradient_epochs.stop - 1
        score_name = "top1"
    probe_checkpoint = probe_guard.find_better_probe(
        run, state.data, deciding_epoch, evaluate, score_name, check_score
    )
    if probe_checkpoint is None:
        return False
    checkpointing.restore_probe(state, probe_checkpoint)
    if config.heads:
        state.plan.append("Fine-tuning did worse on held-out images, so the run undoes it.")
    elif epoch + 1 == config.epochs:  # no later epoch will fit the classifier to all the images
        probe.fit_classifier(state, epoch, run.log)
    return True


def _finish(run: TrainingRun, state: State, meter: Meter) -> float:
    """Evaluate at the other test sizes, export and report. Returns the top-1."""
    trainer = state.trainer
    config = trainer.config
    data = state.data
    top1 = meter.scores()["top1"]
    known_scores = {"top1": top1}
    if state.top1_before is not None:
        known_scores["top1_before"] = state.top1_before
    sizes = list(config.sizes)
    if state.size_before_finetuning:
        sizes.append(state.size_before_finetuning)
    sweep = size_sweep.measure(
        config,
        trainer.group,
        trainer.network,
        data.val,
        state.before_finetuning,
        sizes,
        known_scores,
    )
    if trainer.group.is_main:
        last = run.last_checkpoint()
        checkpointing.update_links(run.out, last)
        exporting.export(config, weight_loader.from_stored(last), data.classes, run.export_folder)
        _write_results(run, state, meter, sweep)
    return top1


def _write_results(run: TrainingRun, state: State, meter: Meter, sweep: Sweep) -> None:
    """Write the summary, the report and, if there is one, the table of suspect labels."""
    trainer = state.trainer
    config = trainer.config
    data = state.data
    assessment = Assessment(meter, data.val, data.classes, state.confidence)
    if state.confidence and state.out_of_fold:
        run.warnings += target_recall.check_training_examples(
            state.confidence, state.out_of_fold, data.classes
        )
    run.warnings += assessment.list_warnings()
    if not config.multi_label:
        diagnosis.add_warnings(run, config, data, meter)

    sections = report_sections.render_plan(state.plan) | size_sweep.render_section(sweep)
    # The score that suits this data best, such as balanced accuracy, is drawn beside top-1.
    lead = name_validation_lead(config, data.val)
    sections["Curves"] = report.draw_history(run.progress.history, lead, "top1")
    # A drawer lays the network's heat map over an image of the report.
    make_drawer = partial(overlays.make_drawer, config, trainer.group, trainer.network)
    sections |= assessment.render_sections(make_drawer(data.val, meter.heat_maps))
    if config.calibrate and config.fit_classifier:
        if state.suspects is None:  # fine-tuning has replaced the network that listed them
            run.log.info(suspects.WITHHELD)
        else:
            suggestions = suspects.index_suggestions(data, state.suspects)
            draw_overlay = make_drawer(data.train, shown_classes=suggestions)
            caveat = suspects.describe_unchecked(data.train, state.out_of_fold)
            if caveat:
                run.log.info(caveat)
            sections |= suspects.publish(run.out, data.train, state.suspects, draw_overlay, caveat)

    details: dict[str, Any] = asdict(SummaryPart(sizes=sweep, plan=state.plan))
    details |= assessment.to_summary()
    if trainer.scaler.is_enabled():
        details["skipped_steps"] = trainer.skipped_steps
    run.finish(meter.scores(), sections, **details)
