"""The levels that a quantised weight can take."""

from typing import Any

from numpy.typing import NDArray

from mindspore_slb.packed.slb_file import Arrays, levels

__all__ = ["Arrays", "is_convolution", "levels"]


def is_convolution(name: str, values: NDArray[Any]) -> bool:
    return name.endswith("weight") and values.ndim == 4
