"""The train command: resume or start, run the epochs, then export, score the export and report."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import checkpoints, datasets, order, processes, report, runs, settings
from common.errors import RunError
from common.image_folders import ImageData
from common.log import Log
from common.metrics import Tally
from common.progress import Progress
from mindspore_slb import APP, PACKAGES, charts, data, exporting, model, packing, sources, state
from mindspore_slb.config import Config
from mindspore_slb.epochs import Trainer
from mindspore_slb.quant_types import FLOAT
from mindspore_slb.runtime import Group
from mindspore_slb.schedules import Schedule
from mindspore_slb.sources import Source
from mindspore_slb.state import Run


def train(config: Config, group: Group) -> None:
    out, progress = config.out, Progress()
    assert out
    config, images = replace(config, replicas=group.size), data.for_training(config, group)
    with ExitStack() as stack:
        if group.leads:
            stack.enter_context(runs.claim(out, APP, "train", [config.checkpoint_path]))
        group.barrier()
        if last := checkpoints.latest(out, APP, group.say):
            config = state.resumed_config(config, last, images, group)
            if runs.is_finished(out, _export_folder(config), last.manifest, len(images.val)):
                group.say("This run is already finished. To train anew, choose another --out.")
                return _say_result(config, group, runs.read_summary(out))
            run = _build(config, group, images, progress)
            state.resume(run, last)
        elif config.checkpoint or config.pre_trained:
            source = sources.load(config, group.say)
            run = _build(sources.adopt(config, source), group, images, progress)
            state.start_from(run, source)
            del source
        else:
            run = _build(config, group, images, progress)
        log = stack.enter_context(closing(Log(out / runs.LOG, out / "tensorboard", group.leads)))
        group.barrier()  # every rank has read the folder before rank 0 changes it
        if group.leads:
            runs.write_settings(run.config, APP, "train")
            stack.enter_context(runs.recording_failure(out, _summary(run)))
        log.record("PARAMETER", settings.plain(run.config), line="")
        log.say(_opening(run))
        trainer = Trainer(run, log)
        trainer.train()
        _finish(run, trainer, log)


def _build(config: Config, group: Group, images: ImageData, progress: Progress) -> Run:
    config = data.with_transforms(config)
    checkpoints.check_export_folder(_export_folder(config), exporting.file_names(config))
    steps = order.steps_per_epoch(len(images.train), config.batch_size, group.size)
    schedule = Schedule(config, steps)
    schedule.check()
    network = model.for_training(config, len(images.classes))
    return Run(config, group, images, schedule, network, progress)


def _opening(run: Run) -> str:
    config, images = run.config, run.data
    where = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    lines = [
        f"Training {config.net_name} ({config.quant_type}) on {where}: {len(images.train)} "
        f"training and {len(images.val)} validation images of {len(images.classes)} classes",
        f"{run.group.size} x {run.group.device}, {config.mode_name} mode, "
        f"batches of {run.group.size} x {config.batch_size}",
    ]
    if "comp_algo" in config.given and config.quant_type != FLOAT and config.score_init == "normal":
        lines.append("Unused: conv_init. With --score-init conv_init it would draw the scores.")
    return "\n".join(lines)


def _export_folder(config: Config) -> Path:
    assert config.out
    return config.out / runs.EXPORT


def _summary(run: Run, tally: Tally | None = None, packed: Source | None = None) -> dict[str, Any]:
    summary = runs.summarise(
        run.config,
        APP,
        PACKAGES,
        device=run.group.device,
        processes=run.group.size,
        warnings=run.group.warnings,
        sizes={"train": len(run.data.train), "val": len(run.data.val)},
        metrics=tally.scores() if tally else {},
        samples=run.progress.samples,
        seconds=run.progress.seconds,
        weights_sha256=packed.sha256 if packed else None,
    )
    summary["quant_type"] = run.config.quant_type
    if packed:
        summary |= {"scored_from": packed.path.name, "bytes": packing.sizes(packed.path)}
    if run.config.skip_bad_files:
        summary["skipped_files"] = run.data.skipped
    return summary


def _finish(run: Run, trainer: Trainer, log: Log) -> None:
    """The final scores are those of the packed file, read back from the disk."""
    config, group, folder = run.config, run.group, _export_folder(run.config)
    assert config.out
    if group.leads:
        last = checkpoints.verify(run.checkpoints / str(config.epochs - 1), APP)
        exporting.export(config, sources.from_stored(last), run.data.classes, folder)
    processes.heartbeat()
    group.barrier()
    packed, tally = sources.from_stored(checkpoints.verify(folder, APP)), None
    if len(run.data.val):
        model.load(trainer.classifier.network, packed.weights)
        tally = trainer.classifier.score(run.data.val, group, log)
    if not group.leads:
        return
    if packed.sha256 != last.manifest["weights_sha256"]:
        raise RunError(f"{packed.path} does not hold the last checkpoint's weights.")
    summary = _summary(run, tally, packed)
    log.record([], {f"val.{name}": value for name, value in summary["metrics"].items()})
    sections = charts.sections(run.schedule, run.progress.history, summary["bytes"])
    if tally:
        sections |= report.classifier_sections(tally, run.data.val, run.data.classes)
    runs.write_result(config.out, summary, config.expected, sections)
    _say_result(config, group, summary)


def _say_result(config: Config, group: Group, summary: dict[str, Any]) -> None:
    group.say(runs.conclusion(config, summary, config.checkpoint_path, _export_folder(config)))
    group.say(f"Packed:       {summary['scored_from']}, {exporting.describe(summary['bytes'])}")
    if config.dataset == datasets.SAMPLE:
        group.say(f"Real data:    {runs.program()} train --recipe photos --data CLASS_FOLDERS")
