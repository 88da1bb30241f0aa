"""The part of a plan that shapes the network: each level's stride, kernel and width.

The rules follow nnU-Net's. Pooling makes the voxels more alike in their sides, so an axis with
coarse voxels is neither halved nor convolved along until the other axes have caught up with it.
Settings write a stride or a kernel with a digit for each axis, such as "221".
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.config import Config

_MAX_UNHALVED_SIDE = 7  # voxels; an axis must be longer to be halved
_MAX_HALVED_SPACING = 2  # times the finest spacing
_MAX_CONVOLVED_SPACING = 1.5  # times the median spacing
_SHALLOW_STRIDES = 3  # after these, a further level must halve at least two axes
_SHALLOW_LEVELS = 3  # a deeper network ends in the largest width


def _to_digits(numbers: Iterable[float]) -> str:
    return "".join(str(int(number)) for number in numbers)


def choose_strides(config: Config, patch: NDArray[np.float64], max_levels: int) -> tuple[str, ...]:
    """Return the stride from each level to the next, for a patch with those sides in voxels.

    Each stride halves the axes that are long enough and whose voxels are about the finest. Levels
    are added until too few axes can be halved, unless the given widths or kernels fix their number.
    """
    # This is 0 unless the user has given --widths or --kernels, which have a value for each level.
    given_levels = len(config.widths or config.kernels)
    is_patch_given = "input_shape" in config.origins
    spacing = np.array(config.spacing)
    strides: list[str] = []
    while len(strides) + 1 < (given_levels or max_levels):
        can_halve = patch > _MAX_UNHALVED_SIDE
        if is_patch_given:  # a planned patch is rounded up afterwards
            can_halve &= patch % 2 == 0
        finest_spacing = spacing[can_halve].min(initial=np.inf)
        is_halved = can_halve & (spacing < _MAX_HALVED_SPACING * finest_spacing)

        min_halved_axes = 1 if len(strides) < _SHALLOW_STRIDES else 2
        # There is always a first stride, and a given number of levels is always reached.
        if strides and not given_levels and np.count_nonzero(is_halved) < min_halved_axes:
            break
        stride = np.where(is_halved, 2, 1)
        strides.append(_to_digits(stride))
        patch = patch / stride
        spacing = spacing * stride
    return tuple(strides)


def choose_kernels(config: Config) -> tuple[str, ...]:
    """Return each level's kernel size along x, y and z, given the strides.

    Along an axis it is 1, and 3 from the first level at which that axis is about as fine as the
    others. The deepest level convolves along all axes. A flat plan has 331 at every level.
    """
    if config.flat:
        return ("331",) * (len(config.strides) + 1)
    spacing = np.array(config.spacing)
    is_convolved = np.zeros(3, bool)
    kernels = []
    for stride in config.strides:
        is_convolved |= spacing < _MAX_CONVOLVED_SPACING * np.median(spacing)
        kernels.append(_to_digits(np.where(is_convolved, 3, 1)))
        spacing = spacing * [int(digit) for digit in stride]
    return (*kernels, "333")


def choose_widths(allowed_widths: tuple[int, ...], levels: int) -> tuple[int, ...]:
    """Return each level's number of channels. Levels beyond the allowed ones repeat the last."""
    widths = [allowed_widths[min(level, len(allowed_widths) - 1)] for level in range(levels)]
    if levels > _SHALLOW_LEVELS:
        widths[-1] = allowed_widths[-1]
    return tuple(widths)
