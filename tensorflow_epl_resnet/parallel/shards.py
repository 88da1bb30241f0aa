"""A trainer's state in TensorFlow's own sharded checkpoint, readable by any number of workers."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from tensorflow_epl_resnet.parallel.classifier import Classifier, share
from tensorflow_epl_resnet.parallel.trainer import Trainer

WEIGHTS = "network/"  # the start of their names; the rest is for resuming


class Entry(NamedTuple):
    variable: Any
    rows: str = ""  # TensorFlow's description of a slice; empty for a whole variable
    holders: str = "all"  # all workers, the copies of one "stage", or "one"; the first writes it


def rows_of(shape: Sequence[int], rows: range) -> str:
    """The description of some rows of a variable of that shape."""
    return f"{' '.join(map(str, shape))} {rows.start},{len(rows)}" + ":-" * (len(shape) - 1)


def weight_entries(model: Any, loss: Any = None) -> dict[str, Entry]:
    entries = {WEIGHTS + variable.path: Entry(variable) for variable in model.weights}
    assert len(entries) == len(model.weights), "layers need names of their own"
    for variable in loss.weights if isinstance(loss, Classifier) else ():
        rows = rows_of((loss.classes, *variable.shape[1:]), loss.own) if loss.is_split else ""
        entries[f"{WEIGHTS}{loss.name}/{variable.name}"] = Entry(
            variable, rows, "one" if rows else "all"
        )
    return entries


def own_weight_entries(trainer: Trainer) -> dict[str, Entry]:
    """The weights that this worker holds."""
    found = weight_entries(trainer.model, trainer.loss)
    if trainer.num_stages == 1:
        return found
    own = {name: e for name, e in found.items() if id(e.variable) not in trainer.elsewhere}
    return {name: entry._replace(holders="stage") for name, entry in own.items()}


def entries(trainer: Trainer) -> dict[str, Entry]:
    """What this worker holds. Optimiser state is named for its variable, not its owner."""
    found = own_weight_entries(trainer)
    names = {id(entry.variable): name for name, entry in found.items()}
    slots = {id(v): v for v in trainer.optimizer.variables}
    for held in vars(trainer.optimizer).values():
        if not (isinstance(held, list) and len(held) == len(trainer.owned)):
            continue
        for slot, variable in zip(held, trainer.owned, strict=True):
            flattened = variable.path.replace("/", "_") + "_"
            if id(slot) in slots and slot.name.startswith(flattened):
                name, kind = names[id(variable)], slots.pop(id(slot)).name.removeprefix(flattened)
                holders = "one" if trainer.exchange.zero else found[name].holders
                found[f"optimizer/{kind}/{name}"] = Entry(slot, found[name].rows, holders)
    found |= {f"optimizer/{variable.name}": Entry(variable) for variable in slots.values()}
    counters = ("scale", "clean_steps", "skipped_steps")
    return found | {f"amp/{name}": Entry(getattr(trainer.loss_scale, name)) for name in counters}


def write(trainer: Trainer, prefix: Path, more: Mapping[str, Entry] | None = None) -> None:
    """This worker's part. Once all have written theirs, one of them calls `merge`."""
    is_first = {
        "all": trainer.cluster.worker_index == 0,
        "stage": trainer.copy_index == 0,
        "one": True,
    }
    held = {**entries(trainer), **(more or {})}
    own = {name: e for name, e in held.items() if is_first[e.holders]}
    if not own:  # plain data parallelism; SaveV2 refuses an empty list
        return
    with tf.device("CPU"):
        tf.raw_ops.SaveV2(
            prefix=f"{prefix}-{trainer.cluster.worker_index}",
            tensor_names=list(own),
            shape_and_slices=[entry.rows for entry in own.values()],
            tensors=[tf.convert_to_tensor(entry.variable) for entry in own.values()],
        )


def merge(prefix: Path, workers: int) -> None:
    parts = [f"{prefix}-{index}" for index in range(workers)]
    parts = [part for part in parts if Path(f"{part}.index").exists()]  # copies write nothing
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=parts, destination_prefix=str(prefix), delete_old_dirs=False
    )


def read(prefix: Path, name: str, rows: str = "", dtype: Any = tf.float32) -> tf.Tensor:
    with tf.device("CPU"):
        return tf.raw_ops.RestoreV2(
            prefix=str(prefix), tensor_names=[name], shape_and_slices=[rows], dtypes=[dtype]
        )[0]


def restore(prefix: Path, wanted: Mapping[str, Entry]) -> None:
    for name, entry in wanted.items():
        entry.variable.assign(read(prefix, name, entry.rows, entry.variable.dtype))


def in_parts(prefix: Path, name: str, shape: Sequence[int], count: int) -> Iterator[tf.Tensor]:
    """A stored variable in `count` runs of rows, so that it is never whole in memory."""
    for index in range(count):
        yield read(prefix, name, rows_of(shape, share(shape[0], index, count)) if count > 1 else "")
