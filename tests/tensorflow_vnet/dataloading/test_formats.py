"""NRRD, MetaImage and DICOM, masks that name their labels, and masks whose headers differ."""

import locale
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, layouts, task
from tensorflow_vnet.imaging.files import masks, reading, signatures, volumes
from tests.tensorflow_vnet.scans import labels_of

RANDOM = np.random.default_rng(0)
SCAN = RANDOM.integers(-900, 900, (6, 8, 5)).astype(np.int16)
MASK = RANDOM.integers(3, size=SCAN.shape).astype(np.uint8)
LABELS = labels_of("organ", "lesion")


def affine(degrees=10.0, scale=1.0, shift=0.0, spacing=(1.5, 1.0, 2.0), axis="z"):
    turn = Rotation.from_euler(axis, degrees, degrees=True).as_matrix()
    return nibabel.affines.from_matvec(turn * spacing * scale, np.add((9, -4, 30), shift) * scale)


def save(path, values, matrix, units="mm"):
    image = nibabel.Nifti1Image(values, matrix)
    image.header.set_xyzt_units(units)
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_other_formats_read_as_nifti_does_and_get_masks_on_their_grid(tmp_path, suffix):
    twin = volumes.read(save(tmp_path / "twin.nii", SCAN, affine(100)))
    image, path = SimpleITK.ReadImage(twin.path), tmp_path / f"scan{suffix}"
    SimpleITK.WriteImage(image, path)
    scan = volumes.read(path)
    np.testing.assert_array_equal(scan.voxels, twin.voxels)
    np.testing.assert_allclose(scan.affine, twin.affine, atol=1e-4)
    out = tmp_path / f"mask-{volumes.name_mask(path.name)}"
    out.write_bytes(volumes.encode_mask_as(out.name, (scan.voxels[..., 0] > 0).view("u1"), scan))
    written = SimpleITK.ReadImage(out)
    assert SimpleITK.GetArrayFromImage(written == (image > 0)).all()  # it checks the grids, too
    assert signatures.is_predicted_mask(out) and not signatures.is_predicted_mask(path)


def test_a_detached_headers_voxels_count_as_the_case(tmp_path):
    path, digests = tmp_path / "scan.mhd", set()
    found = task.Task("", LABELS, ["CT"], [task.Case("", path, path)])
    for values in (SCAN, SCAN + 1):
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(values), path)
        digests.add(cases.add_digests(found).cases[0].digest)
    assert len(digests) == 2


def write_series(folder, positions, series="1.2.3"):
    folder.mkdir(exist_ok=True)
    writer, before = SimpleITK.ImageFileWriter(), locale.setlocale(locale.LC_ALL)
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    for number, position in enumerate(positions):
        image = SimpleITK.GetImageFromArray(SCAN[:, :, number].T[None])
        image.SetOrigin(position)
        tags = {"0020|000e": series, "0008|0060": "CT", "0020|0037": "1\\0\\0\\0\\1\\0"}
        for tag, value in (tags | {"0020|0032": "\\".join(map(str, position))}).items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"{series}-{9 - number}"))  # against the positions
        writer.Execute(image)
    locale.setlocale(locale.LC_ALL, before)  # the DICOM writer resets it
    return folder


def test_a_dicom_series_is_ordered_by_position(tmp_path):
    scan = volumes.read(write_series(tmp_path, [(0, 0, 2.5 * z) for z in range(5)]))
    np.testing.assert_array_equal(scan.voxels[..., 0], SCAN[::-1, ::-1])
    assert scan.spacing.tolist() == [1, 1, 2.5]


@pytest.mark.parametrize(
    ("positions", "cause"),
    [
        ([(0, 0, z) for z in (0, 2, 4, 8, 10)], "2 to 4 mm apart"),
        ([(0, 0, z) for z in (0, 2, 2, 4, 6)], "one position"),
        ([(0, 0.5 * z, 2 * z) for z in range(5)], "gantry tilt of 14"),
    ],
)
def test_a_series_with_no_even_grid_is_refused(tmp_path, positions, cause):
    with pytest.raises(UsageError, match=cause):
        volumes.read(write_series(tmp_path, positions))


def test_two_series_in_a_folder_are_refused(tmp_path):
    for series in ("1.2.3", "1.2.4"):
        write_series(tmp_path, [(0, 0, z) for z in range(5)], series)
    with pytest.raises(UsageError, match="2 DICOM series"):
        volumes.read(tmp_path)


def test_predict_takes_series_and_keeps_each_format(run, trained, tmp_path):
    (tmp_path / "in").mkdir()
    write_series(tmp_path / "in" / "patient 1", [(0, 0, 2 * z) for z in range(5)])
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(SCAN), tmp_path / "in" / "b.mhd")
    assert "Check the modality" in run(f"predict in --checkpoint {trained}", status=2)
    run(f"predict in --checkpoint {trained} --allow-misfits")
    written = {p.name: SimpleITK.ReadImage(p) for p in tmp_path.glob("predictions/[pb]*")}
    assert {name: image.GetSize() for name, image in written.items()} == {
        "patient 1.nii.gz": SCAN.shape,
        "b.mha": SCAN.shape[::-1],
    }
    assert written["patient 1.nii.gz"].GetDirection() == (1, 0, 0, 0, 1, 0, 0, 0, 1)


def scaled(path):
    header = nibabel.Nifti1Image(MASK, affine()).header
    header["scl_slope"], header["scl_inter"], header["vox_offset"] = 12 / 255, 0, 352
    stored = np.rint(MASK / (12 / 255)).astype(np.uint8)
    path.write_bytes(header.binaryblock + bytes(4) + stored.tobytes("F"))


def with_qform(path, values, sform=None):
    image = nibabel.Nifti1Image(values, None)
    image.set_qform(affine(), 1)
    image.set_sform(sform, 0 if sform is None else 2)
    nibabel.save(image, path)


def turned(path):
    image = nibabel.Nifti1Image(MASK, affine())
    nibabel.save(image.as_reoriented(nibabel.orientations.axcodes2ornt("SLP")), path)


PAIRS = {
    "scaled labels": (lambda p: save(p, SCAN, affine()), scaled),
    "other axes": (lambda p: save(p, SCAN, affine()), turned),
    "qform alone": (lambda p: with_qform(p, SCAN, affine(shift=5)), lambda p: with_qform(p, MASK)),
    "45 degrees": (
        lambda p: save(p, SCAN, affine(44.9999)),
        lambda p: save(p, MASK, affine(45.0001)),
    ),
    "microns": (
        lambda p: save(p, SCAN, affine(scale=1000), "micron"),
        lambda p: save(p, MASK, affine()),
    ),
    "metres, unstated in the mask": (
        lambda p: save(p, SCAN, affine(scale=1e-3), "meter"),
        lambda p: save(p, MASK, affine(scale=1e-3), "unknown"),
    ),
}


@pytest.mark.parametrize(("write_scan", "write_mask"), PAIRS.values(), ids=PAIRS)
def test_a_mask_as_tools_save_it_lies_on_its_scan(tmp_path, write_scan, write_mask):
    write_scan(tmp_path / "scan.nii")
    write_mask(tmp_path / "mask.nii")
    scan = volumes.read(tmp_path / "scan.nii")
    np.testing.assert_allclose(scan.spacing, (1.5, 1, 2), rtol=1e-5)
    np.testing.assert_array_equal(masks.read([tmp_path / "mask.nii"], scan, LABELS)[0].codes, MASK)


def test_a_mask_without_geometry_needs_the_flag_and_fractions_are_refused(tmp_path):
    scan = volumes.read(save(tmp_path / "scan.nii", SCAN, affine(180)))
    path = save(tmp_path / "mask.nii", MASK, np.eye(4))
    with pytest.raises(UsageError, match=r"no geometry of its own.*--mask-geometry scan"):
        masks.read([path], scan, LABELS)
    mask, _ = masks.read([path], scan, LABELS, reading.Rules("scan"))
    np.testing.assert_array_equal(mask.codes, MASK[::-1, ::-1])
    soft = nibabel.Nifti1Image(MASK / 2, affine(180), dtype=np.uint8)
    nibabel.save(soft, path)
    with pytest.raises(UsageError, match="whole numbers"):
        masks.read([path], scan, LABELS)


@pytest.mark.parametrize("axis", ["x", "y"])
def test_a_tilted_scan_keeps_its_slices_and_its_sides(tmp_path, axis):
    for degrees in (-60, -44, 46, 80):
        matrix = affine(degrees, spacing=(1, 1.2, 8), axis=axis)
        scan = volumes.turn_slices_along(volumes.read(save(tmp_path / "a.nii", SCAN, matrix)), 2)
        np.testing.assert_array_equal(scan.voxels[..., 0], SCAN)
        np.testing.assert_allclose(scan.affine, matrix, atol=1e-4)


def test_upright_slices_are_turned_and_never_mirrored(tmp_path):
    for spacing in ((5, 1, 1, 1), (1, 5, 1, 1)):
        scan = volumes.read(save(tmp_path / "a.nii", SCAN, np.diag(spacing)))
        turned = volumes.turn_slices_along(scan, 2)
        assert turned.spacing[2] == 5 and np.linalg.det(turned.affine) > 0


def save_segments(path, segments):
    image = SimpleITK.GetImageFromArray(MASK.T)
    for number, (name, value) in enumerate(segments.items()):
        for key, text in {"Name": name, "Layer": "0", "LabelValue": str(value)}.items():
            image.SetMetaData(f"Segment{number}_{key}", text)
    SimpleITK.WriteImage(image, path)


def test_slicers_segments_beside_their_scans_keep_their_values_and_names(tmp_path):
    for name in "ab":
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(SCAN.T), tmp_path / f"{name}.nrrd")
        save_segments(tmp_path / f"{name}.seg.nrrd", {"lesion": 2, "organ": 1})
    found = discovery.complete_task(layouts.read(Config(images=tmp_path, masks=tmp_path)))
    assert found.labels == LABELS and [case.name for case in found.cases] == ["a", "b"]
    wanted = cases.read_case(found, found.cases[0])[1].codes
    for segments, expected in (
        ({"Segment_1": 1}, wanted),
        ({"Organ": 2, "lesoin": 1}, wanted == 2),
    ):
        save_segments(tmp_path / "b.seg.nrrd", segments)
        np.testing.assert_array_equal(cases.read_case(found, found.cases[1])[1].codes, expected)
    assert discovery.describe_labels(found)[0].endswith(": lesoin")
    save_segments(tmp_path / "b.seg.nrrd", {"kidney": 1, "cyst": 2})
    with pytest.raises(UsageError, match="its structures are kidney, cyst"):
        cases.read_case(found, found.cases[1])


def test_organ_files_are_scored_against_values_only_with_their_labels(run, tmp_path):
    (organs := tmp_path / "data" / "s1" / "segmentations").mkdir(parents=True)
    (tmp_path / "p" / "s1").mkdir(parents=True)
    save(tmp_path / "data" / "s1" / "ct.nii", SCAN, affine())
    save(tmp_path / "p" / "s1" / "ct.nii", MASK, affine())  # where predict puts it
    for value, name in ((1, "spleen"), (2, "liver")):
        save(organs / f"{name}.nii", np.equal(MASK, value).view(np.uint8), affine())
    line = "eval --predictions p --data data"
    assert "Say which value" in run(line, status=2)
    assert "mean_dice 1.0000" in run(f"{line} --labels spleen,liver")
    assert "Give --images too" in run("eval --predictions p --masks data", status=2)
    save(organs / "liver.nii", MASK, affine())
    assert "holds several labels" in run(f"{line} --labels spleen,liver", status=2)


def test_a_file_for_each_organ(tmp_path):
    for case in ("s1", "s2"):
        (folder := tmp_path / case / "segmentations").mkdir(parents=True)
        save(tmp_path / case / "ct.nii.gz", SCAN, affine())
        for name, part in {"kidney_left": MASK > 0, "liver": MASK == 2, "rib": MASK > 5}.items():
            save(folder / f"{name}.nii.gz", part.astype(np.uint8) * 255, affine())
    found = discovery.complete_task(layouts.read(Config(data=tmp_path)), regions=False)
    assert found.labels.names[1:] == ("kidney_left", "liver", "rib")
    assert found.modalities == ["CT"] and [case.name for case in found.cases] == ["s1", "s2"]
    np.testing.assert_array_equal(cases.read_case(found, found.cases[0])[1].codes, MASK)
    some = layouts.read(Config(data=tmp_path, labels="Liver"))
    np.testing.assert_array_equal(cases.read_case(some, some.cases[0])[1].codes, MASK == 2)
    shutil.copytree(folder, tmp_path / "masks" / "s2")
    shutil.copytree(tmp_path / "s2", tmp_path / "scans", ignore=lambda *_: ["segmentations"])
    (tmp_path / "scans" / "ct.nii.gz").rename(tmp_path / "scans" / "s2.nii.gz")
    paired = layouts.read(Config(images=tmp_path / "scans", masks=tmp_path / "masks"))
    assert paired.name == "scans"
    assert [case.mask for case in paired.cases] == [tmp_path / "masks" / "s2"] and not paired.notes
    (folder / "liver.nii.gz").unlink()
    assert cases.read_case(found, found.cases[1])[1].is_unknown(2).all()


@pytest.mark.parametrize(
    ("scan_name", "mask_name", "value", "voxels", "mean"),
    [
        ("dicom_ct/series", "dicom_ct/labels.nii.gz", 5, 366_708, 89.30),
        ("nrrd/breast1_image.nrrd", "nrrd/breast1_label.nrrd", 1, 143, 131.13),
        ("slicer/CTChest4.nrrd", "slicer/Segmentation.seg.nrrd", 5, 34_450, -825.84),
        ("abdomen_ct/ct.nii.gz", "abdomen_ct/segmentations", 5, 39_350, 44.86),
    ],
)
def test_real_clinical_files(real_data, scan_name, mask_name, value, voxels, mean):
    root = real_data / "clinical"
    found = discovery.complete_task(
        layouts.read(Config(images=root / scan_name, masks=root / mask_name))
    )
    scan, mask = cases.read_case(found, found.cases[0])
    inside = scan.voxels[mask.is_inside(found.labels.values.index(value))]
    assert len(inside) == voxels and inside.mean() == pytest.approx(mean, abs=0.01)


def test_slicers_overlapping_segments_are_told_apart_by_name(real_data):
    folder = real_data / "clinical" / "slicer"
    scan, path = volumes.read(folder / "CTChest4.nrrd"), folder / "SegmentationOverlapping.seg.nrrd"
    labels = labels_of(*masks.read_structure_names(path))
    mask, mended = masks.read([path], scan, labels)
    assert len(np.unique(mask.codes)) == 9 and mended["overlap"] == 15_514
    assert np.count_nonzero(mask.codes) == 238_413 + 19_139 - 15_514
