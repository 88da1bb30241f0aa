"""The train command: resume or start, run the epochs, then export, score the export and report."""

from dataclasses import replace
from functools import partial

from common import checkpoints, settings
from common.data import datasets, order
from common.data.image_folders import ImageData
from common.errors import RunError
from common.run import class_report
from common.run.training_run import TrainingRun
from common.run.training_state import TrainingState
from mindspore_slb import APP, PACKAGES
from mindspore_slb.config import FLOAT, Config
from mindspore_slb.dataloading import splits
from mindspore_slb.deploy import exporting, packing, weight_loader
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine import charts, checkpointing
from mindspore_slb.engine.checkpointing import Run
from mindspore_slb.engine.schedules import Schedule
from mindspore_slb.engine.trainer import Trainer
from mindspore_slb.modeling import resnet


def train(config: Config, group: ProcessGroup) -> None:
    progress, config = TrainingState(), replace(config, replicas=group.size)
    data = splits.load_for_training(config, group)
    with TrainingRun(APP, PACKAGES, config, data, group, progress, [config.checkpoint_path]) as run:
        config = run.with_saving_of_run(config)
        run.require_same_size()
        if run.checkpoint:
            config = checkpointing.inherit_settings(config, run.checkpoint)
        if not run.is_finished(config):
            _run_epochs(run, Trainer(_start(run, config, group, data), run.log))
    if group.is_main:
        packed = f"{run.summary['scored_from']}, {exporting.describe(run.summary['bytes'])}"
        real_data = "train --recipe photos --data CLASS_FOLDERS"
        run.print_result(real_data, after=f"\nPacked:       {packed}")


def _run_epochs(run: TrainingRun, trainer: Trainer) -> None:
    """Train the remaining epochs. `ms.Model` owns the loop, and calls back after each epoch."""

    def end_epoch(losses: dict[str, float]) -> None:
        weights, scores = trainer.evaluate(losses)
        save = partial(checkpointing.save_checkpoint, trainer.run, weights)
        run.end_epoch(trainer.per_epoch, scores, save)

    for epochs, boost in trainer.phases():
        trainer.train_epochs(epochs, boost, end_epoch)
    _finish(run, trainer)


def _start(run: TrainingRun, config: Config, group: ProcessGroup, data: ImageData) -> Run:
    """Build the network from the run's checkpoint, from named weights or from scratch."""
    is_warm_start = not run.checkpoint and (config.checkpoint or config.pre_trained)
    source = weight_loader.load(config, group.info) if is_warm_start else None
    config = splits.with_transforms(weight_loader.adopt(config, source) if source else config)
    steps = order.steps_per_epoch(len(data.train), config.batch_size, group.size)
    schedule = Schedule(config, steps)
    schedule.check()
    network = resnet.for_training(config, len(data.classes))
    state = Run(config, group, data, schedule, network, run.progress)
    if run.checkpoint:
        checkpointing.resume(state, run.checkpoint)
    elif source:
        checkpointing.start_from(state, source)
    details = {"quant_type": config.quant_type}
    run.start(config, exporting.file_names(config), details, config.checkpoint_path)
    run.log.record("PARAMETER", settings.to_dict(config), line="")
    run.log.info(_opening(state))
    return state


def _opening(state: Run) -> str:
    config, images = state.config, state.data
    where = "the generated sample" if config.dataset == datasets.SAMPLE else config.data
    lines = [
        f"Training {config.net_name} ({config.quant_type}) on {where}: {len(images.train)} "
        f"training and {len(images.val)} validation images of {len(images.classes)} classes",
        f"{state.group.size} x {state.group.device}, {config.mode_name} mode, "
        f"batches of {state.group.size} x {config.batch_size}",
    ]
    if "comp_algo" in config.given and config.quant_type != FLOAT and config.score_init == "normal":
        lines.append("Unused: conv_init. With --score-init conv_init it would draw the scores.")
    return "\n".join(lines)


def _finish(run: TrainingRun, trainer: Trainer) -> None:
    """Export, then evaluate the packed file as it is read back from the disk, and report."""
    config, group, data, meter = trainer.run.config, trainer.run.group, trainer.run.data, None
    if group.is_main:
        last = run.last_checkpoint()
        exporting.export(config, weight_loader.from_stored(last), data.classes, run.export_folder)
    group.barrier()
    packed = weight_loader.from_stored(checkpoints.verify(run.export_folder, APP))
    if len(data.val):
        resnet.load(trainer.classifier.network, packed.weights)
        meter = trainer.classifier.score(data.val, group, run.log)
    if not group.is_main:
        return
    if packed.sha256 != last.manifest["weights_sha256"]:
        raise RunError(f"{packed.path} does not hold the last checkpoint's weights.")
    scores, sizes = meter.scores() if meter else {}, packing.sizes(packed.path)
    run.log.record([], {f"val.{name}": value for name, value in scores.items()})
    sections = charts.sections(trainer.run.schedule, run.progress.history, sizes)
    if meter:
        sections |= class_report.classification_sections(meter, data.val, data.classes)
    run.finish(scores, sections, scored_from=packed.path.name, bytes=sizes)
