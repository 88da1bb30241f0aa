"""Random changes to a training patch: of its pose and of its intensities."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from tensorflow_vnet.config import Config

Floats = NDArray[np.float64]

_FLIP_ONLY_PROBABILITY = 0.3  # such patches are as sharp as the scans that are predicted
_MAX_LOG_ZOOM = 0.15  # of all axes together
_MAX_LOG_STRETCH = 0.07  # of each axis on its own
_MAX_DEGREES = 15  # around each axis

# Thick slices only turn in their plane. They often follow an organ, so their sides point anywhere.
_MAX_IN_PLANE_DEGREES = 30
_ANY_ANGLE_PROBABILITY = 0.4
_IN_PLANE_SCALE_POWER = 1.5
_BLEND_PROBABILITY = 0.6  # of blending neighbouring slices, as in a scan that has been resampled
_MAX_LOG_SLICE_STRETCH = 0.4

_CT_STRENGTH = 0.4  # Hounsfield units mean something, so CT changes less
_BLUR_PROBABILITY = 0.2  # as a scan with larger voxels looks once it is resampled
_BLUR_SIGMAS = (0.4, 1.0)  # in voxels of the finest axis
_BLUR_RADIUS = 2.5  # in sigmas
_GAMMA_PROBABILITY = 0.3
_MAX_LOG_GAMMA = 0.4
_NOISE_PROBABILITY = 0.15
_MAX_NOISE_DEVIATION = 0.12
_MAX_GAIN_CHANGE = 0.2
_MAX_OFFSET = 0.2


class Pose(NamedTuple):
    matrix: Floats  # from offsets in a patch to offsets in the scan, in voxels
    shift: Floats  # of the patch's centre, by less than a voxel


def draw_pose(config: Config, random: np.random.Generator) -> Pose:
    """Draw a patch's flips, scales and rotation.

    Scans with thick slices, which are stacked along `config.slice_axis`, rotate only within the
    plane of those slices.
    """
    flips = np.ones(3)
    flips[config.flipped_axes] = random.choice((-1, 1), len(config.flipped_axes))
    shift = np.zeros(3)
    if random.random() < _FLIP_ONLY_PROBABILITY:
        return Pose(np.diag(flips), shift)

    log_zoom = random.uniform(-_MAX_LOG_ZOOM, _MAX_LOG_ZOOM)
    scales = np.exp(log_zoom + random.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH, 3))
    degrees = random.uniform(-_MAX_DEGREES, _MAX_DEGREES, 3)
    axis = config.slice_axis
    if axis is not None:
        # A rotation by any angle can swap left and right, so it needs flips along x to be allowed.
        takes_any_angle = "x" in config.flip_axes and random.random() < _ANY_ANGLE_PROBABILITY
        max_degrees = 180 if takes_any_angle else _MAX_IN_PLANE_DEGREES
        # The rotation vector points along the slices' axis, so the other two angles are 0.
        degrees = np.eye(3)[axis] * random.uniform(-max_degrees, max_degrees)
        scales = scales**_IN_PLANE_SCALE_POWER
        scales[axis] = 1
        if random.random() < _BLEND_PROBABILITY:
            scales[axis] = np.exp(random.uniform(-_MAX_LOG_SLICE_STRETCH, _MAX_LOG_SLICE_STRETCH))
            shift[axis] = random.uniform(-0.5, 0.5)

    rotation_in_mm = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    # Convert an offset from voxels to mm, rotate it, and convert it back to voxels.
    rotation_in_voxels = rotation_in_mm * config.spacing / np.reshape(config.spacing, (3, 1))
    return Pose(np.asarray(rotation_in_voxels * scales * flips), shift)


def apply_gamma(values: NDArray[np.float32], gamma: float) -> NDArray[np.float32]:
    """Change the contrast by a power curve, and keep the mean and the standard deviation."""
    curved = ((values - values.min()) / float(np.ptp(values))) ** gamma
    return np.asarray((curved - curved.mean()) * (values.std() / curved.std()) + values.mean())


def vary_intensities(
    config: Config, values: NDArray[np.float32], random: np.random.Generator, *, is_ct: bool
) -> NDArray[np.float32]:
    """Return one normalised channel of a patch with random changes of intensity.

    Blur, gamma and noise each apply by chance, and a gain and an offset always. With `is_ct`, the
    gamma, the gain and the offset are weaker.
    """
    strength = _CT_STRENGTH if is_ct else 1.0
    if random.random() < _BLUR_PROBABILITY:
        # The blur is equally wide in mm along all axes. `config.spacing` is a voxel's size in mm.
        sigmas = random.uniform(*_BLUR_SIGMAS) * min(config.spacing) / np.array(config.spacing)
        values = ndimage.gaussian_filter(values, sigmas, truncate=_BLUR_RADIUS)
    if random.random() < _GAMMA_PROBABILITY and np.ptp(values) > 0:
        gamma = float(np.exp(strength * random.uniform(-_MAX_LOG_GAMMA, _MAX_LOG_GAMMA)))
        values = apply_gamma(values, gamma)
    if random.random() < _NOISE_PROBABILITY:
        noise = random.standard_normal(values.shape, np.float32)
        values = values + noise * random.uniform(0, _MAX_NOISE_DEVIATION)
    gain = 1 + strength * random.uniform(-_MAX_GAIN_CHANGE, _MAX_GAIN_CHANGE)
    offset = strength * random.uniform(-_MAX_OFFSET, _MAX_OFFSET)
    return values * gain + offset
