"""What a written RTSTRUCT or SEG takes from its series: the patient, the study and the slices."""

import io
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.files import dicom, itk_files, nifti, silence
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume
from tensorflow_vnet.imaging.labels import Labels

# A file must have these, though they may be empty. Anonymisers remove them from a series.
PATIENT_AND_STUDY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
MANUFACTURER = "Reprise"
ALGORITHM = "Reprise V-Net"  # an RTSTRUCT has room for 16 characters
DESCRIPTION = "Automatic segmentation"
UTF_8 = "ISO_IR 192"
_LONGEST_NAME = 64


class Slice(NamedTuple):
    """An image of a series, or a frame of one."""

    header: Any
    frame_number: int | None  # from 1, in a file of several frames
    position: NDArray[np.float64]  # of its first pixel, in LPS
    plane: int  # the index of the scan's nearest plane, along the last of the file's axes


def get_patient_and_study(scan: Volume) -> dict[str, Any]:
    """Return the fields of `PATIENT_AND_STUDY` as the series has them, or else as None."""
    first = next(iter(scan.images.values()))
    return {field: first.get(field) for field in PATIENT_AND_STUDY}


def compute_affine_to_patient(scan: Volume) -> NDArray[np.float64]:
    """Return the matrix from a series' column, row and slice to DICOM's coordinates, LPS."""
    return np.asarray(itk_files.FLIP @ scan.placement)


def _list_classic_frames(header: Any, scan: Volume) -> list[Slice]:
    """Return the frames of a lone file that is not enhanced DICOM, and so places only its first."""
    to_patient = compute_affine_to_patient(scan)
    return [
        Slice(header, plane + 1, to_patient[:3] @ (0, 0, plane, 1), plane)
        for plane in range(scan.stored_shape[2])
    ]


def list_slices(scan: Volume) -> list[Slice]:
    """Return the slices of a scan's series, in the order of its headers and their frames.

    Each has the position that its header gives, which may differ a little from the scan's even
    grid. Planning systems take only contours that lie on a slice.
    """
    headers = list(scan.images.values())
    if len(headers) == 1 and not dicom.has_frames(headers[0]):
        return _list_classic_frames(headers[0], scan)
    stack = dicom.stack_of(headers)
    plane_by_index = dict(zip(stack.order, map(round, stack.levels), strict=True))
    slices: list[Slice] = []
    for header in headers:
        positions = dicom.list_frame_values(header, "PlanePositionSequence", "ImagePositionPatient")
        for number, position in enumerate(np.array(positions, float), start=1):
            frame_number = number if len(positions) > 1 else None
            slices.append(Slice(header, frame_number, position, plane_by_index[len(slices)]))
    return slices


def arrange_as_images(values: NDArray[Any], scan: Volume) -> NDArray[Any]:
    """Return values on the scan's grid as (plane, row, column), each plane whole in memory."""
    return nifti.copy_in_file_order(scan.as_stored(values)).T


def list_names(labels: Labels) -> list[str]:
    """Return the foreground labels' names, without what a DICOM field cannot hold."""
    names = (re.sub(r"[\x00-\x1f]", " ", name).replace("\\", "/") for name in labels.names[1:])
    return [name[:_LONGEST_NAME] for name in names]


def encode_file(kind: str, scan: Volume, build: Callable[[], Any]) -> bytes:
    """Return the content of the dataset that `build` makes. An error names the series."""
    content = io.BytesIO()
    try:
        with silence.silence_libraries():  # remarks on the series' own fields
            build().save_as(content, enforce_file_format=True)
    except (AttributeError, TypeError, ValueError) as error:
        raise BadFileError(scan.path, f"no DICOM {kind} can refer to it ({error})") from error
    return content.getvalue()
