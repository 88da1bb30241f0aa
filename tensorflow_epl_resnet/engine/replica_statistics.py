"""Batch normalisation's statistics of one copy of the network, as one vector.

During an epoch each copy has its own, so a checkpoint inside an epoch stores those of every copy.
In a pipeline a worker leaves zeros for the other stages, and the workers' vectors are added.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_epl_resnet.engine.training import Training


def read(training: Training) -> NDArray[np.float64]:
    """Return this worker's statistics as one vector, with zeros for those of other stages."""
    segments = [np.zeros(0)]  # with --freeze-bn there are no others
    for variable, size in _list_segments(training):
        segments.append(np.zeros(size) if variable is None else variable.numpy())
    return np.concatenate(segments)


def assign(training: Training, vector: NDArray[Any]) -> None:
    """Set this worker's statistics from a vector of the form that `read` returns."""
    start = 0
    for variable, size in _list_segments(training):
        if variable is not None:
            variable.assign(vector[start : start + size].astype(np.float32))
        start += size


def _list_segments(training: Training) -> Iterator[tuple[Any | None, int]]:
    """Yield the variable and the size of each segment of the vector, in order.

    The variable is None if another stage of the pipeline holds it. With a moving average of the
    weights, each statistic is followed by its shadow, the second variable that the average keeps.
    """
    for variable in training.trainer.model.list_moving_statistics():
        size = variable.shape[0]
        is_local = training.trainer.has_variable(variable)
        yield (variable if is_local else None), size
        if training.average:
            yield (training.average.get_shadow(variable.path) if is_local else None), size
