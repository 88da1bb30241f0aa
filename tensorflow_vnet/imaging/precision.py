"""Whether a scan may be segmented in bfloat16, which is quicker than float32 but rounds more.

That depends on the network, the scan and the CPU. So a few of each scan's windows run in both.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.labels import Labels

Floats = NDArray[np.float32]
Forward = Callable[[Floats], Any]  # from volumes to logits

TRIAL_WINDOWS = 4
MIN_WINDOWS = 64  # for a scan with fewer, the trial would cost about what bfloat16 saves
_MAX_CHANGED_SHARE = 0.001  # of the voxels
_MAX_LOGIT_ERROR = 0.05  # as a share of the largest logit; it also holds where no label is in sight


def _count_changed_voxels(labels: Labels, exact: Floats, rounded: Floats) -> int:
    """Return how many voxels get other labels from the `rounded` logits than from the `exact`."""
    if labels.are_regions:
        return int(((exact > 0) != (rounded > 0)).any(-1).sum())
    return int((exact.argmax(-1) != rounded.argmax(-1)).sum())


def agree(labels: Labels, float32: Forward, bfloat16: Forward, windows: Sequence[Floats]) -> bool:
    """Return whether a network gives these windows nearly the same result in both precisions."""
    changed_voxels = 0
    voxels = 0
    for window in windows:
        batch = np.ascontiguousarray(window[None])
        exact = float32(batch)
        rounded = bfloat16(batch)
        allowed_error = _MAX_LOGIT_ERROR * np.abs(exact).max()
        if not np.abs(rounded - exact).max() <= allowed_error:  # written so that NaN fails too
            return False
        changed_voxels += _count_changed_voxels(labels, exact, rounded)
        voxels += exact[..., 0].size
    return changed_voxels <= _MAX_CHANGED_SHARE * voxels
