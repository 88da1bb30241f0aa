"""How large a network, a patch and a training a plan may choose on a device."""

import math
from typing import NamedTuple

STEPS = 2500  # on a CPU, for a few labels
_FEW_LABELS = 6
_SHARE = 0.6  # of a GPU's memory; the rest is for cuDNN's workspace and for fragments
# Bytes that a voxel of a batch takes in a step, in 16 bits: for each channel of the first level,
# and for each output.
_FOR_A_CHANNEL, _FOR_AN_OUTPUT = 120, 48


class Capacity(NamedTuple):
    patch_voxels: int
    batch_voxels: int
    widths: tuple[int, ...]  # of the most levels that the network may have
    steps: int


def estimate(gpu_bytes: int, labels: int, is_half: bool = True) -> Capacity:
    """On a CPU, where `gpu_bytes` is 0, time is the limit. On a GPU, memory is."""
    steps = round(STEPS * math.sqrt(max(1, labels / _FEW_LABELS)), -2)
    if not gpu_bytes:
        first = 16 if labels <= 16 else 32  # fewer channels than labels cannot tell them apart
        return Capacity(1 << 17, 1 << 18, (first, 32, 64, 96, 128), int(steps))
    widths = (32, 64, 128, 256, 320, 320)
    cost = _FOR_A_CHANNEL * widths[0] * (1 if is_half else 2) + _FOR_AN_OUTPUT * labels
    voxels = min(int(_SHARE * gpu_bytes / cost), 1 << 23)
    return Capacity(voxels // 2, voxels, widths, 4 * int(steps))
