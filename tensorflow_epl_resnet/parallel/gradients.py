"""How data-parallel workers combine their gradients and keep their variables equal.

Without ZeRO, gradients are all-reduced in a few buckets and every worker updates every variable.
With ZeRO, each variable has one owner, which alone updates it and then sends the new value to the
others. Level v0 all-reduces as before, and level v1 gives each worker only its own gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensorflow_epl_resnet.parallel import buffers
from tensorflow_epl_resnet.parallel.collectives import Group
from tensorflow_epl_resnet.parallel.env import Env


def divide_into_buckets(sizes: Sequence[int], max_buckets: int) -> list[list[int]]:
    """Divide the variables' indices, in order, into all-reduce buckets of about one size.

    The variables are laid end to end, that line is cut into equal lengths, and each variable goes
    where its midpoint lies. Empty buckets are dropped.
    """
    midpoints = np.cumsum(sizes) - np.array(sizes) / 2
    bucket_of = (midpoints * max_buckets / sum(sizes)).astype(int)
    return [np.flatnonzero(bucket_of == bucket).tolist() for bucket in np.unique(bucket_of)]


def assign_owners(sizes: Sequence[int], workers: int) -> list[list[int]]:
    """Return the indices of the variables that each worker owns under ZeRO.

    The choice is greedy: the largest variable that is left goes to the least loaded worker.
    """
    indices_by_owner: list[list[int]] = [[] for _ in range(workers)]
    loads = [0] * workers
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owner = loads.index(min(loads))
        indices_by_owner[owner].append(index)
        loads[owner] += sizes[index]
    return [sorted(indices) for indices in indices_by_owner]


class GradientReducer:
    """Combines the gradients of variables of which each worker of `group` has a copy."""

    def __init__(self, variables: Sequence[Any], group: Group) -> None:
        env = Env.get()
        self._config = env.config
        self._group = group
        self._variables = variables
        self._sizes = buffers.count_elements(variables)

        self.zero_level = self._config["zero.level"]
        if self.zero_level and group.worker_num == 1:
            env.info("ZeRO is off, since there is one worker.")
            self.zero_level = ""
        self.indices_by_owner = assign_owners(self._sizes, group.worker_num)
        # Under ZeRO, each owner's variables travel as one row, padded to the longest.
        self._row_length = max(
            sum(self._sizes[index] for index in indices) for indices in self.indices_by_owner
        )
        self._owned_indices = list(range(len(variables)))
        if self.zero_level:
            self._owned_indices = self.indices_by_owner[group.worker_index]
        # Those that this worker's optimiser updates. Without ZeRO, that is all of them.
        self.owned_variables = [variables[index] for index in self._owned_indices]

    def reduce(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Take all variables' local gradients, and return the owned variables' combined ones."""
        if self._group.worker_num == 1:
            return list(gradients)
        if self.zero_level == "v1":
            return self._reduce_to_owners(gradients)
        return self._all_reduce_in_buckets(gradients)

    def share_updated_variables(self) -> None:
        """With ZeRO, give every worker the owners' new values.

        Each worker packs the variables that it owns into one row. The rows of all workers are
        gathered, and each worker unpacks those of the others.
        """
        if not self.zero_level:
            return
        values = [variable.value for variable in self.owned_variables]
        local_row = buffers.pack(values, self._row_length)[None]  # a matrix of one row
        chunks = [self._group.gather(chunk) for chunk in self._split_columns(local_row)]
        rows = tf.concat(chunks, 1)
        for owner, indices in enumerate(self.indices_by_owner):
            if owner != self._group.worker_index:
                buffers.unpack_into(rows[owner], [self._variables[index] for index in indices])

    def _reduce_to_owners(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Return the combined gradients of this worker's own variables, as ZeRO v1 does.

        The gradients are packed into a matrix with a row for each owner. A reduce-scatter then
        gives each worker the combination of its row.
        """
        rows = []
        for indices in self.indices_by_owner:
            rows.append(buffers.pack([gradients[index] for index in indices], self._row_length))
        chunks = self._split_columns(tf.stack(rows))
        reduced_chunks = [self._combine(self._group.reduce_scatter, chunk) for chunk in chunks]
        return buffers.unpack(tf.concat(reduced_chunks, 0), self.owned_variables)

    def _all_reduce_in_buckets(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Combine all gradients on every worker, and return those of the owned variables."""
        buckets = divide_into_buckets(self._sizes, self._config["communication.max_splits"])
        reduced: dict[int, tf.Tensor] = {}
        for bucket in reversed(buckets):  # the last layers' gradients are ready first
            bucket_gradients = [gradients[index] for index in bucket]
            total = self._combine(self._group.sum, buffers.pack(bucket_gradients))
            reduced.update(zip(bucket, buffers.unpack(total, bucket_gradients), strict=True))
        return [reduced[index] for index in self._owned_indices]

    def _split_columns(self, rows: tf.Tensor) -> list[tf.Tensor]:
        """Cut a matrix into chunks of about equal width, each of which one collective carries."""
        # The key communication.max_splits limits the number of collectives.
        count = min(self._config["communication.max_splits"], self._row_length)
        borders = [self._row_length * number // count for number in range(count + 1)]
        return list(tf.split(rows, np.diff(borders).tolist(), axis=1))

    def _combine(
        self, sum_over_workers: Callable[[tf.Tensor], tf.Tensor], values: tf.Tensor
    ) -> tf.Tensor:
        """Return the workers' mean or sum of `values`, sent as float16 if so configured.

        `sum_over_workers` is the collective that adds them up: an all-reduce or a reduce-scatter.
        """
        is_mean = self._config["communication.gradients_reduce_method"] == "mean"
        weight = 1 / self._group.worker_num if is_mean else 1.0
        if not self._config["communication.fp16"]:
            return sum_over_workers(values) * weight
        scale = self._config["communication.fp16_scale"]  # or small values would underflow
        compressed = tf.cast(values * (scale * weight), tf.float16)
        return tf.cast(sum_over_workers(compressed), tf.float32) / scale


def set_to_weighted_sum(variables: Sequence[Any], weight: float, group: Group) -> None:
    """Set each variable to the sum, over the workers, of its value times that worker's `weight`."""
    if not variables:
        return
    max_buckets = Env.get().config["communication.max_splits"]
    for bucket in divide_into_buckets(buffers.count_elements(variables), max_buckets):
        bucket_variables = [variables[index] for index in bucket]
        local_values = buffers.pack([variable.value for variable in bucket_variables])
        buffers.unpack_into(group.sum(local_values * weight), bucket_variables)
