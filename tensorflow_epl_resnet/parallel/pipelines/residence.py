"""Other stages' weights: freed while a stage trains, and fetched to score the whole model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from tensorflow_epl_resnet.parallel.cluster import Cluster


def _store(variable: Any, value: tf.Tensor) -> None:
    """Unlike `assign`, this may change the shape. Traced functions keep their handle."""
    tf.raw_ops.AssignVariableOp(resource=variable.value.handle, value=value, validate_shape=False)


class Residence:
    def __init__(self, cluster: Cluster, by_stage: Sequence[Sequence[Any]]) -> None:
        self._cluster, self._by_stage = cluster, by_stage
        self._own = cluster.worker_index % len(by_stage)
        self._fetch = tf.function(self._of_stage, autograph=False)
        self._free()

    def _free(self) -> None:
        for stage, variables in enumerate(self._by_stage):
            for variable in variables if stage != self._own else ():
                _store(variable, tf.zeros(0, variable.dtype))

    def _of_stage(self, stage: int) -> list[tf.Tensor]:
        """Every worker gets the values that the first copy has."""
        variables, is_holder = self._by_stage[stage], self._cluster.worker_index == stage
        sizes = [variable.value.shape.num_elements() for variable in variables]
        flat = [tf.reshape(variable.value, [-1]) for variable in variables if is_holder]
        total = self._cluster.sum(tf.concat(flat, 0) if is_holder else tf.zeros(sum(sizes)))
        return list(map(tf.reshape, tf.split(total, sizes), (v.shape for v in variables)))

    @contextmanager
    def whole(self) -> Iterator[None]:
        for stage, variables in enumerate(self._by_stage):
            for variable, value in zip(variables, self._fetch(stage), strict=True):
                if stage != self._own:
                    _store(variable, value)
        yield
        self._free()
