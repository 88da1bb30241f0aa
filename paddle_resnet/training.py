"""The train command: resume or start, run the epochs, then export and report."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import checkpoints, classification, datasets, order, processes, report, runs
from common.image_folders import ImageData
from common.log import Log
from common.metrics import Tally
from common.progress import Progress
from paddle_resnet import (
    APP,
    PACKAGES,
    evaluation,
    exporting,
    int8,
    program,
    runtime,
    sources,
    state,
)
from paddle_resnet.architectures import ARCHITECTURES
from paddle_resnet.config import Config
from paddle_resnet.loader import Loader
from paddle_resnet.meters import keyed, log_settings
from paddle_resnet.profiler import Profiler
from paddle_resnet.program import Program
from paddle_resnet.runtime import Group


def train(config: Config, group: Group) -> None:
    out, progress = config.out, Progress()
    assert out
    data = classification.load(config, group, scoring=config.run_scope != "train_only")
    with ExitStack() as stack:
        if group.leads:
            stack.enter_context(runs.claim(out, APP, "train", also_writes=ARCHITECTURES))
        group.barrier()
        if last := checkpoints.latest(out, APP, group.say):
            config = state.resumed_config(config, last, data, group)
            examples = None if config.run_scope == "train_only" else len(data.val)
            if runs.is_finished(out, _export_folder(config), last.manifest, examples):
                group.say("This run is already finished. To train anew, choose another --out.")
                return _say_result(config, group, runs.read_summary(out))
            built = state.resume(_checked(config, group), group, last, progress)
        else:
            source = sources.load(config, group.say)
            config = _checked(sources.adopt(config, source) if source else config, group)
            built = state.start(config, group, source, data.classes, progress)
        loader = Loader(config, group)
        log = Log(config.report_file or out / runs.LOG, out / "tensorboard", group.leads)
        stack.enter_context(closing(log))
        group.barrier()  # every rank has read the folder before rank 0 changes it
        if group.leads:
            runs.write_settings(config, APP, "train")
            stack.enter_context(runs.recording_failure(out, _summary(built, data, progress)))
        tally = _run_epochs(built, loader, data, progress, log)
        if group.leads:
            _finish(built, data, progress, tally)


def _checked(config: Config, group: Group) -> Config:
    """Fix the replicas, and raise now what would otherwise stop the run later."""
    config = runs.with_replicas(config, group.size)
    runtime.check_memory(config, group)
    checkpoints.check_export_folder(_export_folder(config), exporting.file_names(config))
    profiler = Profiler(group.gpu is not None)
    if profiler.enabled:
        group.say(f"Profiling: each epoch ends at step {profiler.stop}.")
    return config


def _run_epochs(
    built: Program, loader: Loader, data: ImageData, progress: Progress, log: Log
) -> Tally | None:
    """Train the remaining epochs; give the results of the final weights."""
    config, group = built.config, built.group
    shape = (len(data.train), config.batch_size, built.micro_batches * group.size)
    steps = order.steps_per_epoch(*shape)
    per_epoch = steps * shape[1] * shape[2]
    classify = evaluation.classifier(config, built.network)
    is_scored, tally, last = config.run_scope != "train_only", None, {}
    log_settings(log, config, progress.next_epoch)
    log.say(_opening(built, loader, data))
    for epoch in range(progress.next_epoch, config.epochs):
        plan = order.training_batches(*shape, config.seed, epoch, group.rank, group.size)
        title = f"epoch {epoch + 1}/{config.epochs}"
        with log.progress(title, config.epochs * per_epoch, epoch * per_epoch):
            last = {
                "train": program.run(built, loader.batches(data.train, plan), epoch, steps, log)
            }
        log.record([epoch], keyed("train", last["train"]))
        if is_scored and (epoch % config.eval_interval == 0 or epoch == config.epochs - 1):
            tally, last["val"] = evaluation.evaluate(
                config, group, classify, loader, data.val, log, epoch
            )
        progress.finish_epoch(per_epoch, **last)
        if group.leads:
            state.save(built, data, progress)
        log.epoch(progress.history[-1], config.epochs)
    if is_scored and tally is None:  # the last checkpoint was there already
        tally, last["val"] = evaluation.evaluate(
            config, group, classify, loader, data.val, log, config.epochs - 1
        )
    for mode, values in last.items():
        log.record([], keyed(mode, values))
    return tally


def _opening(built: Program, loader: Loader, data: ImageData) -> str:
    config, group = built.config, built.group
    where = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    return (
        f"Training {config.model_arch_name} on {where}: {len(data.train)} training and "
        f"{len(data.val)} validation images of {len(data.classes)} classes\n"
        f"{group.size} x {group.device_name}, {loader.name} loader, "
        f"batches of {config.replicas} x {config.batch_size}"
    )


def _export_folder(config: Config) -> Path:
    assert config.out
    return config.inference_dir or config.out / runs.EXPORT


def _summary(
    built: Program,
    data: ImageData,
    progress: Progress,
    tally: Tally | None = None,
    digest: str | None = None,
) -> dict[str, Any]:
    summary = runs.summarise(
        built.config,
        APP,
        PACKAGES,
        device=built.group.device_name,
        processes=built.group.size,
        warnings=built.group.warnings,
        sizes={"train": len(data.train), "val": len(data.val)},
        metrics=tally.scores() if tally else {},
        samples=progress.samples,
        seconds=progress.seconds,
        weights_sha256=digest,
    )
    if built.config.amp:
        summary["skipped_steps"] = built.scaler.skipped
    if built.config.skip_bad_files:
        summary["skipped_files"] = data.skipped
    return summary


def _finish(built: Program, data: ImageData, progress: Progress, tally: Tally | None) -> None:
    config = built.config
    assert config.out
    last = checkpoints.verify(config.out / config.model_arch_name / str(config.epochs - 1), APP)
    source = sources.from_stored(last)
    exporting.export(config, source, data.classes, _export_folder(config))
    processes.heartbeat()
    about_int8: dict[str, Any] = {}
    if config.qat and tally:
        tally, about_int8 = _scored_as_int8(built, data, tally)
    summary = _summary(built, data, progress, tally, source.sha256) | about_int8
    sections = {"Curves": report.history_charts(progress.history)}
    if tally:
        sections |= report.classifier_sections(tally, data.val, data.classes)
    runs.write_result(config.out, summary, config.expected, sections)
    _say_result(config, built.group, summary)


def _scored_as_int8(built: Program, data: ImageData, own: Tally) -> tuple[Tally, dict[str, Any]]:
    """The results of the file that will be served. The other ranks have ended by now."""
    config = replace(built.config, amp=False, dali_output_fp16=False)
    alone, folder = Group(gpu=built.group.gpu), _export_folder(config)
    source = sources.from_stored(checkpoints.verify(folder, APP))
    classify = evaluation.open_classifier(config, alone, source)
    loader, silent = Loader(config, alone), Log(active=False)
    tally, _ = evaluation.evaluate(config, alone, classify, loader, data.val, silent)
    names = [config.model_arch_name + suffix for suffix in (int8.SUFFIX, ".onnx")]
    sizes = {name: (folder / name).stat().st_size for name in names}
    return tally, {"scored_from": names[0], "checkpoint_metrics": own.scores(), "bytes": sizes}


def _say_result(config: Config, group: Group, summary: dict[str, Any]) -> None:
    group.say(runs.conclusion(config, summary, config.model_arch_name, _export_folder(config)))
    if config.dataset == datasets.SAMPLE:
        group.say(f"Real data:    {runs.program()} train --recipe transfer --data CLASS_FOLDERS")
