"""How much to doubt a mask: one minus the Dice that the network's own probabilities expect.

If a voxel is in the true structure with probability p, the expected overlap is the sum of p inside
the mask, and the expected true size is the sum of p everywhere. The probabilities are means over
windows, mirror images and networks, so disagreement among those raises the doubt too.

An empty mask overlaps nothing, and yet it is right if the structure is absent. So its doubt is the
chance that the structure is there, for which the label's highest probability stands. A few faint
voxels are noise and no structure, so that chance is scaled down where the expected size is tiny.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.labels import Labels

_MIN_PROBABILITY = 0.02  # smaller ones add up over a large scan, and mean nothing
_SMALL_STRUCTURE_VOXELS = 27  # at this expected size, half of the highest probability counts


class Doubt:
    """Sums the expected Dice of each label but the background over the planes of one scan."""

    def __init__(self, labels: Labels) -> None:
        self._first_output = labels.first_foreground_output
        self._numerators = np.zeros(len(labels) - 1)
        self._denominators = np.zeros(len(labels) - 1)
        self._are_regions = labels.are_regions
        self._peaks = np.zeros(len(labels) - 1, np.float32)  # each label's highest probability
        self._is_in_mask = np.zeros(len(labels) - 1, bool)

    def add(self, plane: NDArray[np.float32]) -> NDArray[np.float32]:
        """Add a plane of probabilities (y, z, output) to the sums, and return it unchanged."""
        foreground = np.moveaxis(plane[..., self._first_output :], -1, 0)
        places = np.unravel_index(np.flatnonzero(foreground > _MIN_PROBABILITY), foreground.shape)
        # The first axis is the label, so this has the label of each probability that counts.
        labels = places[0]
        probabilities = foreground[places]
        mask = (probabilities > 0.5).astype(probabilities.dtype)
        label_count = len(self._numerators)
        self._numerators += np.bincount(labels, 2 * probabilities * mask, label_count)
        self._denominators += np.bincount(labels, probabilities + mask, label_count)
        np.maximum.at(self._peaks, labels, probabilities)
        self._is_in_mask |= self._peaks > 0.5
        if not self._are_regions:  # the likeliest of several labels may have less than a half
            is_open = ~self._is_in_mask[labels]
            rivals = plane[tuple(axis[is_open] for axis in places[1:])]
            is_likeliest = probabilities[is_open] == rivals.max(-1)
            self._is_in_mask[labels[is_open][is_likeliest]] = True
        return plane

    def compute_by_label(self, remaining_shares: NDArray[Any] | None = None) -> NDArray[np.float64]:
        """Return each label's doubt, which is NaN if there was no sign of the label.

        `remaining_shares` has the share of each label, with the background, that was left once its
        stray parts were erased. The Dice of the masks before and after is a further factor.
        """
        with np.errstate(invalid="ignore"):
            dice = self._numerators / self._denominators
        if remaining_shares is not None:
            shares = remaining_shares[1:]
            # The Dice of a mask with a part of it that has this share of its voxels.
            dice = dice * 2 * shares / (1 + shares)
        is_only_suspected = (self._peaks > 0) & ~self._is_in_mask
        # Without a mask, the denominator is only the expected size.
        size_factors = self._denominators / (self._denominators + _SMALL_STRUCTURE_VOXELS)
        return np.where(is_only_suspected, self._peaks * size_factors, 1 - dice)
