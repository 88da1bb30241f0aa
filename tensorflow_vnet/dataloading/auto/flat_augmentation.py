"""Random changes to a patch of one slice: of its pose in the plane, and of its colours."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.auto.augmentation import Pose, apply_gamma

Floats = NDArray[np.float32]

_FLIP_ONLY_PROBABILITY = 0.5  # such patches are as sharp as the images that are predicted
_MAX_LOG_ZOOM = 0.25
_MAX_LOG_STRETCH = 0.1  # of each axis on its own
_MAX_DEGREES = 15
_ANY_ANGLE_PROBABILITY = 0.2

_BLUR_PROBABILITY = 0.15
_BLUR_SIGMAS = (0.4, 1.0)  # in pixels
_GAMMA_PROBABILITY = 0.3
_MAX_LOG_GAMMA = 0.4
_NOISE_PROBABILITY = 0.15
_MAX_NOISE_DEVIATION = 0.12
_MAX_LOG_GAIN = 0.25
_MAX_OFFSET = 0.2
_COLOUR_PROBABILITY = 0.7
_MAX_LOG_SATURATION = 0.4
_MAX_TINT = 0.1  # of each channel's gain and offset, and of what it takes from each other channel


def draw_pose(config: Config, random: np.random.Generator) -> Pose:
    """Draw a patch's flips, scales and rotation, all within its plane."""
    flipped_axes = [axis for axis in config.flipped_axes if axis < 2]
    matrix = np.eye(3)
    matrix[flipped_axes, flipped_axes] = random.choice((-1, 1), len(flipped_axes))
    if random.random() < _FLIP_ONLY_PROBABILITY:
        return Pose(matrix, shift=np.zeros(3))

    log_zoom = random.uniform(-_MAX_LOG_ZOOM, _MAX_LOG_ZOOM)
    scales = np.exp(log_zoom + random.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH, 2))
    # Only an image that may be flipped both ways has no upright.
    takes_any_angle = len(flipped_axes) == 2 and random.random() < _ANY_ANGLE_PROBABILITY
    angle = np.radians(random.uniform(-1, 1) * (180 if takes_any_angle else _MAX_DEGREES))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    spacing = np.array(config.spacing[:2])
    # Convert an offset from pixels to lengths, rotate it, and convert it back to pixels.
    matrix[:2, :2] = (rotation * spacing / spacing[:, None] * scales) @ matrix[:2, :2]
    return Pose(matrix, shift=np.zeros(3))


def _vary_colours(values: Floats, random: np.random.Generator) -> Floats:
    """Change the saturation and the hue of red, green and blue, as another camera or stain does."""
    channels = int(values.shape[-1])
    to_grey = np.full((channels, channels), 1 / channels)
    saturation = np.exp(random.uniform(-_MAX_LOG_SATURATION, _MAX_LOG_SATURATION))
    mixing = to_grey + saturation * (np.eye(channels) - to_grey)
    mixing += random.uniform(-_MAX_TINT, _MAX_TINT, mixing.shape)
    offsets = random.uniform(-_MAX_TINT, _MAX_TINT, channels)
    return np.asarray(values @ mixing.astype(np.float32) + offsets.astype(np.float32))


def vary_colour_image(values: Floats, random: np.random.Generator) -> Floats:
    """Return a normalised patch (x, y, 1, colour), changed at random.

    Blur, contrast and brightness change all colours alike, as focus and light do.
    """
    if random.random() < _BLUR_PROBABILITY:
        values = ndimage.gaussian_filter(values, random.uniform(*_BLUR_SIGMAS), axes=(0, 1))
    if random.random() < _GAMMA_PROBABILITY and np.ptp(values) > 0:
        values = apply_gamma(values, float(np.exp(random.uniform(-_MAX_LOG_GAMMA, _MAX_LOG_GAMMA))))
    if random.random() < _COLOUR_PROBABILITY:
        values = _vary_colours(values, random)
    if random.random() < _NOISE_PROBABILITY:
        noise = random.standard_normal(values.shape, np.float32)
        values = values + noise * random.uniform(0, _MAX_NOISE_DEVIATION)
    gain = float(np.exp(random.uniform(-_MAX_LOG_GAIN, _MAX_LOG_GAIN)))
    return values * gain + random.uniform(-_MAX_OFFSET, _MAX_OFFSET)
