"""Reading and writing overlap with the network, and each scan still gets its own mask."""

import threading
from dataclasses import replace

import nibabel
import numpy as np
import pytest

from common.errors import UsageError
from common.logging import Log
from tensorflow_vnet.deploy import predictions, segmenter
from tensorflow_vnet.imaging import prefetching
from tensorflow_vnet.imaging.files import volumes
from tests.tensorflow_vnet.deploy.test_probabilities import (
    PATCHES,
    VALUES,
    WEIGHTS,
    build_predictor,
)
from tests.tensorflow_vnet.scans import save


def test_one_item_is_worked_on_ahead_and_no_more():
    started = [threading.Event() for _ in range(4)]

    def double(item):
        started[item].set()
        return 2 * item

    results = prefetching.map_ahead(double, range(4))
    assert next(results) == 0
    assert started[1].wait(timeout=60) and not started[2].is_set()
    assert list(results) == [2, 4, 6]


@pytest.fixture
def scans(tmp_path):
    """A folder of four scans, the third of them damaged."""
    for shift, name in enumerate("abd"):
        save(tmp_path / "scans" / f"{name}.nii", np.roll(VALUES, 3 * shift, axis=0))
    (tmp_path / "scans" / "c.nii").write_bytes(b"damaged")
    return tmp_path / "scans"


def test_a_damaged_scan_is_skipped_and_the_others_keep_their_masks(scans, tmp_path):
    predictor = build_predictor(replace(PATCHES, skip_bad_files=True))
    predictions.write(predictor, WEIGHTS, [scans], tmp_path / "out", Log())
    masks = sorted(tmp_path.glob("out/*.nii"))
    assert [path.stem for path in masks] == ["a", "b", "d"]
    for path in masks:
        alone = segmenter.segment(predictor, WEIGHTS, volumes.read(scans / path.name))
        np.testing.assert_array_equal(nibabel.load(path).get_fdata(), alone.mask)


def test_a_damaged_scan_ends_the_run_after_those_before_it(scans, tmp_path):
    with pytest.raises(UsageError, match=r"c\.nii"):
        predictions.write(build_predictor(PATCHES), WEIGHTS, [scans], tmp_path / "out", Log())
    assert sorted(path.stem for path in tmp_path.glob("out/*.nii")) == ["a", "b"]


def test_a_failure_to_write_is_not_lost_in_its_thread(scans, tmp_path, monkeypatch):
    def fail(*_):
        raise UsageError("the disk is full")

    monkeypatch.setattr(predictions.editable_files, "write_or_divert", fail)
    with pytest.raises(UsageError, match="disk is full"):
        predictions.write(build_predictor(PATCHES), WEIGHTS, [scans], tmp_path / "out", Log())
