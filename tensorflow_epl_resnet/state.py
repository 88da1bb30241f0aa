"""A training run's state: where it starts, and its sharded checkpoints."""

import hashlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from common import checkpoints, processes, runs, settings
from common.checkpoints import Stored
from common.errors import RunError, UsageError
from common.image_folders import ImageData
from common.progress import Progress
from tensorflow_epl_resnet import APP, parallel, sources
from tensorflow_epl_resnet.config import NETWORK, PREPROCESSING, Config
from tensorflow_epl_resnet.parallel import shards
from tensorflow_epl_resnet.runtime import Group

CHECKPOINTS = "checkpoints"


@dataclass
class Run:
    config: Config
    group: Group
    data: ImageData
    trainer: parallel.Trainer
    progress: Progress


def diverged(what: str) -> RunError:
    return RunError(
        f"{what} not finite, so the training has diverged; earlier checkpoints are kept. "
        "Start a run with a lower --learning-rate."
    )


def resumed_config(config: Config, last: Stored, data: ImageData) -> Config:
    """The configuration with which `last` goes on, if it is the same training."""
    inherited = ["replicas", *((*NETWORK, *PREPROCESSING) if config.checkpoint else ())]
    config = settings.inherit(config, last.manifest["settings"], inherited)
    runs.check_same_training(config, last.manifest, data.identity())
    return config


def resume(run: Run, last: Stored) -> None:
    shards.restore(sources.prefix(last), shards.entries(run.trainer))
    run.progress.restore(last.manifest)
    done = f"{run.progress.next_epoch} of {run.config.epochs} epochs done"
    run.group.say(f"Resuming from {last.folder}: {done}")


def start_from(run: Run, source: Stored) -> None:
    if sources.is_export(source):
        raise UsageError(f"{source.folder} is an export. Training starts from a checkpoint.")
    is_same = source.manifest["classes"] == run.data.classes
    wanted = shards.weight_entries(run.trainer.model, run.trainer.loss if is_same else None)
    shards.restore(sources.prefix(source), wanted)
    classifier = "its classifier" if is_same else "a new classifier"
    run.group.say(f"Starting from {source.folder}, with {classifier}")


def _digest(run: Run, prefix: Path) -> str:
    """`metrics.weights_sha256` of the stored weights, read one worker's slice at a time."""
    digest, classes = hashlib.sha256(), len(run.data.classes)
    for name, entry in sorted(shards.weight_entries(run.trainer.model, run.trainer.loss).items()):
        digest.update(name.encode())
        shape = (classes, *entry.variable.shape[1:])
        for part in shards.in_parts(prefix, name, shape, run.group.size if entry.rows else 1):
            if not np.isfinite(part).all():
                raise diverged("the weights are")
            digest.update(np.asarray(part).tobytes())
    return digest.hexdigest()


def save(run: Run) -> None:
    """Each worker writes what it owns; the first one then makes a checkpoint of the parts."""
    assert run.config.out
    parent = run.config.out / CHECKPOINTS
    folder, parts = parent / str(run.progress.next_epoch - 1), parent / ".shards"
    if run.group.leads:
        shutil.rmtree(parts, ignore_errors=True)
        parts.mkdir(parents=True)
    run.group.barrier()
    try:
        with processes.busy():
            shards.write(run.trainer, parts / sources.PREFIX)
    except tf.errors.InvalidArgumentError:
        raise  # not the disk's fault
    except tf.errors.OpError as error:
        raise UsageError(
            f"cannot write {folder}: {error.message.rpartition('; ')[2].partition(' [')[0]}. "
            "Earlier checkpoints are kept. Free some space, then run the same command again."
        ) from error
    run.group.barrier()
    if run.group.leads:
        checkpoints.save(folder, *_merged(run, parts))
        parts.rmdir()
        best, interval = run.progress.best_epoch("val.top1"), run.config.save_interval
        checkpoints.prune(parent, lambda e: e == best or (interval > 0 and (e + 1) % interval == 0))


@processes.busy()
def _merged(run: Run, parts: Path) -> tuple[Callable[[Path], None], dict[str, Any]]:
    """A function that moves the merged files into a folder, and their manifest."""
    shards.merge(parts / sources.PREFIX, run.group.size)

    def move(into: Path) -> None:
        for file in parts.iterdir():
            file.rename(into / file.name)

    values = settings.plain(run.config)
    return move, {
        "app": APP,
        "network": {name: values[name] for name in NETWORK},
        "preprocessing": {name: values[name] for name in PREPROCESSING},
        "weights_sha256": _digest(run, parts / sources.PREFIX),
        "classes": run.data.classes,
        "settings": settings.plain(run.config, only_training=True),
        "data": run.data.identity(),
        "held_out": run.data.held_out,
        **run.progress.stored(),
    }
