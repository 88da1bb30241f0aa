"""Starting a training from scratch or from weights, saving it, and resuming it."""

from pathlib import Path
from typing import Any

import numpy as np
import paddle

from common.checkpoints import Checkpoint
from common.errors import UsageError
from common.images.splits import ImageData
from common.run.training_state import TrainingState
from paddle_resnet.config import Config
from paddle_resnet.deploy import weight_files, weight_loader
from paddle_resnet.deploy.weight_loader import Weights
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import optimizers, program
from paddle_resnet.engine.program import Program
from paddle_resnet.modeling import resnet, sparsity

_TRAINED = "trained.npy"  # with --ema-decay: the weights that the saved ones are an average of


def _restore_optimizer(trainer: Program, source: Weights) -> None:
    config = trainer.config
    path = source.path.with_suffix(".pdopt")
    if config.optimizer == "AdamW":  # only this app writes its state, under names that repeat
        arrays = weight_files.read_pickle(path)
        if arrays:  # it has none after a linear probe
            trainer.optimizer.set_state_dict({n: paddle.to_tensor(a) for n, a in arrays.items()})
        return
    stored = weight_files.read_optimizer(path, source.architecture)
    optimizers.restore(
        trainer.optimizer, trainer.network, *(weight_loader.fit(config, s) for s in stored)
    )


def resume(
    config: Config, group: ProcessGroup, last: Checkpoint, progress: TrainingState
) -> Program:
    source = weight_loader.from_stored(last)
    trainer = program.build(config, resnet.create(config, source.outputs, source.weights), group)
    _restore_optimizer(trainer, source)
    trainer.scaler.restore(last.manifest.stored["amp"])
    if trainer.average and _TRAINED in last.manifest.files:
        trainer.average.other = paddle.to_tensor(np.load(last.folder / _TRAINED))
    if config.asp:
        trainer.prune(sparsity.load(last.folder, source.weights))
    progress.resume(last, config, group)
    return trainer


def start(
    config: Config,
    group: ProcessGroup,
    source: Weights | None,
    classes: list[str],
    progress: TrainingState,
) -> Program:
    if source is None:
        return _pruned(program.build(config, resnet.create(config, len(classes)), group))
    weights = weight_loader.fit(config, source.weights)
    same = source.outputs == len(classes) and source.classes in ([], classes)
    if config.from_checkpoint and not same:
        raise UsageError(f"{source.path} has other classes. Use --checkpoint for a warm start.")
    if not same:
        weights = {name: values for name, values in weights.items() if not name.startswith("fc.")}
    classifier = "its classifier" if same else f"a new classifier for {len(classes)} classes"
    group.info(f"Starting from {config.pretrained or source.path}, with {classifier}")
    trainer = program.build(config, resnet.create(config, len(classes), weights), group)
    if config.from_checkpoint:
        _restore_optimizer(trainer, source)
        progress.next_epoch = _last_epoch(config, source) + 1
    return _pruned(trainer, source)


def _pruned(trainer: Program, source: Weights | None = None) -> Program:
    """Hold the trained convolutions to 2:4. Frozen ones could not make up for their pruning."""
    config, every = trainer.config, sparsity.prunable(trainer.network.weights())
    trained = {name for name, p in trainer.network.named_parameters() if not p.stop_gradient}
    weights = {name: values for name, values in every.items() if name in trained}
    if config.asp and not weights:
        raise UsageError("--asp prunes the trained stages, and all are frozen. Unfreeze some.")
    if config.asp and len(weights) < len(every):
        trainer.group.info("The frozen stages are not pruned. --frozen-stages 0 prunes them too.")
    is_sparse = weights and sparsity.has_pattern(weights)
    if config.prune_model:
        trainer.prune({name: sparsity.mask(w, config.mask_algo) for name, w in weights.items()})
    elif config.asp and not is_sparse:
        raise UsageError(
            "--asp keeps a 2:4 pattern, and these weights are dense. Add --prune-model."
        )
    elif config.asp and source and source.manifest and sparsity.FILE in source.manifest.files:
        stored = sparsity.load(source.path.parent, source.weights)
        trainer.prune({name: stored.get(name, w != 0) for name, w in weights.items()})
    elif config.asp:
        trainer.prune({name: w != 0 for name, w in weights.items()})
    elif is_sparse:
        trainer.group.info("These weights are 2:4 sparse. Without --asp their zeros will fill in.")
    return trainer


def _last_epoch(config: Config, source: Weights) -> int:
    folder = source.path.parent.name
    known = source.stored.get("epoch", int(folder) if folder.isdecimal() else -1)
    named = config.last_epoch_of_checkpoint
    last = int(known if named == "auto" else named or -1)
    if last + 1 >= config.epochs:
        raise UsageError(f"{source.path} ends with epoch {last}. Raise --epochs to go on.")
    return last


def save_checkpoint(trainer: Program, data: ImageData, progress: TrainingState) -> None:
    """Write a checkpoint, and remove the checkpoints that are no longer kept."""
    config = trainer.config
    assert config.out
    weights: dict[str, Any] = trainer.network.weights()

    def write(folder: Path) -> None:
        paddle.save(weights, str(folder / f"{config.model_prefix}.pdparams"))
        paddle.save(
            optimizers.state(trainer.optimizer), str(folder / f"{config.model_prefix}.pdopt")
        )
        if trainer.average and trainer.average.other is not None:
            np.save(folder / _TRAINED, trainer.average.other.numpy())
        if config.asp:
            sparsity.save(trainer.masks, folder)

    manifest = weight_loader.describe(config, data.classes, weights)
    manifest |= data.to_manifest() | {"amp": trainer.scaler.state()}
    manifest |= progress.to_manifest(config, data)
    interval, parent = config.save_interval, config.out / config.model
    # The reference counts from epoch 0.

    def keep(epoch: int) -> bool:
        return interval > 0 and epoch % interval == 0

    progress.save(parent, write, manifest, keep, score="val.top1")
