"""Other stages' weights: freed while a stage trains, and fetched to score the whole model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from tensorflow_epl_resnet.parallel import buffers
from tensorflow_epl_resnet.parallel.cluster import Cluster


def _assign_any_shape(variable: Any, value: tf.Tensor) -> None:
    """Assign a value of any shape. The variable keeps the handle that traced functions use."""
    tf.raw_ops.AssignVariableOp(resource=variable.value.handle, value=value, validate_shape=False)


class StageWeights:
    """Keeps the variables of other stages, the remote ones, empty to save memory.

    They have their values only inside `fetch_all`.
    """

    def __init__(self, cluster: Cluster, variables_by_stage: Sequence[Sequence[Any]]) -> None:
        """Find this worker's stage, and free the variables of all others at once."""
        self._cluster = cluster
        self._variables_by_stage = variables_by_stage
        # Workers take the stages in turn, so further workers form more copies of the pipeline.
        self._local_stage = cluster.worker_index % len(variables_by_stage)
        self._traced_broadcast = tf.function(self._broadcast_stage, autograph=False)

        self._remote_variables: list[Any] = []
        for stage, variables in enumerate(variables_by_stage):
            if stage != self._local_stage:
                self._remote_variables.extend(variables)
        # A variable that this stage shares with another one counts as local.
        local_ids = {id(variable) for variable in variables_by_stage[self._local_stage]}
        self._remote_ids = {id(variable) for variable in self._remote_variables} - local_ids
        self._free_remote_variables()

    def is_remote(self, variable: Any) -> bool:
        return id(variable) in self._remote_ids

    @contextmanager
    def fetch_all(self) -> Iterator[None]:
        """Fill the remote variables until the context ends. Every worker must enter it."""
        for stage, variables in enumerate(self._variables_by_stage):
            values = self._traced_broadcast(stage)
            if stage != self._local_stage:
                for variable, value in zip(variables, values, strict=True):
                    _assign_any_shape(variable, value)
        yield
        self._free_remote_variables()

    def _free_remote_variables(self) -> None:
        for variable in self._remote_variables:
            _assign_any_shape(variable, tf.zeros(0, variable.dtype))

    def _broadcast_stage(self, stage: int) -> list[tf.Tensor]:
        """Return on every worker the values of a stage's variables.

        They come from the stage's first worker, whose index is the stage's own. The broadcast is a
        sum to which all other workers add zeros.
        """
        variables = self._variables_by_stage[stage]
        if self._cluster.worker_index == stage:
            contribution = buffers.pack([variable.value for variable in variables])
        else:
            contribution = tf.zeros(sum(buffers.count_elements(variables)))
        return buffers.unpack(self._cluster.sum(contribution), variables)
