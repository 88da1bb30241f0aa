"""A trainer's state in TensorFlow's own sharded checkpoint, readable by any number of workers.

A `prefix` is the path by which TensorFlow opens a checkpoint: the common start of its files' names.
A copy is one data-parallel instance of the model: a worker, or a pipeline with one for each stage.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from tensorflow_epl_resnet.parallel.classifier import Classifier, slice_evenly
from tensorflow_epl_resnet.parallel.trainer import Trainer

WEIGHTS_PREFIX = "network/"  # of the weights' names; all other entries serve resuming


class Holders(enum.Enum):
    """The workers that have the same value of a variable. The first of them writes it."""

    ALL_WORKERS = enum.auto()
    STAGE_WORKERS = enum.auto()  # those that run one stage of a pipeline
    ONE_WORKER = enum.auto()


class Entry(NamedTuple):
    """A variable to save or restore."""

    variable: Any
    slice_spec: str = ""  # which rows of the stored tensor it is; empty for all
    holders: Holders = Holders.ALL_WORKERS


def collect_weight_entries(model: Any, loss: Any = None) -> dict[str, Entry]:
    """Return an entry for each of the model's weights, by its name in a checkpoint.

    If `loss` is a `Classifier`, a layer that has weights and also computes the loss, its weights
    are included. Those of a split one are this worker's rows of the stored tensor.
    """
    entries = {WEIGHTS_PREFIX + variable.path: Entry(variable) for variable in model.weights}
    assert len(entries) == len(model.weights), "layers need names of their own"
    if not isinstance(loss, Classifier):
        return entries
    for variable in loss.weights:
        name = f"{WEIGHTS_PREFIX}{loss.name}/{variable.name}"
        if loss.is_split:
            full_shape = (loss.classes, *variable.shape[1:])
            slice_spec = _format_slice_spec(full_shape, loss.local_classes)
            entries[name] = Entry(variable, slice_spec, Holders.ONE_WORKER)
        else:
            entries[name] = Entry(variable)
    return entries


def collect_local_weight_entries(trainer: Trainer) -> dict[str, Entry]:
    """Return the weights that this worker holds: in a pipeline, those of its stage."""
    entries = collect_weight_entries(trainer.model, trainer.loss)
    if trainer.num_stages == 1:
        return entries
    return {
        name: entry._replace(holders=Holders.STAGE_WORKERS)
        for name, entry in entries.items()
        if trainer.has_variable(entry.variable)
    }


def collect_entries(trainer: Trainer) -> dict[str, Entry]:
    """Return all that this worker holds: weights, the optimiser's state and the loss scale."""
    weight_entries = collect_local_weight_entries(trainer)
    loss_scale_entries = {
        "amp/scale": Entry(trainer.loss_scale.scale),
        "amp/clean_steps": Entry(trainer.loss_scale.clean_steps),
        "amp/skipped_steps": Entry(trainer.loss_scale.skipped_steps),
    }
    return weight_entries | _collect_optimizer_entries(trainer, weight_entries) | loss_scale_entries


def _collect_optimizer_entries(trainer: Trainer, weights: Mapping[str, Entry]) -> dict[str, Entry]:
    """Return an entry for each of the optimiser's variables, by its name in a checkpoint.

    A slot is a variable that belongs to one weight, such as its momentum. It is named after that
    weight, so that any worker can restore it.

    Keras has no way to ask for a weight's slots. Its optimisers hold each kind in a list that is
    in the order of the weights, and name a slot `<path of the weight>_<kind>`.
    """
    owned_weights = trainer.owned_variables  # those that this worker's optimiser updates
    name_by_id = {id(entry.variable): name for name, entry in weights.items()}
    # The optimiser's variables that have not yet been recognised as a weight's slot.
    unnamed = {id(variable): variable for variable in trainer.optimizer.variables}
    entries = {}
    for attribute in vars(trainer.optimizer).values():
        if not isinstance(attribute, list) or len(attribute) != len(owned_weights):
            continue
        for slot, weight in zip(attribute, owned_weights, strict=True):
            slot_prefix = weight.path.replace("/", "_") + "_"
            if id(slot) not in unnamed or not slot.name.startswith(slot_prefix):
                continue
            del unnamed[id(slot)]
            kind = slot.name.removeprefix(slot_prefix)
            weight_name = name_by_id[id(weight)]
            entry = weights[weight_name]._replace(variable=slot)
            if trainer.reducer.zero_level:  # under ZeRO, only a weight's owner has its slots
                entry = entry._replace(holders=Holders.ONE_WORKER)
            entries[f"optimizer/{kind}/{weight_name}"] = entry
    for variable in unnamed.values():  # such as the count of steps
        entries[f"optimizer/{variable.name}"] = Entry(variable)
    return entries


def write(trainer: Trainer, prefix: Path, extra_entries: Mapping[str, Entry] | None = None) -> None:
    """Write this worker's shard. Once all have written theirs, one of them calls `merge`."""
    is_first_holder = {
        Holders.ALL_WORKERS: trainer.cluster.worker_index == 0,
        Holders.STAGE_WORKERS: trainer.copy_index == 0,
        Holders.ONE_WORKER: True,
    }
    entries = {**collect_entries(trainer), **(extra_entries or {})}
    to_write = {name: entry for name, entry in entries.items() if is_first_holder[entry.holders]}
    if not to_write:  # as in plain data parallelism; SaveV2 refuses an empty list
        return
    with tf.device("CPU"):
        tf.raw_ops.SaveV2(
            prefix=f"{prefix}-{trainer.cluster.worker_index}",
            tensor_names=list(to_write),
            shape_and_slices=[entry.slice_spec for entry in to_write.values()],
            tensors=[tf.convert_to_tensor(entry.variable) for entry in to_write.values()],
        )


def merge(prefix: Path, workers: int) -> None:
    """Make one checkpoint of the workers' shards. Some workers may have written none."""
    shard_prefixes = [f"{prefix}-{index}" for index in range(workers)]
    written = [shard for shard in shard_prefixes if Path(f"{shard}.index").exists()]
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=written, destination_prefix=str(prefix), delete_old_dirs=False
    )


def restore(prefix: Path, entries: Mapping[str, Entry]) -> None:
    """Assign the checkpoint's values to the entries' variables."""
    for name, entry in entries.items():
        entry.variable.assign(_read(prefix, name, entry.slice_spec, entry.variable.dtype))


def read_in_slices(
    prefix: Path, name: str, shape: Sequence[int], count: int
) -> Iterator[tf.Tensor]:
    """Yield a stored tensor in `count` slices of rows, so that it is never whole in memory."""
    if count == 1:
        yield _read(prefix, name)
        return
    for index in range(count):
        rows = slice_evenly(shape[0], index, count)
        yield _read(prefix, name, _format_slice_spec(shape, rows))


def _read(prefix: Path, name: str, slice_spec: str = "", dtype: Any = tf.float32) -> tf.Tensor:
    """Read a tensor from the checkpoint at `prefix`: the rows of `slice_spec`, or else all."""
    with tf.device("CPU"):
        (tensor,) = tf.raw_ops.RestoreV2(
            prefix=str(prefix), tensor_names=[name], shape_and_slices=[slice_spec], dtypes=[dtype]
        )
    return tensor


def _format_slice_spec(shape: Sequence[int], rows: range) -> str:
    """Return TensorFlow's text for some rows of a tensor of this shape.

    For example, "10 4 5,3:-" is the 3 rows from row 5 on of a 10 x 4 tensor, with all columns.
    """
    dimensions = " ".join(str(length) for length in shape)
    other_axes_whole = ":-" * (len(shape) - 1)
    return f"{dimensions} {rows.start},{len(rows)}{other_axes_whole}"
