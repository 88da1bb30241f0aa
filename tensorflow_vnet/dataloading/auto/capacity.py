"""How large a network, a patch and a training a plan may choose on a device.

The *plan* is the settings of a training on patches, such as the spacing and the patch size, which
are derived from the data.
"""

import math
from typing import NamedTuple

STEPS = 2500  # on a CPU, for a few labels
_FEW_LABELS = 6  # beyond these, the steps grow with the square root of the number of labels

_CPU_PATCH_VOXELS = 1 << 17
_CPU_PATCH_PIXELS = 192 * 192
_CPU_FIRST_WIDTH = 16
_CPU_LATER_WIDTHS = (32, 64, 96, 128)

# For thin labels in flat images, on a CPU:
_THIN_PATCH_PIXELS = 96 * 96
_THIN_BATCH_PIXELS = 5 * _THIN_PATCH_PIXELS
_THIN_MIN_BATCH_SIZE = 4
_THIN_MAX_BATCH_SIZE = 8
_THIN_LATER_WIDTHS = (24, 32, 48, 64)
_THIN_STEPS_FACTOR = 3

_GPU_STEPS_FACTOR = 4
_GPU_WIDTHS = (32, 64, 128, 256, 320, 320)
_GPU_MAX_BATCH_VOXELS = 1 << 23
_GPU_MAX_PATCH_PIXELS = 512 * 512
_GPU_MAX_FLAT_BATCH_SIZE = 12
_USABLE_MEMORY_SHARE = 0.6  # the rest is for cuDNN's workspace and for fragments
# What a voxel of a batch takes in a training step:
_BYTES_PER_CHANNEL = 120  # of the network's first level, in 16 bits
_BYTES_PER_OUTPUT = 48


class Capacity(NamedTuple):
    patch_voxels: int
    batch_voxels: int
    widths: tuple[int, ...]  # the channels of each level of the deepest network allowed
    steps: int
    min_batch_size: int = 2
    max_batch_size: int = 4


def estimate(gpu_bytes: int, label_count: int, *, is_16_bit: bool = True) -> Capacity:
    """Return the largest patch, batch and network, and the number of steps, for a device.

    On a GPU, its memory of `gpu_bytes` sets the sizes. On a CPU, where `gpu_bytes` is 0, they are
    fixed so that training takes a bearable time. `is_16_bit` says that activations take two bytes.
    """
    label_factor = math.sqrt(max(1, label_count / _FEW_LABELS))
    # Rounded to hundreds.
    steps = int(round(STEPS * label_factor, -2))
    if not gpu_bytes:
        first_width = _CPU_FIRST_WIDTH
        if label_count > first_width:  # fewer channels than labels cannot tell them apart
            first_width *= 2
        widths = (first_width, *_CPU_LATER_WIDTHS)
        # Here and on a GPU, a batch has room for two patches of the largest size.
        return Capacity(_CPU_PATCH_VOXELS, 2 * _CPU_PATCH_VOXELS, widths, steps)

    bytes_per_channel = _BYTES_PER_CHANNEL if is_16_bit else 2 * _BYTES_PER_CHANNEL
    bytes_per_voxel = bytes_per_channel * _GPU_WIDTHS[0] + _BYTES_PER_OUTPUT * label_count
    fitting_voxels = int(_USABLE_MEMORY_SHARE * gpu_bytes / bytes_per_voxel)
    batch_voxels = min(fitting_voxels, _GPU_MAX_BATCH_VOXELS)
    return Capacity(batch_voxels // 2, batch_voxels, _GPU_WIDTHS, _GPU_STEPS_FACTOR * steps)


def flatten(limits: Capacity, *, has_gpu: bool) -> Capacity:
    """Return the limits for a flat plan. Its patches have fewer voxels, so a GPU takes more."""
    if not has_gpu:
        return limits._replace(patch_voxels=_CPU_PATCH_PIXELS)
    patch_pixels = min(limits.patch_voxels, _GPU_MAX_PATCH_PIXELS)
    return limits._replace(patch_voxels=patch_pixels, max_batch_size=_GPU_MAX_FLAT_BATCH_SIZE)


def narrow(limits: Capacity, *, has_given_widths: bool) -> Capacity:
    """Return a CPU's flat limits for thin labels: more steps, each of which is far cheaper.

    Such labels are told by what is near them, so small patches and few channels suffice.
    """
    first_width = limits.widths[0]
    return Capacity(
        patch_voxels=_THIN_PATCH_PIXELS,
        batch_voxels=_THIN_BATCH_PIXELS,
        widths=(first_width, *(max(first_width, width) for width in _THIN_LATER_WIDTHS)),
        steps=limits.steps if has_given_widths else _THIN_STEPS_FACTOR * limits.steps,
        min_batch_size=_THIN_MIN_BATCH_SIZE,
        max_batch_size=_THIN_MAX_BATCH_SIZE,
    )
