"""Which DICOM files make a scan, and where its slices lie. What has no even grid is refused."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.data.folders import list_entries

Floats = NDArray[np.float64]
_NO_SCANS = ("RTSTRUCT", "RTPLAN", "RTDOSE", "RTRECORD", "RTIMAGE", "SEG", "SR", "PR", "KO", "REG")
_SCREEN_GRAB = "1.2.840.10008.5.1.4.1.1.7"
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")  # with which a file without a preamble starts

warnings.filterwarnings("ignore", module="pydicom")  # remarks on values that are not used


class Stack(NamedTuple):
    order: list[int]  # of the slices, along their normal
    affine: Floats  # from column, row and slice to LPS


def is_dicom(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(1024)
    except OSError:
        return False
    is_bare = start[:2] in _FIRST_GROUPS and start[3:4] == b"\0" and b"1.2.840.10008" in start
    return (start[128:132] == b"DICM" or is_bare) and path.name.upper() != "DICOMDIR"


def is_series(folder: Path) -> bool:
    return folder.is_dir() and any(is_dicom(Path(entry)) for entry in list_entries(folder))


def dataset_of(path: Path, stop_before_pixels: bool = False) -> Any:
    import pydicom  # slow to import, and most scans are not DICOM

    return pydicom.dcmread(path, stop_before_pixels=stop_before_pixels, force=True)


def header_of(path: Path) -> Any:
    return dataset_of(path, stop_before_pixels=True)


def _files_at(place: Path) -> list[Path]:
    return list(
        filter(is_dicom, map(Path, list_entries(place if place.is_dir() else place.parent)))
    )


def patient_of(place: Path) -> str:
    """Return the patient's id of a series, or "" for any other scan."""
    files = filter(is_dicom, map(Path, list_entries(place)) if place.is_dir() else [place])
    try:
        return str(header_of(next(files)).get("PatientID") or "")
    except Exception:  # there is no such file, or reading the scan says what is wrong with it
        return ""


def is_image(header: Any) -> bool:
    """Whether a file is part of a scan, and not contours, a dose or a report."""
    kind = getattr(header.get("SOPClassUID"), "name", "Image Storage")
    return header.get("Modality") not in _NO_SCANS and ("Rows" in header or "Image Storage" in kind)


def is_localiser(header: Any) -> bool:
    """Whether an image is a screen grab or a localiser, which scanners put among the slices."""
    return header.get("SOPClassUID") == _SCREEN_GRAB or "LOCALIZER" in (
        header.get("ImageType") or ()
    )


def images_in(place: Path, files: Sequence[Path] = ()) -> dict[Path, Any]:
    """Return the headers of a series: the `files`, a folder's one series, or that of one slice."""
    headers = {path: header_of(path) for path in files or _files_at(place)}
    images = {path: own for path, own in headers.items() if is_image(own)}
    if place in headers:
        series = headers[place].get("SeriesInstanceUID")
        images = {
            p: own for p, own in images.items() if own.get("SeriesInstanceUID") in (series, None)
        }
    images = {path: own for path, own in images.items() if not is_localiser(own)} or images
    if damaged := [path for path, own in images.items() if "Rows" not in own]:
        raise ValueError(
            f"{len(damaged)} of its DICOM files are damaged, such as {damaged[0].name}"
        )
    if (count := len({own.get("SeriesInstanceUID") for own in images.values()})) != 1:
        raise ValueError(f"it holds {count} DICOM series; name one slice of the one that you mean")
    if any("MOSAIC" in (own.get("ImageType") or ()) for own in images.values()):
        raise ValueError(
            "it is a Siemens mosaic, with many slices in one image; dcm2niix unpacks it"
        )
    return images


def has_frames(header: Any) -> bool:
    return "PerFrameFunctionalGroupsSequence" in header


def values(header: Any, group: str, name: str, default: Any = None) -> list[Any]:
    """Return an attribute for each of a file's frames: its own, the shared one, or the file's."""
    shared = list(header.get("SharedFunctionalGroupsSequence") or ())

    def of(frame: Any) -> Any:
        places = [own[group][0] for own in (frame, *shared) if own is not None and own.get(group)]
        found = (place.get(name) for place in (*places, header))
        return next((value for value in found if value not in (None, "")), default)

    return list(map(of, header.PerFrameFunctionalGroupsSequence if has_frames(header) else [None]))


def stack_of(headers: list[Any]) -> Stack:
    def numbers(group: str, name: str) -> Floats:
        found = [value for header in headers for value in values(header, group, name)]
        if any(value is None for value in found):
            raise ValueError("its slices do not say where they lie")
        return np.array(found, np.float64)

    places = numbers("PlanePositionSequence", "ImagePositionPatient")
    sides = numbers("PlaneOrientationSequence", "ImageOrientationPatient")
    pixels = numbers("PixelMeasuresSequence", "PixelSpacing")
    if np.ptp(sides, axis=0).max() > 1e-3:
        raise ValueError("its slices are not parallel; remove any localiser image")
    if np.ptp(pixels, axis=0).max() > 1e-3 * pixels.max():
        sizes = f"{pixels.min():.3g} to {pixels.max():.3g} mm"
        raise ValueError(f"its slices have pixels of {sizes}; keep those of one reconstruction")
    normal = np.cross(sides[0, :3], sides[0, 3:])
    order = np.argsort(places @ normal, kind="stable")
    gap = _even_gap(np.diff(places[order], axis=0), normal)
    affine = np.eye(4)
    affine[:3, :3] = np.column_stack([*sides[0].reshape(2, 3), normal]) * [*pixels[0, ::-1], gap]
    affine[:3, 3] = places[order[0]]
    return Stack(order.tolist(), affine)


def _even_gap(steps: Floats, normal: Floats) -> float:
    if not len(gaps := steps @ normal):
        raise ValueError("it has a single slice; put the whole series into its folder")
    if gaps.min() < 1e-3:
        raise ValueError(
            "two slices lie at one position, as with a duplicate, two echoes or a time series; "
            "dcm2niix sorts those out"
        )
    if np.abs(gaps - np.median(gaps)).max() > 0.1 * np.median(gaps):
        apart = f"{gaps.min():.3g} to {gaps.max():.3g} mm apart"
        raise ValueError(f"its slices are {apart}, as when one is missing")
    tilt = np.degrees(np.arccos(min(1, gaps.sum() / np.linalg.norm(steps.sum(0)))))
    if tilt > 0.5:
        raise ValueError(f"it has a gantry tilt of {tilt:.0f} degrees, which dcm2niix can undo")
    return float(gaps.mean())


def read_frames(images: dict[Path, Any], order: list[int]) -> NDArray[np.float32]:
    """Return the slices of multi-frame files, each with its own slope and intercept."""
    frames, rescale = [], "PixelValueTransformationSequence"
    for path, header in images.items():
        stored = dataset_of(path).pixel_array.reshape(-1, header.Rows, header.Columns)
        slopes = values(header, rescale, "RescaleSlope", 1)
        intercepts = values(header, rescale, "RescaleIntercept", 0)
        for frame, slope, intercept in zip(stored, slopes, intercepts, strict=True):
            frames.append((frame * float(slope) + float(intercept)).astype(np.float32))
    return np.stack([frames[index] for index in order])
