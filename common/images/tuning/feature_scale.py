"""The one scaling of a network's features, for all that fits to them or compares them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_EPSILON = 1e-12  # for features that are all constant


def compute_feature_scale(features: NDArray[Any]) -> NDArray[Any]:
    """Return a divisor for each column of [images, features], which half standardises it.

    Each variance is raised by the mean of all. So weak features gain a say, as they do in full
    standardisation, but nearly dead ones are not blown up into noise.
    """
    variance = features.var(0)
    return np.asarray(np.sqrt(variance + variance.mean()) + _EPSILON)
