"""Written RTSTRUCT and SEG files, against their masks, the standard and later corrections."""

import shutil
import subprocess

import highdicom
import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Polygon
from scipy.spatial.transform import Rotation

from common.errors import UsageError
from tensorflow_vnet.dataloading import uncorrected
from tensorflow_vnet.imaging import colours, overlays
from tensorflow_vnet.imaging.files import (
    dicom,
    dicom_rtstruct,
    dicom_seg,
    dicom_tree,
    masks,
    volumes,
)
from tensorflow_vnet.imaging.files.dicom_provenance import is_untouched_prediction
from tensorflow_vnet.imaging.label_map import INSIDE, LabelMap
from tensorflow_vnet.imaging.labels import MAX_LABELS, Labels
from tests.tensorflow_vnet.dicom_files import AXIAL, CORONAL, STEPS, item, position, write_series

SHAPE = (13, 11, 8)
OBLIQUE = tuple(Rotation.from_euler("xyz", (25, -35, 50), True).as_matrix()[:2].ravel().round(8))
REVERSED = (-1, 0, 0, 0, 1, 0)  # its slices run from head to foot
# The slice at one end lies midway between two planes of the scan's even grid.
TWO_DISTANCES = [(0, 1, 2, 3, 4.5, 6, 7.5), (0, 1.5, 3, 4.5, 5.5, 6.5, 7.5)]
WRITERS = pytest.mark.parametrize("writer", [dicom_rtstruct, dicom_seg], ids=["RTSTRUCT", "SEG"])


def draw_structures():
    """Return structures that overlap each other, as (column, row, slice) by name."""
    column, row, z = np.indices(SHAPE)
    distance = np.maximum(abs(column - 6), abs(row - 5))
    return {
        "ring": (distance == 3) & (z < 3),
        "islands in holes": (distance % 2 == 0) & (z == 4),
        "corners": ((column + row) % 2 == 0) & (z == 7),
        "ring of corners": (abs(column - 6) + abs(row - 5) == 3) & (z == 1),
        "every second slice": (distance < 2) & (z % 2 == 0),
        "Rückenmark 脊髄": np.random.default_rng(0).random(SHAPE) < 0.6 * (z < 2),
        "PTV_7000": z == 0,
        "absent": z < 0,
    }


STRUCTURES = draw_structures()


def write_prediction(folder, writer, structures=STRUCTURES):
    """Write the structures for the series in folder/series, and return file, scan and labels."""
    scan = volumes.read(folder / "series")
    count = len(structures) + 1
    labels = Labels(("background", *structures), tuple(range(count)), tuple(range(1, count)))
    mask = LabelMap.from_indices(np.zeros(scan.shape, np.uint8), count)
    stored = LabelMap(scan.as_stored(mask.codes), mask.table)  # a view of the same codes
    for label, voxels in enumerate(structures.values(), start=1):
        stored.set(voxels, label, INSIDE)
    path = folder / "prediction.dcm"
    path.write_bytes(writer.encode(LabelMap(mask.codes, stored.table), labels, scan))
    return path, scan, labels


def assert_read_back(path, scan, labels, structures=STRUCTURES):
    mask, mended = masks.read([path], scan, labels)
    assert not +mended
    for label, (name, voxels) in enumerate(structures.items(), start=1):
        np.testing.assert_array_equal(scan.as_stored(mask.is_inside(label)), voxels, name)
        assert not mask.is_unknown(label).any()


def edit_series(folder, change):
    for path in folder.iterdir():
        image = pydicom.dcmread(path)
        change(image)
        image.save_as(path)


def join_into_frames(folder):
    """Replace an axial series by one enhanced file, whose frames are in no order."""
    paths = list(folder.iterdir())
    images = sorted(map(pydicom.dcmread, paths), key=lambda one: one.ImagePositionPatient[2] % 3)
    file = images[0]
    file.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=image.ImagePositionPatient)],
            PlaneOrientationSequence=[item(ImageOrientationPatient=list(AXIAL))],
            PixelMeasuresSequence=[item(PixelSpacing=image.PixelSpacing)],
        )
        for image in images
    ]
    file.SharedFunctionalGroupsSequence = [item()]
    file.PixelData = b"".join(image.PixelData for image in images)
    file.NumberOfFrames = len(images)
    file.SOPClassUID = pydicom.uid.EnhancedMRImageStorage
    del file.ImagePositionPatient, file.ImageOrientationPatient, file.PixelSpacing
    for path in paths:
        path.unlink()
    file.save_as(folder / "frames.dcm", enforce_file_format=True)


def fill_with_matplotlib(roi, folder):
    """Return the pixels inside an odd number of contours, on the slices that those refer to."""
    images = {image.SOPInstanceUID: image for image in map(pydicom.dcmread, folder.iterdir())}
    pixels_by_position = {}
    for contour in roi.get("ContourSequence", ()):
        (reference,) = contour.ContourImageSequence
        image = images[reference.ReferencedSOPInstanceUID]
        place = orientation = measures = image
        if "ReferencedFrameNumber" in reference:
            frame = image.PerFrameFunctionalGroupsSequence[reference.ReferencedFrameNumber - 1]
            place = frame.PlanePositionSequence[0]
            orientation = frame.PlaneOrientationSequence[0]
            measures = frame.PixelMeasuresSequence[0]
        axes = np.reshape(orientation.ImageOrientationPatient, (2, 3))
        origin = tuple(place.ImagePositionPatient)
        offsets = np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3)) - origin
        assert abs(offsets @ np.cross(*axes)).max() < 1e-3
        polygon = Polygon(offsets @ axes.T / measures.PixelSpacing[::-1])
        centres = np.indices((image.Columns, image.Rows)).reshape(2, -1).T
        inside = polygon.contains_points(centres).reshape(image.Columns, image.Rows)
        pixels_by_position[origin] = pixels_by_position.get(origin, False) ^ inside
    return pixels_by_position


def assert_points_in_polygons(path, positions, structures=STRUCTURES):
    rois = pydicom.dcmread(path).ROIContourSequence
    for roi, voxels in zip(rois, structures.values(), strict=True):
        planes = zip(map(tuple, positions), np.moveaxis(voxels, 2, 0), strict=True)
        expected = {origin: pixels for origin, pixels in planes if pixels.any()}
        np.testing.assert_equal(fill_with_matplotlib(roi, path.parent / "series"), expected)


@pytest.fixture
def series(tmp_path):
    return write_series(tmp_path / "series", np.zeros(SHAPE))


@pytest.mark.parametrize(
    "sides", [AXIAL, CORONAL, OBLIQUE, REVERSED], ids=["axial", "coronal", "oblique", "reversed"]
)
def test_contours_give_the_mask_back(tmp_path, sides):
    write_series(tmp_path / "series", np.zeros(SHAPE), sides=sides)
    path, scan, labels = write_prediction(tmp_path, dicom_rtstruct)
    assert_read_back(path, scan, labels)
    assert_points_in_polygons(path, [position((0, 0, z), sides) for z in range(SHAPE[2])])


@WRITERS
def test_an_enhanced_file_is_referred_to_by_its_frames(tmp_path, series, writer):
    join_into_frames(tmp_path / "series")
    path, scan, labels = write_prediction(tmp_path, writer)
    assert_read_back(path, scan, labels)
    if writer is dicom_rtstruct:
        assert_points_in_polygons(path, [position((0, 0, z)) for z in range(SHAPE[2])])


@pytest.mark.parametrize("sides", [AXIAL, OBLIQUE], ids=["axial", "oblique"])
@pytest.mark.parametrize("levels", TWO_DISTANCES, ids=["wide last", "wide first"])
def test_with_two_slice_distances_each_slice_gets_its_nearest_plane(tmp_path, levels, sides):
    write_series(tmp_path / "series", np.zeros((*SHAPE[:2], 7)), sides=sides, levels=levels)
    stack = dicom.stack_of(list(volumes.read(tmp_path / "series").images.values()))
    planes = np.rint(stack.levels).astype(int)
    noise = np.random.default_rng(0).random((*SHAPE[:2], planes[-1] + 1)) < 0.5
    path, _, _ = write_prediction(tmp_path, dicom_rtstruct, {"noise": noise})
    positions = [position((0, 0, level), sides) for level in levels]
    assert_points_in_polygons(path, positions, {"noise": noise[..., planes]})


def test_a_classic_file_of_many_frames_gets_contours(tmp_path, series):
    shutil.rmtree(tmp_path / "series")
    (tmp_path / "series").mkdir()
    series.update({"NumberOfFrames": SHAPE[2], "SpacingBetweenSlices": 2})
    series.PixelData *= SHAPE[2]
    series.save_as(tmp_path / "series" / "volume.dcm")
    path, scan, labels = write_prediction(tmp_path, dicom_rtstruct)
    assert_read_back(path, scan, labels)
    contours = pydicom.dcmread(path).ROIContourSequence[4].ContourSequence
    assert [one.ContourImageSequence[0].ReferencedFrameNumber for one in contours] == [1, 3, 5, 7]


def test_a_long_contour_stays_whole_and_its_numbers_short(tmp_path):
    column, row, z = np.indices((90, 90, 2))
    comb = {
        "comb": ((column == 0) | (row % 3 == 0) | ((row % 3 == 1) & (column % 2 == 0))) & (z > 0)
    }
    write_series(tmp_path / "series", z, sides=OBLIQUE)
    path, scan, labels = write_prediction(tmp_path, dicom_rtstruct, comb)
    (contour,) = pydicom.dcmread(path).ROIContourSequence[0].ContourSequence
    text = contour.get_item("ContourData").value
    assert len(text) > 65534
    assert max(map(len, text.split(b"\\"))) <= 16
    assert contour["ContourData"].VR == "DS"
    assert_read_back(path, scan, labels, comb)


def test_structures_have_their_names_and_everywhere_one_colour(tmp_path, series):
    rtstruct = pydicom.dcmread(write_prediction(tmp_path, dicom_rtstruct)[0])
    path, scan, labels = write_prediction(tmp_path, dicom_seg)
    segments = pydicom.dcmread(path).SegmentSequence
    page = overlays.render_overlay(scan, labels.names, masks.read([path], scan, labels)[0])

    rois = rtstruct.StructureSetROISequence
    assert [roi.ROIName for roi in rois] == list(STRUCTURES)
    assert {roi.ROIGenerationAlgorithm for roi in rois} == {"AUTOMATIC"}
    kinds = [one.RTROIInterpretedType for one in rtstruct.RTROIObservationsSequence]
    assert kinds == [""] * 6 + ["PTV", ""]
    assert rtstruct.ApprovalStatus == "UNAPPROVED"
    rgbs = [tuple(roi.ROIDisplayColor) for roi in rtstruct.ROIContourSequence]
    for rgb, segment in zip(rgbs, segments, strict=True):
        lab = highdicom.color.CIELabColor.from_dicom_value(segment.RecommendedDisplayCIELabValue)
        assert lab.to_rgb(clip=True) == rgb
    assert f'color:#{bytes(rgbs[0]).hex()}">\u25a0</span> ring' in page
    assert len(set(map(colours.choose_rgb, range(1, MAX_LABELS)))) == MAX_LABELS - 1


@WRITERS
@pytest.mark.parametrize(
    ("character_set", "patient", "label"),
    [("ISO_IR 100", "Müller^Zoë", "脊髄"), ("ISO_IR 144", "Иванов^Иван", "Rückenmark")],
)
def test_the_patient_keeps_a_name_in_any_script(
    tmp_path, series, writer, character_set, patient, label
):
    fields = {"SpecificCharacterSet": character_set, "PatientName": patient}
    edit_series(tmp_path / "series", lambda image: image.update(fields))
    path, _, _ = write_prediction(tmp_path, writer, {label: STRUCTURES["ring"]})
    written = pydicom.dcmread(path)
    assert (written.PatientName, written.StudyInstanceUID) == (patient, series.StudyInstanceUID)
    assert list(masks.read_structure_names(path)) == [label]


@WRITERS
@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.parametrize("kind", ["oblique", "frames", "empty", "two distances"])
def test_dciodvfy_finds_no_error(tmp_path, writer, kind):
    if kind == "two distances":
        levels = (0, 2, 4, 6, 7, 8, 9)
        write_series(tmp_path / "series", np.zeros((*SHAPE[:2], 7)), levels=levels)
        structures = {"all": np.ones((*SHAPE[:2], 10), bool)}
    else:
        sides = OBLIQUE if kind == "oblique" else AXIAL
        write_series(tmp_path / "series", np.zeros(SHAPE), sides=sides)
        structures = {"absent": STRUCTURES["absent"]} if kind == "empty" else STRUCTURES
    if kind == "frames":
        join_into_frames(tmp_path / "series")
    assert not list_errors(write_prediction(tmp_path, writer, structures)[0])


@WRITERS
@pytest.mark.release
@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.parametrize("name", ["dicom_ct/series", "dicom_seg/ct-3slice", "dicom_rtstruct"])
def test_real_series_get_valid_files_with_their_masks(real_data, tmp_path, writer, name):
    (tmp_path / "series").symlink_to(real_data / "clinical" / name)
    scan = volumes.read(tmp_path / "series")
    bright = scan.as_stored(scan.voxels[..., 0] > np.percentile(scan.voxels, 99))
    bright[..., 3:] = False
    assert bright.any()
    path, scan, labels = write_prediction(tmp_path, writer, {"bright": bright})
    assert not list_errors(path)
    assert_read_back(path, scan, labels, {"bright": bright})


def list_errors(path):
    checked = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace")
    lines = checked.stderr.splitlines()
    assert {"RTStructureSet", "Segmentation"} & set(lines)  # it names what it has checked
    return [line for line in lines if "Error" in line]


def test_a_seg_measures_its_slices_where_the_series_does_not(tmp_path, series):
    edit_series(tmp_path / "series", lambda image: image.update({"SpacingBetweenSlices": -9}))
    seg = pydicom.dcmread(write_prediction(tmp_path, dicom_seg)[0])
    (measures,) = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
    assert measures.SliceThickness == measures.SpacingBetweenSlices == STEPS[2]


@WRITERS
@pytest.mark.filterwarnings("ignore:Invalid value")
def test_what_an_anonymiser_wrote_about_the_patient_is_copied(tmp_path, series, writer):
    fields = {"PatientSex": "ANON", "PatientBirthDate": "00000000", "StudyTime": "12:30"}
    edit_series(tmp_path / "series", lambda image: image.update(fields))
    written = pydicom.dcmread(write_prediction(tmp_path, writer)[0])
    assert {name: written.get(name) for name in fields} == fields


def test_a_series_without_a_frame_of_reference_is_refused(tmp_path, series):
    edit_series(tmp_path / "series", lambda image: image.pop("FrameOfReferenceUID"))
    with pytest.raises(UsageError, match=r"no DICOM RTSTRUCT can refer to it .*FrameOfReference"):
        write_prediction(tmp_path, dicom_rtstruct)


def export_anew(file):
    """Change all but the drawing, as an archive or a viewer may."""
    file.ManufacturerModelName = "Viewer"
    file.SOPInstanceUID = pydicom.uid.generate_uid()
    file.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    for roi in file.get("ROIContourSequence", ()):
        for contour in roi.get("ContourSequence", ()):
            contour.ContourData = [f"{number:.10g}" for number in contour.ContourData]
    for roi in file.get("StructureSetROISequence", ()):
        roi.ROIName = roi.ROIName.upper()


def anonymise(file):
    file.pop("ContentDescription", None)
    for roi in file.get("StructureSetROISequence", ()):
        del roi.ROIGenerationDescription


def move_a_point(file):
    file.ROIContourSequence[0].ContourSequence[0].ContourData[0] += 1


def erase_a_structure(file):
    del file.ROIContourSequence[0].ContourSequence


def draw_a_structure(file):
    file.StructureSetROISequence.append(item(ROINumber=9, ROIName="GTV"))
    drawn = file.ROIContourSequence[0].ContourSequence
    file.ROIContourSequence.append(item(ReferencedROINumber=9, ContourSequence=drawn))


def flip_a_pixel(file):
    file.PixelData = bytes([file.PixelData[0] ^ 1]) + file.PixelData[1:]


@pytest.mark.parametrize(
    ("writer", "change", "is_untouched"),
    [
        (dicom_rtstruct, export_anew, True),
        (dicom_rtstruct, anonymise, True),
        (dicom_rtstruct, move_a_point, False),
        (dicom_rtstruct, erase_a_structure, False),
        (dicom_rtstruct, draw_a_structure, False),
        (dicom_seg, export_anew, True),
        (dicom_seg, anonymise, True),
        (dicom_seg, flip_a_pixel, False),
    ],
)
def test_only_a_corrected_prediction_is_a_structure_set_to_train_on(
    tmp_path, series, writer, change, is_untouched
):
    structures = {name: STRUCTURES[name] for name in ("ring", "absent")}
    path, _, _ = write_prediction(tmp_path, writer, structures)
    assert is_untouched_prediction(path)
    file = pydicom.dcmread(path)
    change(file)
    pydicom.dcmwrite(path, file, enforce_file_format=True)
    assert is_untouched_prediction(path) == uncorrected.is_uncorrected(path) == is_untouched
    (sorted_series,) = dicom_tree.sort_out([path, *(tmp_path / "series").iterdir()]).series
    assert sorted_series.structure_sets == ([] if is_untouched else [path])
