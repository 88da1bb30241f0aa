"""Saving a training, resuming it, and starting one from another run's weights.

The *search* is the training that chooses a level for each low-bit weight.
"""

import os
import re
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from common.checkpoints import Checkpoint
from common.errors import UsageError
from common.metrics import weights_sha256
from mindspore_slb.config import Config
from mindspore_slb.deploy import records, weight_loader
from mindspore_slb.deploy.records import CheckpointPart
from mindspore_slb.deploy.saved_weights import OPTIMIZER_PREFIX, SavedWeights, describe_weights
from mindspore_slb.engine import optimizers
from mindspore_slb.engine.training import DivergedError, Training
from mindspore_slb.modeling.parameters import load_parameters, read_parameters
from mindspore_slb.packed.structure import CLASSIFIER_PREFIX, Arrays

_READ_AND_WRITE = 0o666  # the permission bits that a file takes from its folder


def resume(training: Training, checkpoint: Checkpoint) -> None:
    """Restore the network, the optimiser's state and the position from the run's checkpoint."""
    stored = checkpoint.manifest.read_part(CheckpointPart)
    # Under --pretrained, `teacher_sha256` is the digest of the float weights that the run began
    # with.
    if training.float_weights and stored.teacher_sha256 != weights_sha256(training.float_weights):
        raise UsageError(
            f"the float weights that {training.config.out} started from have changed. Restore "
            "them, or choose another --out."
        )
    arrays = weight_loader.load_folder(checkpoint).arrays
    load_parameters(training.network, arrays)
    training.optimizer_state = _extract_optimizer_state(arrays)
    training.first_epoch = stored.first_epoch
    training.progress.resume(checkpoint, training.config, training.group)


def start_from(training: Training, source: SavedWeights) -> None:
    """Load the weights of --checkpoint, or those of --pre-trained with their epoch and momentum.

    The classifier is loaded only if it is for the data's classes, and --filter-weight is off.
    """
    config = training.config
    classes = training.data.classes
    # A packed file has only the final low-bit weights, and not the scores that a search trains.
    if source.is_packed and not config.is_float:
        raise UsageError(
            f"{source.path} has no scores. Training starts from a run or a checkpoint."
        )
    if source.classes:
        has_same_classes = source.classes == classes
    else:  # a lone .ckpt file names none
        has_same_classes = source.output_count == len(classes)
    if config.pre_trained and not has_same_classes and not config.filter_weight:
        raise UsageError(f"{source.path} has other classes. Pass --filter-weight True.")

    if has_same_classes and not config.filter_weight:
        arrays = source.arrays
        classifier = "its classifier"
    else:
        arrays = _drop_classifier(source.arrays)
        classifier = f"a new classifier for {len(classes)} classes"
    # The freshly initialised classifier, `end_point`, stays unless `arrays` has one to replace it.
    new_classifier = read_parameters(training.network.end_point)
    load_parameters(training.network, new_classifier | arrays)
    training.group.info(f"Starting from {source.path}, with {classifier}")
    if config.pre_trained:
        _continue_at_epoch(training, arrays, source.path)


def _drop_classifier(arrays: Arrays) -> Arrays:
    """Return the arrays without the classifier's weights and their optimiser state."""
    return {name: values for name, values in arrays.items() if CLASSIFIER_PREFIX not in name}


def _continue_at_epoch(training: Training, arrays: Arrays, path: Path) -> None:
    """Take the epoch and the momentum of the file that --pre-trained names."""
    # A .ckpt file may store its number of finished epochs. Otherwise --has-trained-epoch gives it.
    epochs_done = int(arrays.get("epoch_num", training.config.has_trained_epoch))
    if epochs_done >= training.config.epochs:
        raise UsageError(f"{path} has had {epochs_done} epochs. Raise --epoch-size to go on.")
    training.optimizer_state = optimizers.keep_only_momentum(_extract_optimizer_state(arrays))
    training.first_epoch = epochs_done
    training.progress.next_epoch = epochs_done


def _extract_optimizer_state(arrays: Arrays) -> Arrays:
    """Return the optimiser's arrays of a checkpoint, without the prefix of their names."""
    return {
        name.removeprefix(OPTIMIZER_PREFIX): values
        for name, values in arrays.items()
        if name.startswith(OPTIMIZER_PREFIX)
    }


def save_checkpoint(training: Training, weights: Arrays) -> None:
    """Write a checkpoint, and remove the older checkpoints that are no longer kept.

    It holds the network's parameters, the optimiser's state, and `weights`, which are the ones for
    inference. The file is named as in Huawei's reference: resnet-EPOCH_STEP.ckpt.
    """
    arrays = read_parameters(training.network) | weights
    for name, values in training.optimizer_state.items():
        arrays[OPTIMIZER_PREFIX + name] = values
    if not all(np.isfinite(values).all() for values in arrays.values()):
        raise DivergedError("the weights are")

    epochs_done = training.progress.next_epoch
    steps_into_epoch = training.progress.step
    steps_per_epoch = training.schedule.steps_per_epoch
    if steps_into_epoch:
        file_name = f"resnet-{epochs_done + 1}_{steps_into_epoch}.ckpt"
    else:
        file_name = f"resnet-{epochs_done}_{steps_per_epoch}.ckpt"
    counters = {
        "epoch_num": epochs_done,
        "step_num": epochs_done * steps_per_epoch + steps_into_epoch,
    }
    periodic_epochs = _list_periodic_epochs(training.config, epochs_done)
    checkpoint = training.progress.save(
        training.checkpoint_folder,
        lambda folder: _write_ckpt(folder / file_name, arrays, counters),
        _build_manifest(training, weights),
        keep=lambda epoch: epoch in periodic_epochs,
        score="val.top1",  # the best checkpoint by this score stays too
        is_lasting=False,  # a periodic checkpoint goes once `keep` no longer accepts it
    )
    if not steps_into_epoch:
        _link_at_reference_path(training, checkpoint.folder / file_name)


def _list_periodic_epochs(config: Config, epochs_done: int) -> range:
    """Return the epochs, from 0, whose checkpoints stay besides the last two and the best."""
    if not config.save_checkpoint:
        return range(0)
    interval = config.save_checkpoint_epochs
    # Every `interval`-th epoch so far, and of those the latest --keep-checkpoint-max.
    return range(interval - 1, epochs_done, interval)[-config.keep_checkpoint_max :]


def _build_manifest(training: Training, weights: Arrays) -> dict[str, Any]:
    """Return the keys of a checkpoint's manifest: its network, its data and the run's position.

    The digest of the float weights that a search began with lets `resume` notice if they change.
    """
    teacher_sha256 = weights_sha256(training.float_weights) if training.float_weights else None
    return {
        **describe_weights(training.config, training.data.classes, weights),
        **training.data.to_manifest(),
        **records.to_entries(CheckpointPart(training.first_epoch, teacher_sha256)),
        **training.progress.to_manifest(training.config, training.data),
    }


def _write_ckpt(path: Path, arrays: Arrays, counters: dict[str, int]) -> None:
    """Write a MindSpore .ckpt file with the arrays, and the `counters` of epochs and steps."""
    entries = [{"name": name, "data": Tensor.from_numpy(values)} for name, values in arrays.items()]
    ms.save_checkpoint(entries, str(path), append_dict=counters)
    # MindSpore makes the file private and read-only.
    path.chmod(path.parent.stat().st_mode & _READ_AND_WRITE)


def _link_at_reference_path(training: Training, ckpt_file: Path) -> None:
    """Link a .ckpt file where Huawei's reference would write it, and remove our broken links."""
    folder = training.checkpoint_folder
    if training.group.size > 1:
        folder /= "ckpt_0"  # the reference has a folder for each rank
    folder.mkdir(exist_ok=True)
    for old_link in folder.glob("resnet-*.ckpt"):
        if _is_our_link(old_link) and not old_link.exists():
            old_link.unlink()
    link = folder / ckpt_file.name
    try:
        link.symlink_to(os.path.relpath(ckpt_file, folder))
    except FileExistsError:
        pass
    except OSError as error:
        training.group.info(f"Cannot link {link} ({error.strerror}); the file is {ckpt_file}")


def _is_our_link(path: Path) -> bool:
    """Return whether `path` is a link to a file of the same name in an epoch's folder."""
    our_target = rf"(\.\./)?\d+/{re.escape(path.name)}"
    return path.is_symlink() and bool(re.fullmatch(our_target, os.readlink(path)))
