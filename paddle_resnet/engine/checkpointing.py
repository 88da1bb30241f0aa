"""Starting a training from scratch or from weights, saving it, and resuming it.

The optimiser's state is a .pdopt file. With Momentum it has each weight's velocity and, for float16
weights, their float32 master copies. With --asp, masks say which weights the 2:4 sparsity keeps.
"""

from dataclasses import asdict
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
from paddle_resnet.deploy.records import AmpPart
from paddle_resnet.deploy.weight_loader import WeightSource
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import optimizers, program, pruning
from paddle_resnet.engine.program import Trainer
from paddle_resnet.modeling import resnet, sparsity

# With --ema-decay the saved weights are the average, and this file has those that are trained.
_TRAINED_WEIGHTS_FILE = "trained.npy"
_BEFORE_FIRST_EPOCH = -1


def _restore_optimizer(trainer: Trainer, source: WeightSource) -> None:
    """Load the optimiser's state from the .pdopt file beside the source's weights."""
    config = trainer.config
    path = source.path.with_suffix(".pdopt")
    if config.optimizer == "AdamW":
        # Only this app writes AdamW's state, and it generates the same names in every run.
        state = {
            name: paddle.to_tensor(array) for name, array in weight_files.read_pickle(path).items()
        }
        if state:  # it is empty if only the classifier has been fitted, with no optimiser step
            trainer.optimizer.set_state_dict(state)
        return
    velocities, masters = weight_files.read_optimizer(path, source.architecture)
    velocities = weight_loader.fit_input_channels(config, velocities)
    masters = weight_loader.fit_input_channels(config, masters)
    optimizers.restore_momentum(trainer.optimizer, trainer.network, velocities, masters)


def resume(
    config: Config, group: ProcessGroup, checkpoint: Checkpoint, progress: TrainingState
) -> Trainer:
    """Rebuild the trainer from its run's checkpoint, and move `progress` to that position."""
    source = weight_loader.read_stored(checkpoint)
    network = resnet.create(config, source.output_count, source.weights)
    trainer = program.build(config, network, group)
    _restore_optimizer(trainer, source)
    # The manifest holds the state of mixed precision's loss scaler.
    trainer.scaler.restore(checkpoint.manifest.read_part(AmpPart).amp)
    if trainer.average and _TRAINED_WEIGHTS_FILE in checkpoint.manifest.files:
        # As between epochs, the network now holds the average, and `shadow` the trained weights.
        trainer.average.shadow = paddle.to_tensor(
            np.load(checkpoint.folder / _TRAINED_WEIGHTS_FILE)
        )
    if config.asp:
        trainer.prune(sparsity.load_masks(checkpoint.folder, source.weights))
    progress.resume(checkpoint, config, group)
    return trainer


def start(
    config: Config,
    group: ProcessGroup,
    source: WeightSource | None,
    classes: list[str],
    progress: TrainingState,
) -> Trainer:
    """Build the trainer of a new run, with random weights or with those of `source`.

    --from-checkpoint also takes over the source's momentum, and moves `progress` past its epoch.
    """
    weights = _select_starting_weights(config, group, source, classes) if source else None
    trainer = program.build(config, resnet.create(config, len(classes), weights), group)
    if source and config.from_checkpoint:
        _restore_optimizer(trainer, source)
        progress.next_epoch = _find_last_epoch(config, source) + 1
    pruning.set_up_sparsity(trainer, source)  # prunes only with --asp
    return trainer


def _select_starting_weights(
    config: Config, group: ProcessGroup, source: WeightSource, classes: list[str]
) -> weight_files.Arrays:
    """Return the source's weights, without its classifier if that is for other classes."""
    weights = weight_loader.fit_input_channels(config, source.weights)
    if source.classes:
        has_same_classes = source.classes == classes
    else:  # weights from elsewhere have no class names
        has_same_classes = source.output_count == len(classes)
    origin = config.pretrained or source.path
    if has_same_classes:
        group.info(f"Starting from {origin}, with its classifier")
        return weights
    if config.from_checkpoint:
        raise UsageError(f"{source.path} has other classes. Use --checkpoint for a warm start.")
    group.info(f"Starting from {origin}, with a new classifier for {len(classes)} classes")
    return {name: values for name, values in weights.items() if not name.startswith("fc.")}


def _read_epoch(source: WeightSource) -> int:
    """Return a checkpoint's epoch. NVIDIA's reference states it only as the folder's name."""
    # Only a checkpoint of this app stores its run's settings and position.
    if source.manifest and source.manifest.has_settings:
        return source.manifest.training.epoch
    folder_name = source.path.parent.name
    return int(folder_name) if folder_name.isdecimal() else _BEFORE_FIRST_EPOCH


def _find_last_epoch(config: Config, source: WeightSource) -> int:
    """Return the epoch after which a run with --from-checkpoint goes on.

    --last-epoch-of-checkpoint gives it as a number, or as "auto" for the checkpoint's own. Without
    that flag it is -1, so the run starts at epoch 0.
    """
    if config.last_epoch_of_checkpoint == "auto":
        last_epoch = _read_epoch(source)
    elif config.last_epoch_of_checkpoint:
        last_epoch = int(config.last_epoch_of_checkpoint)
    else:
        last_epoch = _BEFORE_FIRST_EPOCH
    if last_epoch + 1 >= config.epochs:
        raise UsageError(f"{source.path} ends with epoch {last_epoch}. Raise --epochs to go on.")
    return last_epoch


def save_checkpoint(trainer: Trainer, data: ImageData, progress: TrainingState) -> None:
    """Write a checkpoint, and remove the earlier ones that are no longer needed."""
    config = trainer.config
    assert config.out
    weights: dict[str, Any] = trainer.network.copy_weights()

    def write_files(folder: Path) -> None:
        prefix = folder / config.model_prefix
        paddle.save(weights, f"{prefix}.pdparams")
        paddle.save(optimizers.copy_state(trainer.optimizer), f"{prefix}.pdopt")
        if trainer.average and trainer.average.shadow is not None:
            # The two are swapped for saving, so `shadow` holds the trained weights.
            np.save(folder / _TRAINED_WEIGHTS_FILE, trainer.average.shadow.numpy())
        if config.asp:
            sparsity.save_masks(trainer.masks, folder)

    def is_periodic(epoch: int) -> bool:
        """Return whether --save-interval keeps this epoch. As in the reference, 0 is the first."""
        return config.save_interval > 0 and epoch % config.save_interval == 0

    manifest = weight_loader.describe_weights(config, data.classes, weights)
    manifest |= data.to_manifest()
    manifest |= asdict(AmpPart(trainer.scaler.get_state()))
    manifest |= progress.to_manifest(config, data)
    # `score` names the metric by which the best checkpoint is chosen.
    progress.save(config.out / config.model, write_files, manifest, is_periodic, score="val.top1")
