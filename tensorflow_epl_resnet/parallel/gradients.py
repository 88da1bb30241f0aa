"""How workers combine their gradients: in fused groups, or with ZeRO at each variable's owner."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensorflow_epl_resnet.parallel.cluster import Group
from tensorflow_epl_resnet.parallel.env import Env


def flattened(tensors: Sequence[tf.Tensor], length: int | None = None) -> tf.Tensor:
    parts = [tf.reshape(tensor, [-1]) for tensor in tensors]
    if length is not None:
        parts.append(tf.zeros(length - sum(part.shape[0] for part in parts)))
    return tf.concat(parts, 0)


def shaped(flat: tf.Tensor, like: Sequence[Any]) -> list[tf.Tensor]:
    parts = tf.split(flat, [*(math.prod(tensor.shape) for tensor in like), -1])
    return [tf.reshape(part, tensor.shape) for part, tensor in zip(parts, like, strict=False)]


def fused_groups(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Divide the variables, in order, into at most `count` all-reduce buckets of about one size."""
    middles = np.cumsum(sizes) - np.array(sizes) / 2
    group_of = (middles * count / sum(sizes)).astype(int)
    return [np.flatnonzero(group_of == group).tolist() for group in np.unique(group_of)]


def deal(sizes: Sequence[int], workers: int) -> list[list[int]]:
    """Assign variables to workers greedily: the largest that is left goes to the least loaded."""
    owned: list[list[int]] = [[] for _ in range(workers)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        min(owned, key=lambda indices: sum(sizes[i] for i in indices)).append(index)
    return [sorted(indices) for indices in owned]


class Exchange:
    """Reduces the gradients of replicated variables. `owned` are those that this worker updates."""

    def __init__(self, variables: Sequence[Any], copies: Group) -> None:
        env = Env.get()
        self.config, self.cluster, self.variables = env.config, copies, variables
        self.sizes = [math.prod(variable.shape) for variable in variables]
        self.zero = self.config["zero.level"] if self.cluster.worker_num > 1 else ""
        if self.config["zero.level"] and not self.zero:
            env.info("ZeRO is off, since there is one worker.")
        self.shares = deal(self.sizes, self.cluster.worker_num)
        self.length = max(sum(self.sizes[i] for i in indices) for indices in self.shares)
        self.own = self.shares[self.cluster.worker_index] if self.zero else range(len(variables))
        self.owned = [variables[index] for index in self.own]

    def reduce(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The mean or sum over the workers, for the owned variables."""
        if self.cluster.worker_num == 1:
            return list(gradients)
        if self.zero == "v1":
            rows = tf.stack(
                [flattened([gradients[i] for i in own], self.length) for own in self.shares]
            )
            parts = [self._send(self.cluster.sum_own_row, part) for part in self._pieces(rows)]
            return shaped(tf.concat(parts, 0), self.owned)
        reduced: dict[int, tf.Tensor] = {}
        # The last layers' gradients are ready first.
        for group in reversed(fused_groups(self.sizes, self.config["communication.max_splits"])):
            members = [gradients[index] for index in group]
            total = self._send(self.cluster.sum, flattened(members))
            reduced |= dict(zip(group, shaped(total, members), strict=True))
        return [reduced[index] for index in self.own]

    def spread(self) -> None:
        """With ZeRO, give every worker the owners' new values."""
        if not self.zero:
            return
        own = flattened([variable.value for variable in self.owned], self.length)[None]
        rows = tf.concat([self.cluster.gather(part) for part in self._pieces(own)], 1)
        for worker, indices in enumerate(self.shares):
            if worker != self.cluster.worker_index:
                theirs = [self.variables[index] for index in indices]
                for variable, value in zip(theirs, shaped(rows[worker], theirs), strict=True):
                    variable.assign(value)

    def _pieces(self, rows: tf.Tensor) -> list[tf.Tensor]:
        count = min(self.config["communication.max_splits"], self.length)
        ends = [self.length * number // count for number in range(count + 1)]
        return list(tf.split(rows, np.diff(ends).tolist(), 1))

    def _send(self, collective: Any, values: tf.Tensor) -> tf.Tensor:
        is_mean = self.config["communication.gradients_reduce_method"] == "mean"
        weight = 1 / self.cluster.worker_num if is_mean else 1.0
        if not self.config["communication.fp16"]:
            return collective(values) * weight
        scale = self.config["communication.fp16_scale"]  # keeps small values above float16's least
        return (
            tf.cast(collective(tf.cast(values * (scale * weight), tf.float16)), tf.float32) / scale
        )


def average(variables: Sequence[Any], weight: float, workers: Group) -> None:
    """Give the variables the sum over the workers of `weight` times their values."""
    env, sizes = Env.get(), [math.prod(variable.shape) for variable in variables]
    for group in fused_groups(sizes, env.config["communication.max_splits"]) if sizes else ():
        members = [variables[index] for index in group]
        total = workers.sum(flattened([variable.value for variable in members]) * weight)
        for variable, value in zip(members, shaped(total, members), strict=True):
            variable.assign(value)
