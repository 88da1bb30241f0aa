"""NIfTI files in every form, and the way to the network's grid and back."""

import gzip
import itertools
import resource
import struct

import nibabel
import numpy as np
import pytest

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import layouts, whole_scans
from tensorflow_vnet.engine import scores
from tensorflow_vnet.imaging import grid
from tensorflow_vnet.imaging.files import volumes
from tests.limits import refusal
from tests.tensorflow_vnet.scans import indexed

AWKWARD = {
    "S0_10slices.nii.gz": 1,
    "anatomical.nii": 1,
    "aniso_vox.nii.gz": 1,
    "example_nifti2.nii.gz": 2,
    "functional.nii": 20,
    "resampled_anat_moved.nii": 1,
}
VOXELS = np.random.default_rng(0).normal(100, 30, (5, 6, 7)).astype(np.float32)


def assert_read_and_written_back(path, tmp_path):
    scan, image = volumes.read(path), nibabel.load(path)
    upright = nibabel.as_closest_canonical(image)
    np.testing.assert_allclose(scan.voxels.squeeze(), upright.get_fdata().squeeze(), rtol=1e-6)
    np.testing.assert_allclose(scan.affine, upright.affine, atol=1e-4)
    threshold = np.nanmedian(scan.voxels) + 0.01
    mask = (scan.voxels[..., 0] > threshold).astype(np.uint8)
    (tmp_path / "mask.nii.gz").write_bytes(volumes.encode_mask(mask, scan, compressed=True))
    written = nibabel.load(tmp_path / "mask.nii.gz")
    first_channel = image.get_fdata(dtype=np.float32).reshape(*image.shape[:3], -1)[..., 0]
    np.testing.assert_array_equal(written.get_fdata(), first_channel > threshold)
    np.testing.assert_array_equal(written.affine, image.affine)
    return scan


@pytest.mark.parametrize(("name", "channels"), AWKWARD.items())
def test_files_as_people_have_them(real_data, tmp_path, name, channels):
    scan = assert_read_and_written_back(real_data / "awkward" / name, tmp_path)
    on_grid = grid.fit_scan_to_grid(Config(), scan.voxels, ["MRI"] * channels)
    assert on_grid.shape == (32, 32, 32, channels)
    np.testing.assert_allclose(on_grid.std((0, 1, 2), dtype=np.float64), 1, atol=1e-4)


def test_a_turned_sheared_scaled_big_endian_file(tmp_path):
    affine = np.array([[0.02, -1.5, 0, 9], [0, 0.03, 2, -4], [-1, 0, 0.01, 3], [0, 0, 0, 1]])
    image = nibabel.Nifti2Image(VOXELS, affine, nibabel.Nifti2Header(endianness=">"))
    image.set_data_dtype(np.int16)
    nibabel.save(image, tmp_path / "scan.nii")
    assert assert_read_and_written_back(tmp_path / "scan.nii", tmp_path).shape == (6, 7, 5)


def test_in_all_48_orientations_each_voxel_keeps_its_place_in_the_world(tmp_path):
    random = np.random.default_rng(0)
    signs = itertools.product((1, -1), repeat=3)
    for axes, flips in itertools.product(itertools.permutations(range(3)), signs):
        affine = np.eye(4)
        tilted = np.eye(3)[:, axes] * flips + random.uniform(-0.1, 0.1, (3, 3))
        affine[:3, :3], affine[:3, 3] = tilted * random.uniform(0.5, 3, 3), random.normal(0, 50, 3)
        voxels = random.normal(size=random.integers(2, 7, 3)).astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(voxels, affine), tmp_path / "scan.nii")
        scan = assert_read_and_written_back(tmp_path / "scan.nii", tmp_path)
        assert nibabel.aff2axcodes(scan.affine) == ("R", "A", "S"), (axes, flips)
        index = random.integers(voxels.shape)
        inside = np.linalg.solve(scan.affine, affine @ [*index, 1])[:3].round().astype(int)
        assert scan.voxels[(*inside, 0)] == voxels[tuple(index)], (axes, flips)


def test_compression_is_known_by_content(tmp_path):
    content = nibabel.Nifti1Image(VOXELS, np.eye(4)).to_bytes()
    for name, stored in {"a.nii": gzip.compress(content), "b.NII.GZ": content}.items():
        (tmp_path / name).write_bytes(stored)
        np.testing.assert_array_equal(volumes.read(tmp_path / name).voxels[..., 0], VOXELS)


def test_the_limit_is_checked_from_the_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(200))
    with pytest.raises(UsageError, match=r"huge\.nii.*limit"):
        volumes.read(tmp_path / "huge.nii")


def test_resizing_reads_index_times_old_over_new():
    ramp = np.arange(6, dtype=np.float32).reshape(6, 1, 1)
    assert grid.resize_linear(ramp, (4, 1, 1)).ravel().tolist() == [0, 1.5, 3, 4.5]
    assert grid.resize_nearest(ramp, (4, 1, 1)).ravel().tolist() == [0, 2, 3, 5]
    assert grid.resize_linear(ramp[:2], (4, 1, 1)).ravel().tolist() == [0, 0.5, 1, 1]


def test_padding_keeps_every_voxel_and_comes_back():
    config, mask = Config(fit="pad", input_shape=(8, 8, 8)), (VOXELS > 100).astype(np.uint8)
    scan = grid.fit_scan_to_grid(config, VOXELS[..., None], ["MRI"])[..., 0]
    expected = (VOXELS - VOXELS.mean()) / VOXELS.std()
    np.testing.assert_allclose(scan[1:6, 1:7, :7], expected, atol=1e-5)
    certain = np.eye(2, dtype=np.float32)[grid.fit_mask_to_grid(config, mask)]
    back = np.stack(list(grid.restore_planes_from_grid(config, certain, mask.shape)))
    np.testing.assert_array_equal(back.argmax(-1), mask)
    with pytest.raises(UsageError, match="--input-shape 16 8 24"):
        grid.check_fit(config, {"a": (9, 8, 8), "b": (5, 5, 17)})


def test_ct_is_clipped_and_nan_or_constant_channels_do_no_harm():
    holed = np.where(VOXELS > 140, np.nan, VOXELS)
    channels = np.stack([VOXELS, holed, np.full_like(VOXELS, 7), VOXELS * np.nan], -1)
    config = Config(input_shape=VOXELS.shape, ct_window=(90, 110))
    ct, mri, *empty = np.moveaxis(
        grid.fit_scan_to_grid(config, channels, ["ct", *["MRI"] * 3]), 3, 0
    )
    clipped = VOXELS.clip(90, 110)
    np.testing.assert_allclose(ct, (clipped - clipped.mean()) / clipped.std(), atol=1e-4)
    assert mri.std() == pytest.approx(1) and not np.any(empty)


def test_a_label_in_neither_mask_is_left_out_and_a_false_one_scores_zero():
    meter = scores.SegmentationMetrics(3, ["background", "a", "b", "never"])
    masks = [([1, 1, 0, 2], [1, 0, 0, 2]), ([0] * 4, [0] * 4), ([2, 1, 0, 0], [0, 1, 0, 0])]
    for item, pair in enumerate(masks):
        meter.add(item, 0.0, np.zeros(4), scores.count_overlaps(*(indexed(one, 4) for one in pair)))
    assert meter.compute_scores()["dice"] == pytest.approx({"a": (2 / 3 + 1) / 2, "b": 0.5})


@pytest.mark.parametrize("offset", [2e9, 400], ids=["with room for it", "without"])
def test_a_huge_extension_is_refused_in_little_memory(tmp_path, offset):
    header = nibabel.Nifti1Image(VOXELS, np.eye(4)).header
    header["vox_offset"] = offset
    extension = struct.pack("<4B2i", 1, 0, 0, 0, 2_000_000_000, 4)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + extension + bytes(900)))
    assert "extension" in refusal(volumes.__name__, "read", tmp_path / "a.nii.gz")


def test_a_disk_too_small_for_the_cases_is_refused_before_they_are_read(task_folder, monkeypatch):
    monkeypatch.setattr("common.machine.read_memory_bytes", lambda: 0)
    config = Config(data=task_folder, input_shape=(16, 16, 16))
    found, limits = layouts.read(config), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert whole_scans.load_splits(config, found, [found.cases], print)[0].scans.std() > 0
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UsageError, match="set REPRISE_CACHE"):
            whole_scans.load_splits(config, found, [found.cases], print)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
