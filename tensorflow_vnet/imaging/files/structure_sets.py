"""Reading the structures of a DICOM RTSTRUCT or SEG onto the grid of their scan."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.files import dicom, itk_files
from tensorflow_vnet.imaging.files.volumes import MAX_FILE_BYTES, BadFileError, Volume

KINDS = ("RTSTRUCT", "SEG")
_OFF_GRID = 0.25  # of a voxel: planning systems round positions to a tenth of a millimetre

Floats = NDArray[np.floating[Any]]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pydicom's errors share no base class
        raise BadFileError(path, f"cannot be read ({str(error).splitlines()[0]})") from error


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
        contours = roi.get("ContourSequence") or ()
        if closed := [one for one in contours if one.ContourGeometricType.startswith("CLOSED")]:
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


def fill(corners: Floats, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return the pixels whose centres lie inside a polygon: behind an odd number of its edges."""
    start, end = corners, np.roll(corners, -1, axis=0)
    rows = np.arange(shape[0])[:, None]
    row, edge = np.nonzero((start[:, 0] <= rows) != (end[:, 0] <= rows))
    share = (row - start[edge, 0]) / (end[edge, 0] - start[edge, 0])
    column = np.ceil(start[edge, 1] + share * (end[edge, 1] - start[edge, 1]))
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (row, column.clip(0, shape[1]).astype(np.intp)), True)
    return np.asarray(np.logical_xor.accumulate(crossings, axis=1)[:, :-1])


def _outlined(contours: list[Any], to_voxels: Floats, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """A contour inside another one is a hole."""
    polygons = [
        np.array(one.ContourData, float).reshape(-1, 3) @ to_voxels[:3, :3].T + to_voxels[:3, 3]
        for one in contours
    ]
    axis = int(np.max([np.ptp(points, axis=0) for points in polygons], axis=0).argmin())
    inside, is_met = np.zeros(shape, bool), False
    for points in polygons:
        index = round(points[:, axis].mean())
        if not 0 <= index < shape[axis]:
            continue  # the scan has been cut shorter than the contours
        if np.abs(points[:, axis] - index).max() > _OFF_GRID:
            raise ValueError("its contours do not lie on the scan's slices")
        plane, is_met = np.moveaxis(inside, axis, 0)[index], True
        plane ^= fill(np.delete(points, axis, 1).round(4), plane.shape)
    if not is_met:
        raise ValueError("its contours lie outside the scan")
    return inside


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
        if is_stretched or np.abs((exact - whole) @ corners.T).max() > _OFF_GRID:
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
    path: Path, scan: Volume, names: Collection[str]
) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Yield the named structures, one at a time."""
    with _reading(path):
        data, to_voxels = dicom.dataset_of(path), np.linalg.inv(itk_files.FLIP @ scan.affine)
        _check_reference(data, scan)
        if data.Modality == "SEG":
            chosen = [(name, number) for name, number in _segments(data) if name in names]
            parts = _segmented(data, [number for _, number in chosen], to_voxels, scan.shape)
            yield from zip((name for name, _ in chosen), parts, strict=True)
        else:
            for name, contours in _outlines(data):
                if name in names:
                    yield name, _outlined(contours, to_voxels, scan.shape)
