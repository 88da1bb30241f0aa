"""Writing a mask as a DICOM SEG that refers to its series.

Label 0 is the background, so the labels from 1 on are the foreground.
"""

import copy
import io
from typing import Any

import numpy as np

from common import __version__
from tensorflow_vnet.imaging.files import dicom, silence
from tensorflow_vnet.imaging.files.volumes import MARK, BadFileError, Volume
from tensorflow_vnet.imaging.label_map import LabelMap
from tensorflow_vnet.imaging.labels import Labels

# A SEG copies these from its series. They may be empty, but anonymisers remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName", "SliceThickness"),
)
_SERIES_NUMBER = 900  # after the scanner's own
_LONGEST_NAME = 64


def _add_missing_fields(header: Any) -> Any:
    """Return a copy of a header with an empty value for each required field that it lacks."""
    header = copy.deepcopy(header)
    for name in _MAY_BE_EMPTY:
        header.setdefault(name, None)
    return header


def _describe_segments(labels: Labels) -> list[Any]:
    """Return highdicom's description of a segment for each foreground label."""
    import highdicom

    tissue = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")  # the names have no codes
    learned = highdicom.sr.CodedConcept("123110", "DCM", "Artificial Intelligence")
    algorithm = highdicom.AlgorithmIdentificationSequence("Reprise V-Net", learned, __version__)
    names = (name.replace("\\", "/")[:_LONGEST_NAME] for name in labels.names[1:])
    return [
        highdicom.seg.SegmentDescription(number, name, tissue, tissue, "AUTOMATIC", algorithm)
        for number, name in enumerate(names, start=1)
    ]


def _build_segmentation(mask: LabelMap, labels: Labels, scan: Volume) -> Any:
    """Return highdicom's SEG of a mask, whose frames are in the order of the series' headers."""
    import highdicom  # slow to import

    silence.wrap_library("highdicom")
    headers = list(map(_add_missing_fields, scan.images.values()))
    # `pixels` is (slice, row, column). Labels that may overlap need a last axis, with 0 or 1 for
    # each.
    if labels.are_regions:
        # Each voxel's code is a row of `table`, which is above 0 for the labels that it is in.
        pixels = (mask.table[:, 1:] > 0).view(np.uint8)[scan.as_stored(mask.codes).T]
    else:
        pixels = scan.as_stored(mask.find_topmost_labels(range(len(labels)))).T
    return highdicom.seg.Segmentation(
        source_images=headers,
        pixel_array=pixels[np.argsort(dicom.stack_of(headers).order)],  # in the headers' order
        segmentation_type="BINARY",
        segment_descriptions=_describe_segments(labels),
        series_instance_uid=highdicom.UID(),
        series_number=_SERIES_NUMBER,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="Reprise",
        manufacturer_model_name=MARK,
        software_versions=__version__,
        device_serial_number="none",
        series_description="Automatic segmentation",
        specific_character_set="ISO_IR 192",
    )


def encode(mask: LabelMap, labels: Labels, scan: Volume) -> bytes:
    """Return the content of a SEG file for the mask of a scan that was read from DICOM."""
    content = io.BytesIO()
    try:
        with silence.silence_libraries():  # remarks on the series' own fields
            _build_segmentation(mask, labels, scan).save_as(content)
    except (AttributeError, TypeError, ValueError) as error:
        raise BadFileError(scan.path, f"no DICOM SEG can refer to it ({error})") from error
    return content.getvalue()
