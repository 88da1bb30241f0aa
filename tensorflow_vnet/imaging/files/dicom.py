"""Which DICOM files make a scan, and where its slices lie. What has no regular grid is refused."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.data.folders import list_entries
from tensorflow_vnet.imaging.files import dicom_pixels, silence, slice_gaps

Floats = NDArray[np.float64]
_NO_SCANS = ("RTSTRUCT", "RTPLAN", "RTDOSE", "RTRECORD", "RTIMAGE", "SEG", "SR", "PR", "KO", "REG")
_SCREEN_GRAB = "1.2.840.10008.5.1.4.1.1.7"
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")  # with which a file without a preamble starts
_PREAMBLE_BYTES = 128  # before the letters DICM
_UID_ROOT = b"1.2.840.10008"  # of the standard's own UIDs
_TOLERANCE = 1e-3  # of directions, of pixel sizes as a share, and of positions in mm
_MAX_TILT_DEGREES = 0.5


class Stack(NamedTuple):
    """A series' even grid. With several slice distances, it has other planes than the slices."""

    order: list[int]  # of the slices, along their normal
    affine: Floats  # from column, row and plane to LPS
    levels: Floats  # each sorted slice's fractional index among the planes

    @property
    def is_even(self) -> bool:
        return np.array_equal(self.levels, np.arange(len(self.levels)))


def is_dicom(path: Path) -> bool:
    """Return whether a file is DICOM by its content, with or without the usual preamble."""
    if path.name.upper() == "DICOMDIR":  # an index of other files
        return False
    try:
        with path.open("rb") as file:
            start = file.read(1024)
    except OSError:
        return False
    if start[_PREAMBLE_BYTES:].startswith(b"DICM"):
        return True
    # A tag is two little-endian numbers of two bytes. The second is below 256 in a file's first
    # tag.
    starts_with_tag = start[:2] in _FIRST_GROUPS and start[3:4] == b"\0"
    return starts_with_tag and _UID_ROOT in start


def is_series(folder: Path) -> bool:
    """Return whether a path is a folder that directly holds any DICOM file."""
    return folder.is_dir() and any(is_dicom(Path(entry)) for entry in list_entries(folder))


def read_dataset(path: Path, *, stop_before_pixels: bool = False) -> Any:
    """Return pydicom's dataset of a file, which may lack the usual preamble."""
    import pydicom  # slow to import, and most scans are not DICOM

    silence.wrap_library("pydicom", logger="pydicom")
    return pydicom.dcmread(path, stop_before_pixels=stop_before_pixels, force=True)


def read_header(path: Path) -> Any:
    return read_dataset(path, stop_before_pixels=True)


def _list_dicom_files(folder: Path) -> Iterator[Path]:
    return filter(is_dicom, map(Path, list_entries(folder)))


@silence.silence_libraries()
def read_patient_id(place: Path) -> str:
    """Return the patient's id of a series' folder or file, or "" for any other scan."""
    file = next(_list_dicom_files(place), None) if place.is_dir() else place
    if file is None or not is_dicom(file):
        return ""
    try:
        return str(read_header(file).get("PatientID") or "")
    except Exception:  # reading the scan says what is wrong with it
        return ""


def is_image(header: Any) -> bool:
    """Return whether a file is part of a scan, and not contours, a dose or a report."""
    if header.get("Modality") in _NO_SCANS:
        return False
    # A file that is cut short may lack its rows, or even its class, and is then a damaged image.
    class_name = getattr(header.get("SOPClassUID"), "name", "Image Storage")
    return "Rows" in header or "Image Storage" in class_name


def _has_image_type(header: Any, word: str) -> bool:
    return word in (header.get("ImageType") or ())


def is_localiser(header: Any) -> bool:
    """Return whether an image is a localiser or a screen grab, which scanners put among slices."""
    return header.get("SOPClassUID") == _SCREEN_GRAB or _has_image_type(header, "LOCALIZER")


def _check_series(images: dict[Path, Any]) -> None:
    """Refuse images that are damaged, are not of exactly one series, or are mosaics."""
    damaged = [path for path, header in images.items() if "Rows" not in header]
    if damaged:
        example = damaged[0].name
        raise ValueError(f"{len(damaged)} of its DICOM files are damaged, such as {example}")
    count = len({header.get("SeriesInstanceUID") for header in images.values()})
    if count != 1:
        raise ValueError(f"it holds {count} DICOM series; name one slice of the one that you mean")
    if any(_has_image_type(header, "MOSAIC") for header in images.values()):
        raise ValueError(
            "it is a Siemens mosaic, with many slices in one image; dcm2niix unpacks it"
        )


def read_series_headers(place: Path, files: Sequence[Path] = ()) -> dict[Path, Any]:
    """Return the headers of one series' images by their paths, without localisers.

    `place` is the series' folder or one of its slices. `files` are its files, if they are known,
    and otherwise the folder is searched.
    """
    if not files:
        files = list(_list_dicom_files(place if place.is_dir() else place.parent))
    headers = {path: read_header(path) for path in files}
    images = {path: header for path, header in headers.items() if is_image(header)}
    if place in headers:
        wanted_uids = (headers[place].get("SeriesInstanceUID"), None)  # a damaged file has none
        images = {
            path: header
            for path, header in images.items()
            if header.get("SeriesInstanceUID") in wanted_uids
        }
    slices = {path: header for path, header in images.items() if not is_localiser(header)}
    if slices:
        images = slices
    _check_series(images)
    return images


def has_frames(header: Any) -> bool:
    """Return whether a file is enhanced DICOM, which describes each of its many frames."""
    return "PerFrameFunctionalGroupsSequence" in header


def list_frame_values(header: Any, group: str, name: str, default: Any = None) -> list[Any]:
    """Return the attribute `name` for each of a file's frames.

    It is looked for in the frame's functional `group`, in the shared one, and in the header itself.
    """
    shared = list(header.get("SharedFunctionalGroupsSequence") or ())

    def look_up(containers: list[Any]) -> Any:
        """Return the attribute from the first of the containers, or the header, that has it."""
        datasets = [container[group][0] for container in containers if container.get(group)]
        for dataset in (*datasets, header):
            value = dataset.get(name)
            if value not in (None, ""):
                return value
        return default

    if not has_frames(header):
        return [look_up(shared)]
    return [look_up([frame, *shared]) for frame in header.PerFrameFunctionalGroupsSequence]


def _collect_numbers(headers: list[Any], group: str, name: str) -> Floats:
    """Return an attribute of the geometry, with a row for each frame of each file."""
    rows = [row for header in headers for row in list_frame_values(header, group, name)]
    if any(row is None for row in rows):
        raise ValueError("its slices do not say where they lie")
    return np.array(rows, np.float64)


def stack_of(headers: list[Any]) -> Stack:
    """Sort a series' slices along their normal, and refuse those that form no regular grid."""
    positions = _collect_numbers(headers, "PlanePositionSequence", "ImagePositionPatient")
    orientations = _collect_numbers(headers, "PlaneOrientationSequence", "ImageOrientationPatient")
    pixel_sizes = _collect_numbers(headers, "PixelMeasuresSequence", "PixelSpacing")
    if np.ptp(orientations, axis=0).max() > _TOLERANCE:
        raise ValueError("its slices are not parallel; remove any localiser image")
    if np.ptp(pixel_sizes, axis=0).max() > _TOLERANCE * pixel_sizes.max():
        sizes = f"{pixel_sizes.min():.3g} to {pixel_sizes.max():.3g} mm"
        raise ValueError(f"its slices have pixels of {sizes}; keep those of one reconstruction")

    along_row, along_column = orientations[0].reshape(2, 3)
    normal = np.cross(along_row, along_column)
    order = np.argsort(positions @ normal, kind="stable")
    gap, levels = slice_gaps.lay_out(_measure_gaps(np.diff(positions[order], axis=0), normal))
    row_spacing, column_spacing = pixel_sizes[0]
    affine = np.eye(4)
    affine[:3, 0] = along_row * column_spacing
    affine[:3, 1] = along_column * row_spacing
    affine[:3, 2] = normal * gap
    affine[:3, 3] = positions[order[0]] - levels[0] * affine[:3, 2]
    return Stack(order.tolist(), affine, levels)


def _measure_gaps(steps: Floats, normal: Floats) -> Floats:
    """Return the distances between slices in mm, given the vector from each to the next.

    Slices that coincide or are tilted against their `normal` are refused.
    """
    gaps = steps @ normal
    if not len(gaps):
        raise ValueError("it has a single slice; put the whole series into its folder")
    if gaps.min() < _TOLERANCE:
        raise ValueError(
            "two slices lie at one position, as with a duplicate, two echoes or a time series; "
            "dcm2niix sorts those out"
        )
    cosine_of_tilt = min(1, gaps.sum() / np.linalg.norm(steps.sum(0)))
    tilt = np.degrees(np.arccos(cosine_of_tilt))
    if tilt > _MAX_TILT_DEGREES:
        raise ValueError(f"it has a gantry tilt of {tilt:.0f} degrees, which dcm2niix can undo")
    return gaps


def has_uneven_slices(headers: list[Any]) -> bool:
    """Return whether a series that has been read has several slice distances."""
    is_stack = len(headers) > 1 or any(map(has_frames, headers))
    try:
        return is_stack and not stack_of(headers).is_even
    except ValueError:  # a lone file that was read as it is, for a run of an early release
        return False


def read_frames(images: dict[Path, Any], order: list[int]) -> NDArray[np.float32]:
    """Return the slices of multi-frame files, each with its own slope and intercept.

    `images` has each file's header. The result is (slice, row, column), sorted by `order`.
    """
    frames = []
    for path, header in images.items():
        stored = dicom_pixels.decode(read_dataset(path))
        group = "PixelValueTransformationSequence"
        slopes = list_frame_values(header, group, "RescaleSlope", default=1)
        intercepts = list_frame_values(header, group, "RescaleIntercept", default=0)
        for frame, slope, intercept in zip(stored, slopes, intercepts, strict=True):
            frames.append((frame * float(slope) + float(intercept)).astype(np.float32))
    return np.stack([frames[index] for index in order])
