"""Each label's probabilities on the scan's grid, from a network whose answer is known."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK
from scipy import ndimage, special

from common.errors import UsageError
from common.logging import Log
from common.manifests import Manifest
from tensorflow_vnet import APP
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import pairing
from tensorflow_vnet.deploy import predictions, segmenter
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.imaging.files import volumes
from tensorflow_vnet.imaging.predictor import Predictor
from tests.tensorflow_vnet.scans import labels_of, save

LABELS = labels_of("bright", "../dark")
SLOPES = np.array([0, 6, -6], np.float32)
BIASES = np.array([3, 0, 0], np.float32)
PATCHES = Config(fit="patch", input_shape=(8, 8, 8), spacing=(1, 1, 1), normalization=("zscore",))
STORED = {"app": APP, "loss": "dice", "preprocessing": {"modalities": ["MRI"]}}
WEIGHTS = Weights(Path(), Manifest.read(STORED | LABELS.to_manifest(), Path("manifest.json")))
VALUES = ndimage.zoom(np.random.default_rng(0).normal(size=(5, 4, 3)), 4).astype(np.float32)
TURNED = np.array([[0, -1, 0, 5], [1, 0, 0, 6], [0, 0, -1, 7], [0, 0, 0, 1]], float)


def build_predictor(config, labels=LABELS):
    first_output = len(labels) - labels.outputs
    return Predictor(config, labels, [lambda batch: (batch * SLOPES + BIASES)[..., first_output:]])


def segment(config, affine, labels=LABELS):
    predictor = build_predictor(replace(config, probabilities=True), labels)
    return segmenter.segment(predictor, WEIGHTS, volumes.create_from_array(VALUES, affine))


def compute_logits():
    return ((VALUES - VALUES.mean()) / VALUES.std())[..., None] * SLOPES + BIASES


@pytest.mark.parametrize("config", [PATCHES, Config(fit="pad", input_shape=(24, 24, 24))])
def test_maps_are_the_softmax_on_the_files_axes(config):
    result = segment(config, TURNED)
    expected = special.softmax(compute_logits(), -1)
    for label in (1, 2):
        probabilities = result.probability(LABELS.names[label])
        np.testing.assert_allclose(probabilities, expected[..., label], atol=1.1e-4)


def test_regions_have_their_sigmoids():
    result = segment(PATCHES, TURNED, replace(LABELS, order=(1, 2)))
    expected = special.expit(compute_logits()[..., 1])
    np.testing.assert_allclose(result.probability("bright"), expected, atol=1.1e-4)


def test_resampled_and_turned_maps_give_the_mask():
    thick_slices = replace(PATCHES, spacing=(1, 1, 4))
    result = segment(thick_slices, TURNED @ np.diag([5, 0.7, 0.7, 1]))
    maps = np.stack([result.probability(name) for name in LABELS.names[1:]])
    assert set(np.unique(result.mask)) == {0, 1, 2}
    np.testing.assert_array_equal(np.stack([1 - maps.sum(0), *maps]).argmax(0), result.mask)


def test_maps_that_were_not_asked_for_are_not_kept():
    scan = volumes.create_from_array(VALUES, TURNED)
    with pytest.raises(UsageError, match="probabilities=True"):
        segmenter.segment(build_predictor(PATCHES), WEIGHTS, scan).probability("bright")


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
def test_written_maps_lie_on_the_scan_and_are_not_taken_for_masks(tmp_path, suffix):
    scan = SimpleITK.ReadImage(save(tmp_path / "drawn.nii", VALUES, TURNED))
    SimpleITK.WriteImage(scan, tmp_path / f"a{suffix}")
    out = tmp_path / "out"
    predictor = build_predictor(replace(PATCHES, probabilities=True))
    predictions.write(predictor, WEIGHTS, [tmp_path / f"a{suffix}"], out, Log())

    names = sorted(path.name for path in out.glob("a.probabilities/[!.]*"))
    assert names == [f"%2E.%2Fdark{suffix}", f"bright{suffix}"]
    written = SimpleITK.ReadImage(out / "a.probabilities" / names[1])
    assert written.IsSameImageGeometryAs(scan)
    expected = special.softmax(compute_logits(), -1)[..., 1]
    np.testing.assert_allclose(SimpleITK.GetArrayFromImage(written).T, expected, atol=1.1e-4)
    assert list(pairing.index_by_stem(out)) == ["a"]
