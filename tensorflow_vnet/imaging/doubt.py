"""How much to doubt a mask: one minus the Dice that the network's own probabilities expect.

They are means over windows, mirror images and networks, so disagreement raises the doubt too.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.labels import Labels

_FAINT = 0.02  # smaller probabilities add up over a large scan, and mean nothing


class Doubt:
    def __init__(self, labels: Labels) -> None:
        self._first = 0 if labels.are_regions else 1
        self._sums = np.zeros((2, len(labels) - 1))  # the Dice's numerator and denominator

    def add(self, plane: NDArray[np.float32]) -> NDArray[np.float32]:
        """Count a plane of probabilities, and pass it on."""
        own = plane[..., self._first :]
        *_, labels = places = np.nonzero(own > _FAINT)
        chances, count = own[places], self._sums.shape[1]
        is_inside = chances > 0.5
        self._sums[0] += np.bincount(labels, 2 * chances * is_inside, count)
        self._sums[1] += np.bincount(labels, chances + is_inside, count)
        return plane

    def by_label(self, kept: NDArray[Any] | None = None) -> NDArray[np.float64]:
        """`kept` is the share of each label that was left once stray parts were erased."""
        with np.errstate(invalid="ignore"):
            dice = self._sums[0] / self._sums[1]
        return np.asarray(1 - (dice if kept is None else dice * 2 * kept[1:] / (1 + kept[1:])))
