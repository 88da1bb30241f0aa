"""Starting a training from scratch or from weights, saving it, and resuming it."""

import hashlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from common import watchdog
from common.checkpoints import Checkpoint
from common.errors import RunError, UsageError
from common.images.splits import ImageData
from common.run.training_state import TrainingState, keep_every
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import weight_loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine.average import Average
from tensorflow_epl_resnet.parallel import shards

CHECKPOINTS = "checkpoints"


@dataclass
class Run:
    config: Config
    group: ProcessGroup
    data: ImageData
    trainer: parallel.Trainer
    progress: TrainingState

    @cached_property
    def average(self) -> Average | None:
        return Average(self.trainer) if self.config.ema_decay else None

    @property
    def average_entries(self) -> dict[str, shards.Entry]:
        return self.average.entries if self.average else {}

    def _statistics(self) -> Iterator[tuple[Any, int]]:
        """Yield BN's statistics and their averages with their sizes; None for another stage's."""
        for variable in self.trainer.model.statistics():
            is_here, size = id(variable) not in self.trainer.elsewhere, variable.shape[0]
            yield variable if is_here else None, size
            if self.average:
                name = f"trained/{shards.WEIGHTS}{variable.path}"
                yield self.average.entries[name].variable if is_here else None, size

    def own_statistics(self) -> Any:
        """Return what differs between the copies of the network during an epoch."""
        parts = (np.zeros(size) if v is None else v.numpy() for v, size in self._statistics())
        return np.concatenate([[], *parts])

    def set_own_statistics(self, values: Any) -> None:
        for variable, size in self._statistics():
            own, values = np.split(values, [size])
            if variable is not None:
                variable.assign(own.astype(np.float32))


def diverged(what: str) -> RunError:
    return RunError(
        f"{what} not finite, so the training has diverged; earlier checkpoints are kept. "
        "Start a run with a lower --lr."
    )


def resume(run: Run, last: Checkpoint) -> None:
    shards.restore(weight_loader.prefix(last), shards.entries(run.trainer) | run.average_entries)
    run.progress.resume(last, run.config, run.group)


def load_weights(run: Run, source: Checkpoint, with_classifier: bool) -> None:
    wanted = shards.weight_entries(run.trainer.model, run.trainer.loss if with_classifier else None)
    shards.restore(weight_loader.prefix(source), wanted)


def start_from(run: Run, source: Checkpoint) -> None:
    is_same = source.manifest.classes == run.data.classes
    load_weights(run, source, is_same)
    classifier = "its classifier" if is_same else "a new classifier"
    run.group.info(f"Starting from {source.folder}, with {classifier}")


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


def save_checkpoint(run: Run) -> None:
    """Each worker writes what it owns; the first one then makes a checkpoint of the parts."""
    assert run.config.out
    parent = run.config.out / CHECKPOINTS
    folder, parts = parent / run.progress.name, parent / ".shards"
    if run.group.is_main:
        shutil.rmtree(parts, ignore_errors=True)
        parts.mkdir(parents=True)
    run.group.barrier()
    try:
        with watchdog.suspend_timeout():
            shards.write(run.trainer, parts / weight_loader.PREFIX, run.average_entries)
    except tf.errors.InvalidArgumentError:
        raise  # not the disk's fault
    except tf.errors.OpError as error:
        raise UsageError(
            f"cannot write {folder}: {error.message.rpartition('; ')[2].partition(' [')[0]}. "
            "Earlier checkpoints are kept. Free some space, then run the same command again."
        ) from error
    run.group.barrier()
    if run.group.is_main:
        _merge(run, parts)


@watchdog.suspend_timeout()
def _merge(run: Run, parts: Path) -> None:
    """Make a checkpoint of the workers' shards."""
    shards.merge(parts / weight_loader.PREFIX, run.group.size)

    def move(into: Path) -> None:
        for file in parts.iterdir():
            file.rename(into / file.name)

    manifest = weight_loader.describe(run.config)
    manifest |= {"weights_sha256": _digest(run, parts / weight_loader.PREFIX)}
    manifest |= {"classes": run.data.classes} | run.data.to_manifest()
    manifest |= run.progress.to_manifest(run.config, run.data)
    keep = keep_every(run.config.save_interval)
    run.progress.save(parts.parent, move, manifest, keep, score="val.top1")
    parts.rmdir()
