"""A training run's state: where it starts, and its checkpoints."""

import dataclasses
from pathlib import Path
from typing import Any

import paddle

from common import checkpoints, runs, settings
from common.checkpoints import Stored
from common.errors import UsageError
from common.image_folders import ImageData
from common.progress import Progress
from paddle_resnet import model, optimizers, program, sources, sparsity, weight_files
from paddle_resnet.config import NETWORK, PREPROCESSING, Config
from paddle_resnet.program import Program
from paddle_resnet.runtime import Group
from paddle_resnet.sources import Source


def resumed_config(config: Config, last: Stored, data: ImageData, group: Group) -> Config:
    """The configuration with which `last` goes on, if it is the same training."""
    stored = last.manifest["settings"]
    has_start = config.checkpoint or config.pretrained or config.from_checkpoint
    config = settings.inherit(config, stored, ["replicas"])
    config = settings.inherit(config, stored, (*NETWORK, *PREPROCESSING) if has_start else ())
    # The reference resumes with these two flags; here the run's own checkpoint has that job.
    names = {"from_checkpoint", "last_epoch_of_checkpoint"}
    if config.from_checkpoint:
        group.say(f"{config.out} has its own checkpoints, so --from-checkpoint is not read.")
    config = settings.inherit(
        dataclasses.replace(config, given=config.given - names), stored, names
    )
    runs.check_same_training(config, last.manifest, data.identity())
    return config


def _restore_optimizer(built: Program, source: Source) -> None:
    config = built.config
    stored = weight_files.read_optimizer(source.path.with_suffix(".pdopt"), source.architecture)
    optimizers.restore(built.optimizer, built.network, *(sources.fit(config, s) for s in stored))


def resume(config: Config, group: Group, last: Stored, progress: Progress) -> Program:
    source = sources.from_stored(last)
    built = program.build(config, model.create(config, source.outputs, source.weights), group)
    _restore_optimizer(built, source)
    built.scaler.restore(last.manifest["amp"])
    if config.asp:
        built.prune(sparsity.load(last.folder, source.weights))
    progress.restore(last.manifest)
    group.say(f"Resuming from {last.folder}: {progress.next_epoch} of {config.epochs} epochs done")
    return built


def start(
    config: Config, group: Group, source: Source | None, classes: list[str], progress: Progress
) -> Program:
    if source is None:
        return _pruned(program.build(config, model.create(config, len(classes)), group))
    if source.is_export:
        raise UsageError(f"{source.path} is an export. Training starts from a run or a checkpoint.")
    weights = sources.fit(config, source.weights)
    same = source.outputs == len(classes) and source.manifest.get("classes", classes) == classes
    if config.from_checkpoint and not same:
        raise UsageError(f"{source.path} has other classes. Use --checkpoint for a warm start.")
    if not same:
        weights = {name: values for name, values in weights.items() if not name.startswith("fc.")}
    classifier = "its classifier" if same else f"a new classifier for {len(classes)} classes"
    group.say(f"Starting from {config.pretrained or source.path}, with {classifier}")
    built = program.build(config, model.create(config, len(classes), weights), group)
    if config.from_checkpoint:
        _restore_optimizer(built, source)
        progress.next_epoch = _last_epoch(config, source) + 1
    return _pruned(built, source)


def _pruned(built: Program, source: Source | None = None) -> Program:
    config, weights = built.config, sparsity.prunable(built.network.weights())
    is_sparse = sparsity.has_pattern(weights)
    if config.prune_model:
        built.prune({name: sparsity.mask(w, config.mask_algo) for name, w in weights.items()})
    elif config.asp and not is_sparse:
        raise UsageError(
            "--asp keeps a 2:4 pattern, and these weights are dense. Add --prune-model."
        )
    elif config.asp and source and sparsity.FILE in source.manifest.get("files", ()):
        stored = sparsity.load(source.path.parent, source.weights)
        built.prune({name: stored.get(name, w != 0) for name, w in weights.items()})
    elif config.asp:
        built.prune({name: w != 0 for name, w in weights.items()})
    elif is_sparse and not config.freeze_backbone:
        built.group.say("These weights are 2:4 sparse. Without --asp their zeros will fill in.")
    return built


def _last_epoch(config: Config, source: Source) -> int:
    folder = source.path.parent.name
    known = source.manifest.get("epoch", int(folder) if folder.isdecimal() else -1)
    named = config.last_epoch_of_checkpoint
    last = int(known if named == "auto" else named or -1)
    if last + 1 >= config.epochs:
        raise UsageError(f"{source.path} ends with epoch {last}. Raise --epochs to go on.")
    return last


def save(built: Program, data: ImageData, progress: Progress) -> None:
    """Write the epoch that has just ended, and remove the checkpoints that are no longer kept."""
    config, epoch = built.config, progress.next_epoch - 1
    assert config.out
    weights: dict[str, Any] = built.network.weights()

    def write(folder: Path) -> None:
        paddle.save(weights, str(folder / f"{config.model_prefix}.pdparams"))
        paddle.save(optimizers.state(built.optimizer), str(folder / f"{config.model_prefix}.pdopt"))
        if config.asp:
            sparsity.save(built.masks, folder)

    details = {
        **sources.describe(config, data.classes, weights),
        "settings": settings.plain(config, only_training=True),
        "data": data.identity(),
        "held_out": data.held_out,
        "amp": built.scaler.state(),
        **progress.stored(),
    }
    parent = config.out / config.model_arch_name
    checkpoints.save(parent / str(epoch), write, details)
    best = progress.best_epoch("val.top1")
    interval = config.save_interval
    checkpoints.prune(parent, lambda e: e == best or (interval > 0 and e % interval == 0))
