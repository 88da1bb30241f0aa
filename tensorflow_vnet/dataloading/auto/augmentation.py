"""Random changes to a training patch: of its pose and of its intensities."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from tensorflow_vnet.config import Config

Pose = tuple[NDArray[np.float64], NDArray[np.float64]]


def random_pose(config: Config, random: np.random.Generator) -> Pose:
    """A matrix from a patch's voxel offsets to the scan's, and a shift of under a voxel."""
    flips, shift = np.ones(3), np.zeros(3)
    flips[config.flipped_axes] = random.choice((-1, 1), len(config.flipped_axes))
    if random.random() < 0.3:  # as sharp as the scans that are predicted
        return np.diag(flips), shift
    scales = np.exp(random.uniform(-0.15, 0.15) + random.uniform(-0.07, 0.07, 3))
    degrees = random.uniform(-15, 15, 3)
    if (axis := config.slice_axis) is not None:
        # Such slices often follow an organ, so their sides point anywhere.
        limit = 180 if "x" in config.flip_axes and random.random() < 0.4 else 30
        degrees, scales = np.eye(3)[axis] * random.uniform(-limit, limit), scales**1.5
        scales[axis] = 1
        if random.random() < 0.6:  # blended slices, as in a scan that has been resampled
            scales[axis], shift[axis] = np.exp(random.uniform(-0.4, 0.4)), random.uniform(-0.5, 0.5)
    turn, spacing = Rotation.from_rotvec(degrees, degrees=True).as_matrix(), config.spacing
    return np.asarray(turn * spacing / np.reshape(spacing, (3, 1)) * scales * flips), shift


def random_intensities(
    config: Config, values: NDArray[np.float32], is_ct: bool, random: np.random.Generator
) -> NDArray[np.float32]:
    """Change one normalised channel. Hounsfield units mean something, so CT changes less."""
    strength = 0.4 if is_ct else 1.0
    if random.random() < 0.2:  # as a scan with larger voxels looks once it is resampled
        sigmas = random.uniform(0.4, 1.0) * min(config.spacing) / np.array(config.spacing)
        values = ndimage.gaussian_filter(values, sigmas, truncate=2.5)
    if random.random() < 0.3 and (spread := float(np.ptp(values))) > 0:
        mean, deviation = values.mean(), values.std()
        power = float(np.exp(strength * random.uniform(-0.4, 0.4)))
        values = ((values - values.min()) / spread) ** power
        values = (values - values.mean()) * (deviation / values.std()) + mean
    if random.random() < 0.15:
        values = values + random.standard_normal(values.shape, np.float32) * random.uniform(0, 0.12)
    gain, offset = (strength * random.uniform(-0.2, 0.2) for _ in range(2))
    return values * (1 + gain) + offset
