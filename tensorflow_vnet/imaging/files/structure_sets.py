"""Reading the structures of a DICOM RTSTRUCT or SEG onto the grid of their scan."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.files import (
    alignment,
    contours,
    dicom,
    dicom_pixels,
    dicom_provenance,
    silence,
    uneven_series,
    volumes,
)
from tensorflow_vnet.imaging.files.reading import Rules
from tensorflow_vnet.imaging.files.volumes import MAX_FILE_BYTES, BadFileError, Volume

KINDS = ("RTSTRUCT", "SEG")
_MAX_CAUSE_LENGTH = 200  # an error may quote a whole contour

Floats = NDArray[np.floating[Any]]


@contextmanager
def _name_file_in_errors(path: Path) -> Iterator[None]:
    """Turn any error in the block into one that names the file."""
    try:
        yield
    except Exception as error:  # pydicom's errors share no base class
        cause = str(error).partition("\n")[0][:_MAX_CAUSE_LENGTH]
        raise BadFileError(path, f"cannot be read ({cause})") from error


def list_referenced_uids(header: Any) -> set[str]:
    """Return the UIDs of the series and the images that a structure set was drawn on."""
    uids = set()
    for name in ("ReferencedSeriesSequence", "ReferencedFrameOfReferenceSequence"):
        for item in header.get(name) or ():
            for element in item.iterall():
                if element.keyword in ("SeriesInstanceUID", "ReferencedSOPInstanceUID"):
                    uids.add(str(element.value))
    return uids


def list_frames_of_reference(header: Any) -> set[str]:
    """Return the UIDs of the coordinate systems that a header has or refers to."""
    items = (header, *(header.get("ReferencedFrameOfReferenceSequence") or ()))
    return {str(item.FrameOfReferenceUID) for item in items if item.get("FrameOfReferenceUID")}


def _list_structures(header: Any) -> list[tuple[str, int, list[Any]]]:
    """Return the name, the number and the closed contours of each structure of an RTSTRUCT.

    Templates leave structures that nobody drew, which are not listed. One that this app predicted
    is listed without contours too, since that says that it is absent.
    """
    names = {int(roi.ROINumber): str(roi.ROIName).strip() for roi in header.StructureSetROISequence}
    predicted = dicom_provenance.find_predicted_rois(header)
    structures = []
    for roi in header.get("ROIContourSequence") or ():
        drawn = roi.get("ContourSequence") or ()
        closed = [contour for contour in drawn if contour.ContourGeometricType.startswith("CLOSED")]
        if closed or roi.get("ReferencedROINumber") in predicted:
            number = int(roi.ReferencedROINumber)
            structures.append((names.get(number) or f"label {number}", number, closed))
    return structures


def _list_segments(header: Any) -> list[tuple[str, int]]:
    """Return the name and the number of each segment of a SEG."""
    segments = []
    for segment in header.SegmentSequence:
        number = int(segment.SegmentNumber)
        if number != 0:  # a label map lists its background too
            name = str(segment.get("SegmentLabel") or f"label {number}").strip()
            segments.append((name, number))
    return segments


@silence.silence_libraries()
def read_structure_names(path: Path) -> dict[str, int | None]:
    """Return the names of a file's structures: with their numbers in a SEG, and else with None."""
    with _name_file_in_errors(path):
        header = dicom.read_header(path)
        if header.get("Modality") not in KINDS:
            raise ValueError("it is neither an RTSTRUCT nor a SEG")
        if header.Modality == "SEG":
            return dict(_list_segments(header))
        return dict.fromkeys(name for name, _, _ in _list_structures(header))


def _place_frames(seg: Any, to_voxels: Floats) -> list[NDArray[np.intp]]:
    """For each frame of a SEG, return the matrix from a pixel's (row, column, 1) to its voxel.

    `to_voxels` leads from the patient's coordinates to the scan's indices. Nothing is resampled, so
    each pixel must be a voxel.
    """
    positions = dicom.list_frame_values(seg, "PlanePositionSequence", "ImagePositionPatient")
    orientations = dicom.list_frame_values(
        seg, "PlaneOrientationSequence", "ImageOrientationPatient"
    )
    pixel_sizes = dicom.list_frame_values(seg, "PixelMeasuresSequence", "PixelSpacing")
    corners = np.array(list(itertools.product((0, seg.Rows - 1), (0, seg.Columns - 1), [1])))
    matrices = []
    for position, orientation, pixel_size in zip(positions, orientations, pixel_sizes, strict=True):
        if None in (position, orientation, pixel_size):
            raise ValueError("its frames do not say where they lie")
        along_row, along_column = np.array(orientation, float).reshape(2, 3)
        row_spacing, column_spacing = np.array(pixel_size, float)
        to_patient = np.column_stack(
            [[*along_column * row_spacing, 0], [*along_row * column_spacing, 0], [*position, 1]]
        )
        exact = (to_voxels @ to_patient)[:3]
        rounded = np.rint(exact).astype(np.intp)
        # The next row, and the next column, must each be exactly one voxel away along one axis.
        steps_by_one_voxel = np.abs(rounded[:, :2]).sum(0).tolist() == [1, 1]
        worst_error = np.abs((exact - rounded) @ corners.T).max()
        if not steps_by_one_voxel or worst_error > contours.OFF_GRID:
            raise ValueError("its pixels do not lie on the scan's; export it on the scan's grid")
        matrices.append(rounded)
    return matrices


def _read_segments(
    seg: Any, numbers: list[int], to_voxels: Floats, shape: tuple[int, ...]
) -> Iterator[NDArray[np.bool_]]:
    """Yield the voxels of each numbered segment of a SEG, on a scan of `shape`.

    A frame holds either one segment, perhaps as fractions, or in a label map the numbers of all.
    """
    matrices = _place_frames(seg, to_voxels)
    if len(matrices) * seg.Rows * seg.Columns > MAX_FILE_BYTES:
        raise ValueError(f"its frames are larger than the limit of {MAX_FILE_BYTES >> 30} GB")
    frames = dicom_pixels.decode(seg)
    # For each frame, the number of the segment that it holds.
    owners = dicom.list_frame_values(
        seg, "SegmentIdentificationSequence", "ReferencedSegmentNumber"
    )
    # A pixel belongs to its frame's segment if it is over half of the largest possible value.
    threshold = (seg.get("MaximumFractionalValue") or 1) / 2
    is_label_map = seg.SegmentationType == "LABELMAP"
    for number in numbers:
        inside = np.zeros(shape, bool)
        for frame, owner, matrix in zip(frames, owners, matrices, strict=True):
            if is_label_map:
                rows, columns = np.nonzero(frame == number)
            elif owner == number:
                rows, columns = np.nonzero(frame > threshold)
            else:
                continue
            voxels = matrix @ np.stack([rows, columns, np.ones_like(rows)])
            if (voxels < 0).any() or (shape <= voxels.T).any():
                raise ValueError("a segment reaches outside the scan, as when slices are lost")
            inside[tuple(voxels)] = True
        yield inside


def _check_reference(data: Any, scan: Volume) -> None:
    """Refuse a structure set that shares neither a UID nor a frame of reference with its series."""
    headers = list(scan.images.values())
    if not headers:
        return  # a scan of another format has no UIDs
    uids = {header.get("SOPInstanceUID") for header in headers}
    uids.add(headers[0].get("SeriesInstanceUID"))
    shares_frame = list_frames_of_reference(headers[0]) & list_frames_of_reference(data)
    if not (uids & list_referenced_uids(data) or shares_frame):
        raise ValueError(f"it was drawn on another series than {scan.path}")


def _rasterise(
    data: Any,
    scan: Volume,
    names: Collection[str],
    untouched: Collection[int],
    rules: Rules,
    mended: Counter[str],
) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Yield the structures in `names` of pydicom's dataset, on the grid that they were drawn on.

    `untouched` has the ROI numbers of those that are still as this app predicted them.
    """
    if data.Modality == "SEG":
        chosen = [(name, number) for name, number in _list_segments(data) if name in names]
        numbers = [number for _, number in chosen]
        parts = _read_segments(data, numbers, contours.to_voxels(scan), scan.shape)
        yield from zip((name for name, _ in chosen), parts, strict=True)
        return
    structures = _list_structures(data)
    all_contours = [contour for _, _, drawn in structures for contour in drawn]
    for name, number, drawn in structures:
        if name not in names:
            continue
        if not drawn:
            yield name, np.zeros(scan.shape, bool)
        elif rules.has_basic_dicom:
            yield name, contours.rasterise_by_basic_rules(drawn, scan)
        else:
            is_complete = number in untouched
            voxels = contours.rasterise(drawn, all_contours, scan, mended, is_complete=is_complete)
            yield name, voxels


def read(
    path: Path, scan: Volume, names: Collection[str], rules: Rules, mended: Counter[str]
) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Yield the name and the voxels of each structure in `names`, one at a time.

    Faults that are repaired on the way, such as skipped slices, are counted by kind in `mended`.
    """
    series = scan
    if files := scan.drawn_on.get(path):
        series = volumes.read(files[0], slices=files)
        mended["drawn on another series"] += 1
    with _name_file_in_errors(path):
        data = dicom.read_dataset(path)
        _check_reference(data, series)
        untouched = dicom_provenance.find_untouched_rois(data)  # before any contour is moved
        is_uneven = dicom.has_uneven_slices(list(series.images.values()))
        canvas = uneven_series.create_stand_in(data, series) if is_uneven else series
        for name, voxels in _rasterise(data, canvas, names, untouched, rules, mended):
            if is_uneven:
                voxels = uneven_series.spread_over_planes(voxels, canvas, series)
            if series is not scan:
                voxels = alignment.resample_structure(voxels, series, scan)
            yield name, voxels
