"""The kinds of quantisation, and the values that a weight can take."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]  # by parameter name


class QuantType(NamedTuple):
    bits: int  # of a convolution's weight
    activations: bool  # whether its input and output are rounded to 8 bits


FLOAT = "float"
QUANT_TYPES = {
    **{f"W{bits}{a8}": QuantType(bits, bool(a8)) for a8 in ("", "A8") for bits in (1, 2, 4)},
    FLOAT: QuantType(32, False),
}


def levels(bits: int) -> NDArray[np.float32]:
    return np.linspace(-1, 1, 2**bits).astype(np.float32)


def is_convolution(name: str, values: NDArray[Any]) -> bool:
    return name.endswith("weight") and values.ndim == 4
