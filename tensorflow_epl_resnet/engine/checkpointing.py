"""Saving a training, resuming it, and starting it from the weights of another.

`entries` are the variables to save or restore, by their names in a checkpoint. A `prefix` is the
path by which TensorFlow opens a checkpoint: the common start of its files' names.
"""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

from common import watchdog
from common.checkpoints import Checkpoint
from common.errors import UsageError
from common.run.training_run import CHECKPOINTS
from common.run.training_state import keep_every
from tensorflow_epl_resnet.deploy import weight_loader, write_errors
from tensorflow_epl_resnet.engine.training import DivergedError, Training
from tensorflow_epl_resnet.parallel import shards


def resume(training: Training, checkpoint: Checkpoint) -> None:
    """Restore the weights, the optimiser and the position from the run's own checkpoint."""
    # `average_entries` are the variables of --ema-decay's moving average, if it is on.
    entries = shards.collect_entries(training.trainer) | training.average_entries
    shards.restore(weight_loader.get_prefix(checkpoint), entries)
    training.progress.resume(checkpoint, training.config, training.group)


def load_weights(training: Training, source: Checkpoint, *, with_classifier: bool) -> None:
    """Load the source's backbone and perhaps its classifier, but not the optimiser's state."""
    trainer = training.trainer
    # The classifier is no part of `trainer.model`: it is the layer that computes the loss.
    classifier = trainer.loss if with_classifier else None
    entries = shards.collect_weight_entries(trainer.model, classifier)
    shards.restore(weight_loader.get_prefix(source), entries)


def start_from(training: Training, source: Checkpoint) -> None:
    """Load another run's backbone, and its classifier too if the classes are the same."""
    has_same_classes = source.manifest.classes == training.data.classes
    load_weights(training, source, with_classifier=has_same_classes)
    which_classifier = "its classifier" if has_same_classes else "a new classifier"
    training.group.info(f"Starting from {source.folder}, with {which_classifier}")


def save_checkpoint(training: Training) -> None:
    """Save a checkpoint. Every worker must call this.

    Each worker writes its shard, the variables that it is responsible for, into a temporary folder.
    The first worker then merges the shards into the checkpoint.
    """
    assert training.config.out
    group = training.group
    checkpoints_folder = training.config.out / CHECKPOINTS
    shard_folder = checkpoints_folder / ".shards"
    if group.is_main:
        shutil.rmtree(shard_folder, ignore_errors=True)
        shard_folder.mkdir(parents=True)
    group.barrier()
    prefix = shard_folder / weight_loader.PREFIX
    try:
        with watchdog.suspend_timeout():
            shards.write(training.trainer, prefix, training.average_entries)
    except tf.errors.InvalidArgumentError:
        raise  # not the disk's fault
    except tf.errors.OpError as error:
        folder = checkpoints_folder / training.progress.name
        raise UsageError(
            f"cannot write {folder}: {write_errors.extract_cause(error)}. "
            "Earlier checkpoints are kept. Free some space, then run the same command again."
        ) from error
    group.barrier()
    if group.is_main:
        with watchdog.suspend_timeout():
            _commit_shards(training, shard_folder)


def _commit_shards(training: Training, shard_folder: Path) -> None:
    """Merge the workers' shards, and move them into a checkpoint's folder with its manifest."""
    config = training.config
    prefix = shard_folder / weight_loader.PREFIX
    shards.merge(prefix, training.group.size)

    def move_files(destination: Path) -> None:
        for file in shard_folder.iterdir():
            file.rename(destination / file.name)

    manifest = {
        **weight_loader.describe_weights(config),
        "weights_sha256": _check_and_digest_weights(training, prefix),
        "classes": training.data.classes,
        **training.data.to_manifest(),
        **training.progress.to_manifest(config, training.data),
    }
    keep = keep_every(config.save_interval)  # tells which epochs' checkpoints stay
    # `score` names the metric by which the best checkpoint is chosen.
    training.progress.save(shard_folder.parent, move_files, manifest, keep, score="val.top1")
    shard_folder.rmdir()


def _check_and_digest_weights(training: Training, prefix: Path) -> str:
    """Return the SHA-256 of the weights stored at `prefix`, and raise if any is not finite.

    It is the digest that `metrics.weights_sha256` gives. A classifier that is split between the
    workers may not fit in memory, so it is read one worker's slice at a time.
    """
    digest = hashlib.sha256()
    classifier = training.trainer.loss  # one layer holds its weights and computes the loss
    entries = shards.collect_weight_entries(training.trainer.model, classifier)
    for name in sorted(entries):
        digest.update(name.encode())
        shape = tuple(entries[name].variable.shape)
        slice_count = 1
        if entries[name].slice_spec:  # this worker's variable has only some of the classes
            shape = (len(training.data.classes), *shape[1:])
            slice_count = training.group.size
        for values in shards.read_in_slices(prefix, name, shape, slice_count):
            if not np.isfinite(values).all():
                raise DivergedError("the weights are not finite")
            digest.update(np.asarray(values).tobytes())
    return digest.hexdigest()
