"""Batch normalisation's statistics for the final weights, in place of their running averages."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from common import watchdog
from common.protocols import ProcessGroup

Batch = TypeVar("Batch")


def average_statistics(
    batches: Iterable[Batch],
    run_from_zero: Callable[[Batch], NDArray[Any]],
    decay: float,
    group: ProcessGroup,
) -> NDArray[np.float32]:
    """Return batch normalisation's statistics, averaged over all batches of all ranks.

    `run_from_zero` zeroes the running averages, runs one batch in training mode, and returns the
    running averages as one vector. Since an update is `decay * old + (1 - decay) * batch`, they are
    then that batch's statistics times 1 - `decay`. That factor is summed along with them, as a last
    element, so one division removes both it and the number of batches.
    """
    total: Any = 0
    for batch in batches:
        statistics_and_weight = np.append(run_from_zero(batch), 1 - decay)
        total = total + statistics_and_weight.astype(np.float64)
        watchdog.heartbeat()
    total = group.all_reduce_sum(total)
    return np.asarray(total[:-1] / total[-1], np.float32)
