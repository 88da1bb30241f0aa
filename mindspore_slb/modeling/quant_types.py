"""The levels that a quantised weight can take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]  # by parameter name


def levels(bits: int) -> NDArray[np.float32]:
    return np.linspace(-1, 1, 2**bits).astype(np.float32)


def is_convolution(name: str, values: NDArray[Any]) -> bool:
    return name.endswith("weight") and values.ndim == 4
