"""Predicting on images, stacks and time series, with a network whose answer is known."""

import csv
from dataclasses import replace
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import surface_distance
import tifffile
from PIL import Image

from common.errors import UsageError
from common.logging import Log
from tensorflow_vnet.config import Config
from tensorflow_vnet.deploy import predictions, segmenter
from tensorflow_vnet.engine import surfaces
from tensorflow_vnet.imaging import time_series, windows
from tensorflow_vnet.imaging.files import profiles, volumes
from tensorflow_vnet.imaging.files.reading import Rules, Source
from tensorflow_vnet.imaging.label_map import LabelMap
from tensorflow_vnet.imaging.labels import Labels
from tensorflow_vnet.imaging.predictor import Predictor
from tensorflow_vnet.imaging.sequences import Channel

LABELS = Labels(("background", "spot"), (0, 255))
VOLUMES = Config(fit="patch", input_shape=(8, 8, 8), spacing=(1, 1, 1), normalization=("zscore",))
FLAT = replace(VOLUMES, flat=True, input_shape=(16, 16, 1), strides=("221", "221"))
WEIGHTS = SimpleNamespace(
    modalities=["grey"],
    record=SimpleNamespace(usual_labels=[]),
    check_fit=lambda *_: [],
    choose_reading_rules=lambda *_: Rules(),
    list_wanted_channels=lambda _: [Channel("grey")],
)


def build_predictor(config):
    """Return a predictor that finds what is brighter than a scan's mean."""
    return Predictor(config, LABELS, [lambda batch: batch * np.array([0, 20], np.float32)])


def draw_spots(count, shape=(21, 34)):
    """Return frames (frame, row, column) with a spot that grows, and that gets brighter."""
    frames = np.zeros((count, *shape), np.uint8)
    for number, frame in enumerate(frames):
        frame[2:9, 3 : 8 + number] = 100
        frame += 25 * number
    return frames, frames > frames.min((1, 2), keepdims=True)


def predict(config, scan, out):
    predictions.write(build_predictor(config), WEIGHTS, [scan], out, Log(unit="vol"))
    with (out / "volumes.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def segment(config, path):
    frames = time_series.read_frames(config, Source(path), ["grey"], Rules())
    return segmenter.segment_frames(build_predictor(config), WEIGHTS, frames)


def test_an_image_gets_a_png_of_its_upright_size_and_a_size_in_pixels(tmp_path):
    (image,), (spot,) = draw_spots(1)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(image).save(tmp_path / "photo.webp", lossless=True, exif=exif)
    config = replace(FLAT, probabilities=True)
    (row,) = predict(config, tmp_path / "photo.webp", tmp_path / "out")
    upright = np.rot90(spot, -1)
    assert np.array_equal(Image.open(tmp_path / "out/photo.png"), upright * 255)
    chances = tifffile.imread(tmp_path / "out/photo.probabilities/spot.tif")
    assert np.array_equal(chances.squeeze() > 0.5, upright)
    assert row["size_px"] == "35" and "volume_ml" not in row
    page = (tmp_path / "out/review.html").read_text()
    assert ">pixels<" in page and "sagittal" not in page

    result = segment(FLAT, tmp_path / "photo.webp")
    assert np.array_equal(result.mask, upright * 255)
    assert (result.sizes_px, result.volumes_ml) == ({"spot": 35}, {})


def test_an_image_that_is_shrunk_for_the_network_gets_a_mask_of_its_own_size(tmp_path):
    image = np.zeros((90, 160), np.uint8)
    image[:, :80] = 200
    Image.fromarray(image).save(tmp_path / "large.png")
    result = segment(replace(FLAT, image_side=24), tmp_path / "large.png")
    assert np.array_equal(result.mask > 0, image > 0)


@pytest.mark.parametrize(("size", "side"), [(5, 16), (21, 24), (1024, 1024), (1500, 1000)])
def test_a_flat_window_holds_a_whole_image_unless_that_is_very_large(size, side):
    assert windows.choose_shape(FLAT, (size, 16, 1)) == (side, 16, 1)


def test_a_stack_too_large_to_hold_by_slices_gets_the_same_result_by_lines(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(0, 255, (3, 21, 34), np.uint8)
    tifffile.imwrite(tmp_path / "noise.tif", frames, imagej=True, metadata={"axes": "ZYX"})
    config = replace(FLAT, image_side=18, mirror=True, probabilities=True)

    def smear(batch):  # along x, so that swapped axes would show
        return (batch + np.roll(batch, 1, axis=1)) * np.array([0, 20], np.float32)

    (scan,) = time_series.read_frames(config, Source(tmp_path / "noise.tif"), ["grey"], Rules())
    by_slices = Predictor(config, LABELS, [smear]).segment(scan, ["grey"])
    monkeypatch.setattr("tensorflow_vnet.imaging.predictor._MAX_SLICE_VALUES", 0)
    by_lines = Predictor(config, LABELS, [smear]).segment(scan, ["grey"])
    assert by_slices.mask.codes.any()
    assert np.array_equal(by_slices.mask.codes, by_lines.mask.codes)
    assert np.allclose(by_slices.build_map(1), by_lines.build_map(1), atol=1e-4)


@pytest.mark.parametrize("axes", ["ZYX", "TYX"])
def test_a_flat_network_takes_a_stack_page_by_page(tmp_path, axes):
    frames, spots = draw_spots(5)
    tifffile.imwrite(tmp_path / "cells.tif", frames, imagej=True, metadata={"axes": axes})
    rows = predict(FLAT, tmp_path / "cells.tif", tmp_path / "out")
    assert np.array_equal(tifffile.imread(tmp_path / "out/cells.tif"), spots * 255)
    sizes = spots.sum((1, 2)) if axes == "TYX" else [spots.sum()]
    assert [int(row["size_px"]) for row in rows] == list(sizes)
    assert np.array_equal(segment(FLAT, tmp_path / "cells.tif").mask > 0, spots)


def write_series(path, frame_count, time_unit):
    frames, spots = draw_spots(frame_count)
    image = nibabel.Nifti1Image(frames.T[:, :, None].repeat(3, 2), np.diag([-1, 1, 1, 1]))
    image.header.set_xyzt_units("mm", time_unit)
    nibabel.save(image, path)
    return spots.T[:, :, None].repeat(3, 2)


@pytest.mark.parametrize(("frame_count", "time_unit"), [(2, "sec"), (5, "unknown")])
def test_a_time_series_of_volumes_is_segmented_frame_by_frame(tmp_path, frame_count, time_unit):
    spots = write_series(tmp_path / "cine.nii.gz", frame_count, time_unit)
    rows = predict(VOLUMES, tmp_path / "cine.nii.gz", tmp_path / "out")
    assert np.array_equal(nibabel.load(tmp_path / "out/cine.nii.gz").dataobj, spots * 255)
    volumes_ml = spots.sum((0, 1, 2)) / 1000
    assert {int(row["frame"]): float(row["volume_ml"]) for row in rows} == pytest.approx(
        dict(enumerate(volumes_ml, start=1))
    )
    result = segment(VOLUMES, tmp_path / "cine.nii.gz")
    assert np.array_equal(result.structure("spot"), spots)
    assert result.volumes_ml["spot"] == pytest.approx(volumes_ml)


def test_a_time_series_gets_its_mask_from_a_network_whose_labels_may_overlap(tmp_path):
    spots = write_series(tmp_path / "cine.nii.gz", 5, "sec")
    predictor = Predictor(VOLUMES, replace(LABELS, order=(1,)), [lambda batch: batch * 20])
    out = tmp_path / "out"
    predictions.write(predictor, WEIGHTS, [tmp_path / "cine.nii.gz"], out, Log(unit="vol"))
    assert np.array_equal(nibabel.load(out / "cine.nii.gz").dataobj, spots * 255)


def test_a_few_channels_are_no_time_series_unless_a_flag_says_so(tmp_path):
    spots = write_series(tmp_path / "brain.nii", 4, "unknown")
    with pytest.raises(UsageError, match=r"4 channels, not 1.*--time-series"):
        segment(VOLUMES, tmp_path / "brain.nii")
    result = segment(replace(VOLUMES, time_series=True), tmp_path / "brain.nii")
    assert np.array_equal(result.mask > 0, spots)


def test_an_image_is_refused_by_a_network_that_trained_in_millimetres():
    image = profiles.measure_scan(volumes.create_from_image_array(np.eye(8), channels=1))
    slice_in_mm = image._replace(spacing=[0.2, 0.2, 1], has_spacing=True)
    for trained, given in ((image, slice_in_mm), (slice_in_mm, image)):
        ranges = profiles.summarise_ranges(FLAT, [trained])
        assert profiles.check_fit(FLAT, SimpleNamespace(name="a"), trained, ["grey"], ranges) == []
        with pytest.raises(UsageError, match="spacing"):
            profiles.check_fit(FLAT, SimpleNamespace(name="a"), given, ["grey"], ranges)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the reference
def test_the_surface_of_a_single_slice_is_its_outline():
    first, second = draw_spots(8)[1][[0, 7]]
    masks = [LabelMap.from_indices(np.uint8(one[..., None]), 2) for one in (first, second)]
    (row,) = surfaces.score_labels(*masks, np.ones(3), tolerance=2, in_pixels=True)
    distances = surface_distance.compute_surface_distances(first, second, (1, 1))
    hd95 = surface_distance.compute_robust_hausdorff(distances, 95)
    dice = surface_distance.compute_surface_dice_at_tolerance(distances, 2)
    assert row == pytest.approx([hd95, dice, second.sum(), first.sum()])
