"""An empty mask is as doubtful as the label is likely."""

import numpy as np
import pytest

from tensorflow_vnet.imaging.doubt import Doubt
from tests.tensorflow_vnet.scans import labels_of


def measure(*voxels):
    """Return the doubts of a plane whose voxels have these probabilities of the two labels."""
    doubt = Doubt(labels_of("a", "b"))
    doubt.add(np.float32([[[1 - sum(voxel), *voxel] for voxel in voxels]]))
    doubt.add(np.float32([[[1, 0, 0]]]))
    return doubt.compute_by_label()


def test_faint_signs_are_less_doubtful_than_a_sure_structure_and_a_near_miss_is_more():
    haze, unseen = measure(*[(0.03, 0)] * 900)
    spot, _ = measure((0.3, 0), *[(0.1, 0)] * 6)
    structure, _ = measure(*[(0.95, 0)] * 8, *[(0.2, 0)] * 4)
    near_miss, _ = measure(*[(0.45, 0)] * 60)
    assert np.isnan(unseen)
    assert spot < haze < structure < near_miss
    assert [haze, structure, near_miss] == pytest.approx([0.015, 1 - 15.2 / 16.4, 0.225])


def test_a_mask_that_wins_with_less_than_a_half_is_not_taken_for_empty():
    winner, loser = measure((0.4, 0.3))
    assert winner == 1 and loser < 0.01
