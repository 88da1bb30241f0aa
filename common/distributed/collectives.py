"""Collective operations that are built from a process group's sum."""

import numpy as np

from common.protocols import ProcessGroup


def broadcast_from_main(group: ProcessGroup, value: float) -> float:
    """Return rank 0's value on every rank, since machines may round differently."""
    group.barrier()
    # The other ranks add 0, so the sum is rank 0's value.
    contribution = value if group.is_main else 0
    return float(group.all_reduce_sum(np.array([contribution], float))[0])
