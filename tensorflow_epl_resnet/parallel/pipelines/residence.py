"""Other stages' weights: freed while a stage trains, and fetched to score the whole model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from tensorflow_epl_resnet.parallel.cluster import Cluster
from tensorflow_epl_resnet.parallel.gradients import flattened, shaped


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
        length = sum(variable.value.shape.num_elements() for variable in variables)
        own = flattened([variable.value for variable in variables if is_holder], length)
        return shaped(self._cluster.sum(own), variables)

    @contextmanager
    def whole(self) -> Iterator[None]:
        for stage, variables in enumerate(self._by_stage):
            for variable, value in zip(variables, self._fetch(stage), strict=True):
                if stage != self._own:
                    _store(variable, value)
        yield
        self._free()
