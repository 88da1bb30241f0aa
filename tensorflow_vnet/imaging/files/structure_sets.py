"""Reading the structures of a DICOM RTSTRUCT or SEG onto the grid of their scan."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.files import contours, dicom
from tensorflow_vnet.imaging.files.reading import Rules
from tensorflow_vnet.imaging.files.volumes import MAX_FILE_BYTES, BadFileError, Volume

KINDS = ("RTSTRUCT", "SEG")
_MAX_CAUSE_LENGTH = 200  # an error may quote a whole contour

Floats = NDArray[np.floating[Any]]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pydicom's errors share no base class
        cause = str(error).partition("\n")[0][:_MAX_CAUSE_LENGTH]
        raise BadFileError(path, f"cannot be read ({cause})") from error


def references(header: Any) -> set[str]:
    """Return the UIDs of the series and the images that a structure set was drawn on."""
    found = set()
    for name in ("ReferencedSeriesSequence", "ReferencedFrameOfReferenceSequence"):
        for item in header.get(name) or ():
            found |= {
                str(element.value)
                for element in item.iterall()
                if element.keyword in ("SeriesInstanceUID", "ReferencedSOPInstanceUID")
            }
    return found


def frames_of_reference(header: Any) -> set[str]:
    items = (header, *(header.get("ReferencedFrameOfReferenceSequence") or ()))
    return {str(item.FrameOfReferenceUID) for item in items if item.get("FrameOfReferenceUID")}


def _outlines(header: Any) -> list[tuple[str, list[Any]]]:
    """Each structure with its closed contours. Templates leave structures that nobody drew."""
    names = {int(roi.ROINumber): str(roi.ROIName).strip() for roi in header.StructureSetROISequence}
    found = []
    for roi in header.get("ROIContourSequence") or ():
        drawn = roi.get("ContourSequence") or ()
        if closed := [one for one in drawn if one.ContourGeometricType.startswith("CLOSED")]:
            number = int(roi.ReferencedROINumber)
            found.append((names.get(number) or f"label {number}", closed))
    return found


def _segments(header: Any) -> list[tuple[str, int]]:
    """Each segment's name and number. A label map lists its background too."""
    numbered = [(one, int(one.SegmentNumber)) for one in header.SegmentSequence]
    return [(str(one.get("SegmentLabel") or f"label {n}").strip(), n) for one, n in numbered if n]


def names_in(path: Path) -> dict[str, int | None]:
    with _reading(path):
        header = dicom.header_of(path)
        if header.get("Modality") not in KINDS:
            raise ValueError("it is neither an RTSTRUCT nor a SEG")
        if header.Modality == "SEG":
            return dict(_segments(header))
        return dict.fromkeys(name for name, _ in _outlines(header))


def _frame_placements(data: Any, to_voxels: Floats) -> list[NDArray[np.intp]]:
    """For each frame, the matrix from a pixel's row, column and 1 to its voxel in the scan."""
    places = dicom.values(data, "PlanePositionSequence", "ImagePositionPatient")
    sides = dicom.values(data, "PlaneOrientationSequence", "ImageOrientationPatient")
    pixels = dicom.values(data, "PixelMeasuresSequence", "PixelSpacing")
    corners = np.array(list(itertools.product((0, data.Rows - 1), (0, data.Columns - 1), [1])))
    found = []
    for place, side, pixel in zip(places, sides, pixels, strict=True):
        if None in (place, side, pixel):
            raise ValueError("its frames do not say where they lie")
        steps = np.array(side, float).reshape(2, 3)[::-1] * np.array(pixel, float)[:, None]
        exact = (to_voxels @ np.column_stack([[*steps[0], 0], [*steps[1], 0], [*place, 1]]))[:3]
        whole = np.rint(exact).astype(np.intp)
        is_stretched = np.abs(whole[:, :2]).sum(0).tolist() != [1, 1]
        if is_stretched or np.abs((exact - whole) @ corners.T).max() > contours.OFF_GRID:
            raise ValueError("its pixels do not lie on the scan's; export it on the scan's grid")
        found.append(whole)
    return found


def _segmented(
    data: Any, numbers: list[int], to_voxels: Floats, shape: tuple[int, ...]
) -> Iterator[NDArray[np.bool_]]:
    placements = _frame_placements(data, to_voxels)
    if len(placements) * data.Rows * data.Columns > MAX_FILE_BYTES:
        raise ValueError(f"its frames are larger than the limit of {MAX_FILE_BYTES >> 30} GB")
    frames = data.pixel_array.reshape(-1, data.Rows, data.Columns)
    owners = dicom.values(data, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
    is_map = data.SegmentationType == "LABELMAP"
    half = (data.get("MaximumFractionalValue") or 1) / 2
    for number in numbers:
        inside = np.zeros(shape, bool)
        for frame, owner, matrix in zip(frames, owners, placements, strict=True):
            if is_map or owner == number:
                rows, columns = np.nonzero(frame == number if is_map else frame > half)
                voxels = matrix @ np.stack([rows, columns, np.ones_like(rows)])
                if (voxels < 0).any() or (shape <= voxels.T).any():
                    raise ValueError("a segment reaches outside the scan, as when slices are lost")
                inside[tuple(voxels)] = True
        yield inside


def _check_reference(data: Any, scan: Volume) -> None:
    for image in itertools.islice(scan.images.values(), 1):
        own = {
            image.get("SeriesInstanceUID"),
            *(h.get("SOPInstanceUID") for h in scan.images.values()),
        }
        if not (own & references(data) or frames_of_reference(image) & frames_of_reference(data)):
            raise ValueError(f"it was drawn on another series than {scan.path}")


def read(
    path: Path, scan: Volume, names: Collection[str], rules: Rules, mended: Counter[str]
) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Yield the named structures, one at a time, and count in `mended` what had to be mended."""
    with _reading(path):
        data = dicom.dataset_of(path)
        _check_reference(data, scan)
        if data.Modality == "SEG":
            chosen = [(name, number) for name, number in _segments(data) if name in names]
            numbers = [number for _, number in chosen]
            parts = _segmented(data, numbers, contours.to_voxels(scan), scan.shape)
            yield from zip((name for name, _ in chosen), parts, strict=True)
            return
        structures = _outlines(data)
        all_contours = [contour for _, drawn in structures for contour in drawn]
        for name, drawn in structures:
            if name not in names:
                continue
            if rules.has_basic_dicom:
                yield name, contours.rasterise_by_basic_rules(drawn, scan)
            else:
                yield name, contours.rasterise(drawn, all_contours, scan, mended)
