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


def test_a_faint_sign_is_less_doubtful_than_a_structure_with_an_unsure_border():
    faint, unseen = measure(*[(0.05, 0)] * 100)
    structure, _ = measure(*[(0.95, 0)] * 8, *[(0.45, 0)] * 4)
    nearly, _ = measure((0.49, 0), (0.1, 0))
    assert np.isnan(unseen)
    assert [faint, structure, nearly] == pytest.approx([0.05, 1 - 15.2 / 17.4, 0.49])


def test_a_mask_that_wins_with_less_than_a_half_is_not_taken_for_empty():
    assert measure((0.4, 0.3)) == pytest.approx([1, 0.3])
