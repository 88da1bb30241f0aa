"""Telling this app's RTSTRUCT and SEG files from the corrections that people have made of them.

An editor may keep the fields that name a file's writer. So each predicted structure of an RTSTRUCT,
and each SEG as a whole, has a *signature*: a text with a digest of what was predicted. It no longer
fits after a correction, but still does after a change of names, UIDs or transfer syntax.

Anonymisers remove such texts, and earlier releases wrote none. A file that names this app as its
writer then counts as untouched, since a prediction must never pass for the truth.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tensorflow_vnet.imaging.files import contours, dicom, silence
from tensorflow_vnet.imaging.files.polygons import Floats
from tensorflow_vnet.imaging.files.signatures import MARK, sign

DECIMALS = 4  # of the coordinates in mm that are written and signed
AUTOMATIC = "AUTOMATIC"  # DICOM's word for what an algorithm has drawn


def sign_contours(outlines: Iterable[Floats]) -> str:
    """Return the signature of a structure, given the points of its contours, in any order."""
    whole_numbers = (np.rint(points * 10**DECIMALS).astype("<i8") for points in outlines)
    return sign(sorted(numbers.tobytes() for numbers in whole_numbers))


def sign_segments(seg: Any) -> str:
    """Return the signature of a SEG: of its frames, and of the segment that each belongs to."""
    numbers = dicom.list_frame_values(
        seg, "SegmentIdentificationSequence", "ReferencedSegmentNumber"
    )
    # A file pads its pixels with a zero to an even length.
    return sign([str(numbers).encode(), seg.PixelData.rstrip(b"\0")])


def _get_signature(dataset: Any, field: str) -> str:
    """Return the signature in a field, or "" if the field holds none."""
    text = str(dataset.get(field) or "")
    return text if text.startswith(MARK) else ""


def _names_this_app(header: Any) -> bool:
    return bool(header.get("ManufacturerModelName") == MARK)


def find_predicted_rois(rtstruct: Any) -> dict[int, str]:
    """Return the signature, or "", of each structure that this app predicted, by its ROI number."""
    signatures = {}
    for roi in rtstruct.get("StructureSetROISequence") or ():
        signature = _get_signature(roi, "ROIGenerationDescription")
        is_automatic = roi.get("ROIGenerationAlgorithm") == AUTOMATIC
        if signature or (is_automatic and _names_this_app(rtstruct)):
            signatures[int(roi.ROINumber)] = signature
    return signatures


def _list_contours_by_roi(rtstruct: Any) -> dict[int, Any]:
    """Return the contours of each structure that has any, by its ROI number."""
    rois = rtstruct.get("ROIContourSequence") or ()
    drawn = [roi for roi in rois if roi.get("ContourSequence")]
    return {int(roi.ReferencedROINumber): roi.ContourSequence for roi in drawn}


def find_untouched_rois(rtstruct: Any) -> set[int]:
    """Return the ROI numbers of the structures that are still as this app predicted them."""
    untouched = set()
    contours_by_roi = _list_contours_by_roi(rtstruct)
    for number, signature in find_predicted_rois(rtstruct).items():
        outlines = map(contours.read_points, contours_by_roi.get(number, ()))
        if not signature or signature == sign_contours(outlines):
            untouched.add(number)
    return untouched


def _is_untouched_rtstruct(rtstruct: Any) -> bool:
    """Return whether no predicted structure has been changed, and no other has been drawn."""
    predicted = find_predicted_rois(rtstruct).keys()
    if not predicted:
        return False
    return find_untouched_rois(rtstruct) >= predicted | _list_contours_by_roi(rtstruct).keys()


@silence.silence_libraries()
def is_untouched_prediction(path: Path, header: Any = None) -> bool:
    """Return whether a DICOM file is this app's RTSTRUCT or SEG, and nobody has corrected it.

    `header` is the file's, if it has been read already. A damaged file raises pydicom's error.
    """
    if header is None:
        header = dicom.read_header(path)
    if header.get("Modality") == "RTSTRUCT":
        return _is_untouched_rtstruct(header)
    signature = _get_signature(header, "ContentDescription")
    if not signature:
        return _names_this_app(header)
    return signature == sign_segments(dicom.read_dataset(path))
