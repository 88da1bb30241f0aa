"""Lesions are counted as the manual says."""

import numpy as np
import pytest
import SimpleITK

from tensorflow_vnet.engine import lesions
from tensorflow_vnet.imaging.label_map import UNKNOWN
from tests.tensorflow_vnet.scans import indexed


def draw(text):
    """Return a row of voxels, in which # is the label and ? is unknown."""
    symbols = np.array([[list(text)]])
    mask = indexed(symbols == "#", 2)
    if "?" in text:
        mask.set(symbols == "?", 1, UNKNOWN)
    return mask


@pytest.mark.parametrize(
    ("truth", "predicted", "counts"),
    [
        ("###.#...", "..#...##", [2, 1, 2, 1]),
        ("#.#.#...", "#####...", [3, 3, 1, 0]),  # merged
        ("#####...", "#.#.#...", [1, 1, 3, 0]),  # split
        ("##......", "..##....", [1, 0, 1, 1]),  # side by side
        ("........", "........", [0, 0, 0, 0]),
        ("#..??..?", "#..##.##", [1, 1, 2, 1]),  # one lies wholly where nobody has looked
        (".#?#....", ".###....", [np.nan] * 4),  # scribbles
        ("..##?...", "..##....", [np.nan] * 4),
    ],
)
def test_the_matching_rule(truth, predicted, counts):
    np.testing.assert_array_equal(lesions.count(draw(predicted), draw(truth)), [counts])


def test_a_label_that_nobody_has_drawn_has_no_false_positives():
    truth = draw("....")
    truth.mark_unknown(1)
    assert np.isnan(lesions.count(draw(".#.."), truth)).all()


def test_hundreds_of_lesions_of_two_labels_are_counted_as_by_simpleitk():
    truth, predicted = np.random.default_rng(0).choice(3, (2, 24, 24, 24), p=[0.9, 0.05, 0.05])

    def count_pieces(mask, other):
        image = SimpleITK.GetImageFromArray(mask.view(np.uint8))
        labeller = SimpleITK.ConnectedComponentImageFilter()
        labeller.FullyConnectedOn()
        pieces = SimpleITK.GetArrayFromImage(labeller.Execute(image))
        return pieces.max(), len(set(pieces[mask & other]))

    rows = lesions.count(indexed(predicted, 3), indexed(truth, 3))
    for label, row in enumerate(rows, start=1):
        true, detected = count_pieces(truth == label, predicted == label)
        claimed, right = count_pieces(predicted == label, truth == label)
        assert true > 200 and row.tolist() == [true, detected, claimed, claimed - right]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [([1] * 30 + [2], False), ([0] * 30 + [1, 4], True), ([0, 0], False), ([np.nan], False)],
)
def test_an_organ_with_one_stray_piece_gets_no_lesion_scores(pieces, expected):
    assert lesions.comes_in_pieces(np.array(pieces, float)[:, None]) == expected
