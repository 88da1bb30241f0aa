"""Either stage as a run: resume or start, run the epochs, then export and report."""

from contextlib import ExitStack, closing
from typing import Any

from common import checkpoints, classification, datasets, processes, report, runs, settings
from common.log import Log
from common.metrics import Tally
from common.progress import Progress
from pytorch_fixres_npu import APP, PACKAGES, cache, evaluation, exporting, sampler, sources
from pytorch_fixres_npu import state as states
from pytorch_fixres_npu.config import PREPROCESSING, Config
from pytorch_fixres_npu.evaluation import Sweep
from pytorch_fixres_npu.loader import Loader
from pytorch_fixres_npu.runtime import Group
from pytorch_fixres_npu.sources import Source
from pytorch_fixres_npu.state import CHECKPOINTS, LATEST, State
from pytorch_fixres_npu.step import run_epoch


def train(config: Config, group: Group, is_last_stage: bool = True) -> float:
    """Gives the validation top-1."""
    out, progress = config.out, Progress()
    assert out
    config, source = _with_source(config, group)
    data = classification.load(config, group)
    with ExitStack() as stack:
        if group.leads:
            stack.enter_context(runs.claim(out, APP, "train", also_writes=(CHECKPOINTS, LATEST)))
        group.barrier()
        if last := checkpoints.latest(out, APP, group.say):
            names = (
                ("architecture", *PREPROCESSING) if config.checkpoint or config.pretrained else ()
            )
            config = settings.inherit(config, last.manifest["settings"], ("replicas", *names))
            runs.check_same_training(config, last.manifest, data.identity())
            if runs.is_finished(out, out / runs.EXPORT, last.manifest, len(data.val)):
                group.say("This run is already finished. To train anew, choose another --out.")
                return _conclude(config, group, runs.read_summary(out), is_last_stage)
            state = states.resume(_checked(config, group), group, data, last, progress)
        else:
            config = _checked(sources.adopt(config, source) if source else config, group)
            state = states.start(config, group, data, source, progress)
        log = Log(config.report_file or out / runs.LOG, out / "tensorboard", group.leads)
        stack.enter_context(closing(log))
        group.barrier()  # every rank has read the folder before rank 0 changes it
        if group.leads:
            runs.write_settings(config, APP, "train")
            stack.enter_context(runs.recording_failure(out, _summary(state)))
        summary = _finish(state, _run_epochs(state, log))
        return _conclude(config, group, summary, is_last_stage)


def _with_source(config: Config, group: Group) -> tuple[Config, Source | None]:
    """The starting weights, unless the run resumes. Fine-tuning takes its data from their run."""
    out, source = config.out, None
    assert out
    if not any((out / CHECKPOINTS).glob(f"[0-9]*/{checkpoints.MANIFEST}")):
        source = sources.load(config, group.say)
    if source and config.is_finetune:
        config = classification.with_data_of_run(config, group, source.path, source.manifest)
    elif config.is_finetune:
        own = runs.stored_settings(out, APP) or {}
        config = settings.inherit(config, own, (*classification.DATA, "val_fraction", "seed"))
    return datasets.located(config), source


def _checked(config: Config, group: Group) -> Config:
    """Fix the replicas, and raise now what would otherwise stop the run later."""
    assert config.out
    checkpoints.check_export_folder(
        config.out / runs.EXPORT, [exporting.ONNX, exporting.SAFETENSORS]
    )
    return runs.with_replicas(config, group.size)


def _run_epochs(state: State, log: Log) -> Tally:
    """Train the remaining epochs; give the results of the final weights."""
    engine, data, progress = state.engine, state.data, state.progress
    config, group = engine.config, engine.group
    log.record("PARAMETER", settings.plain(config), line="")
    log.say(_opening(state))
    decoded = cache.open_cache(config, data.train) if config.cache else None
    training, val = Loader(config, group, data.train, decoded), Loader(config, group, data.val)
    steps = sampler.steps(config, len(data.train))
    per_epoch = steps * config.batch_size * engine.micro_batches * group.size
    tally = None
    if config.is_finetune and progress.next_epoch == 0:
        state.top1_before = evaluation.evaluate(config, group, engine.network, val, log)[1]["top1"]
        log.say(f"Accuracy before fine-tuning : {state.top1_before}")
    for epoch in range(progress.next_epoch, config.epochs):
        log.plain(f"Start epoch {epoch}")
        batches = training.batches(
            sampler.batches(config, len(data.train), epoch, group.rank, group.size)
        )
        with log.progress(
            f"epoch {epoch + 1}/{config.epochs}", config.epochs * per_epoch, epoch * per_epoch
        ):
            scores = {"train": run_epoch(engine, batches, epoch, steps, log)}
        values = {f"train.{name}": value for name, value in scores["train"].items()}
        log.record([epoch], values, f"\nEpoch {epoch}: {values['train.ips']:.1f} fps\n")
        if (epoch + 1) % config.eval_interval == 0 or epoch + 1 == config.epochs:
            tally, scores["val"] = evaluation.evaluate(config, group, engine.network, val, log)
            evaluation.log_scores(log, [epoch], scores["val"], len(data.val))
            log.plain(f"accuracy val epoch {epoch} acc= {scores['val']['top1']}")
        progress.finish_epoch(per_epoch, **scores)
        if group.leads:
            states.save(state)
        log.epoch(progress.history[-1], config.epochs)
    # With no epoch left, the last checkpoint was there already.
    tally = tally or evaluation.evaluate(config, group, engine.network, val, log)[0]
    log.record([], {f"val.{name}": value for name, value in tally.scores().items()}, line="")
    return tally


def _opening(state: State) -> str:
    config, group, data = state.engine.config, state.engine.group, state.data
    where = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    return (
        f"{'Fine-tuning' if config.is_finetune else 'Training'} {config.architecture} at "
        f"{config.input_size} px on {where}: {len(data.train)} training and {len(data.val)} "
        f"validation images of {len(data.classes)} classes\n{group.size} x {group.device.name}, "
        f"{group.device.precision(config)}, batches of {config.replicas} x {config.batch_size}"
    )


def _summary(state: State, tally: Tally | None = None, digest: str | None = None) -> dict[str, Any]:
    engine, data = state.engine, state.data
    summary = runs.summarise(
        engine.config,
        APP,
        PACKAGES,
        device=engine.group.device.name,
        processes=engine.group.size,
        warnings=engine.group.warnings,
        sizes={"train": len(data.train), "val": len(data.val)},
        metrics=tally.scores() if tally else {},
        samples=state.progress.samples,
        seconds=state.progress.seconds,
        weights_sha256=digest,
    )
    summary["input_size"] = engine.config.input_size
    summary["precision"] = engine.group.device.precision(engine.config)
    if engine.scaler.is_enabled():
        summary["skipped_steps"] = engine.skipped
    if engine.config.skip_bad_files:
        summary["skipped_files"] = data.skipped
    return summary


def _sweep(state: State, tally: Tally) -> Sweep:
    engine, known = state.engine, {"top1": tally.scores()["top1"]}
    if state.top1_before is not None:
        known["top1_before"] = state.top1_before
    sizes = [*engine.config.sizes, *filter(None, [state.trained_at])]
    return evaluation.sweep(
        engine.config, engine.group, engine.network, state.data.val, state.before, sizes, known
    )


def _finish(state: State, tally: Tally) -> dict[str, Any]:
    config, data, sizes = state.engine.config, state.data, _sweep(state, tally)
    assert config.out
    if not state.engine.group.leads:
        return _summary(state, tally)
    last = checkpoints.verify(config.out / CHECKPOINTS / str(config.epochs - 1), APP)
    states.link(config.out, last)
    exporting.export(config, sources.from_stored(last), data.classes, config.out / runs.EXPORT)
    processes.heartbeat()
    summary = _summary(state, tally, last.manifest["weights_sha256"]) | {"sizes": sizes}
    sections = evaluation.sweep_section(sizes)
    sections["Curves"] = report.history_charts(state.progress.history)
    sections |= report.classifier_sections(tally, data.val, data.classes)
    runs.write_result(config.out, summary, config.expected, sections)
    return summary


def _conclude(config: Config, group: Group, summary: dict[str, Any], is_last_stage: bool) -> float:
    assert config.out
    if summary.get("sizes"):
        group.say(evaluation.describe_sweep(summary["sizes"]))
    group.say(runs.conclusion(config, summary, CHECKPOINTS, config.out / runs.EXPORT))
    if not is_last_stage:
        group.say("")
    elif config.dataset == datasets.SAMPLE:
        group.say(
            f"Real data:    {runs.program()} train --data FOLDER, then finetune --checkpoint RUN"
        )
    Log(active=group.leads).plain(f"Validation accuracy: {summary['metrics']['top1']}")
    return float(summary["metrics"]["top1"])
