"""bfloat16 is used for a scan only where a trial shows that it does no harm."""

import ml_dtypes
import numpy as np
import pytest
from scipy import ndimage

from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging.files import volumes
from tensorflow_vnet.imaging.predictor import Predictor
from tests.tensorflow_vnet.scans import labels_of

CONFIG = Config(fit="patch", input_shape=(16, 16, 16), spacing=(1, 1, 1), normalization=("zscore",))
VALUES = ndimage.zoom(np.random.default_rng(0).normal(size=(6, 6, 6)), 8, order=1)
VALUES[:24] = 0  # blank windows prove nothing


def exact(batch):
    return batch * np.float32([0, 4]) + np.float32([3, 0])


def rounded(batch):
    return exact(batch).astype(ml_dtypes.bfloat16).astype(np.float32)


def segment(values, quick_network):
    """Return the prediction, and the number of windows that `quick_network` has run."""
    windows = []

    def counted(batch):
        windows.extend(batch)
        return quick_network(batch)

    predictor = Predictor(CONFIG, labels_of("a"), [exact], bfloat16_networks=[counted])
    return predictor.segment(volumes.create_from_array(values, np.eye(4)), ["MRI"]), len(windows)


def test_harmless_rounding_runs_a_large_scan():
    prediction, windows = segment(VALUES, rounded)
    assert windows > 40 and not prediction.remarks


def test_a_small_scan_is_not_worth_a_trial():
    assert segment(VALUES[24:, :24, :24], rounded)[1] == 0


@pytest.mark.parametrize(
    "harmful",
    [
        lambda batch: exact(batch) + np.float32([0, 0.14]),  # a small error that moves borders
        lambda batch: exact(batch) * 2,  # a large one that moves none
        lambda batch: exact(batch) * np.nan,
    ],
)
def test_harm_gives_float32_and_a_remark(harmful):
    prediction, windows = segment(VALUES, harmful)
    assert windows <= 4 and "float32" in prediction.remarks[0]
    expected, _ = segment(VALUES, exact)
    np.testing.assert_array_equal(prediction.mask.codes, expected.mask.codes)
