"""Writing a mask as a DICOM SEG that refers to its series.

Label 0 is the background, so the labels from 1 on are the foreground.
"""

import copy
from typing import Any

import numpy as np

from common import __version__
from tensorflow_vnet.imaging import colours
from tensorflow_vnet.imaging.files import dicom, dicom_provenance, dicom_references, silence
from tensorflow_vnet.imaging.files.signatures import MARK
from tensorflow_vnet.imaging.files.volumes import Volume
from tensorflow_vnet.imaging.label_map import LabelMap
from tensorflow_vnet.imaging.labels import Labels

_SERIES_NUMBER = 900  # after the scanner's own


def _add_missing_fields(header: Any, slice_distance: float) -> Any:
    """Return a copy of a header with each field that a SEG takes from it and must have.

    Those of the patient and the study are empty, since highdicom refuses what some anonymisers
    write there, such as the date 00000000.
    """
    header = copy.deepcopy(header)
    header.update(dict.fromkeys(dicom_references.PATIENT_AND_STUDY))
    measures = header
    if dicom.has_frames(header):
        # highdicom looks only in the shared group. All frames of a scan have one size of pixel.
        shared = header.SharedFunctionalGroupsSequence[0]
        first_frame = header.PerFrameFunctionalGroupsSequence[0]
        for group in ("PixelMeasuresSequence", "PlaneOrientationSequence"):
            shared.setdefault(group, first_frame.get(group))
        measures = shared.PixelMeasuresSequence[0]
    if not measures.get("SliceThickness"):
        measures.SliceThickness = f"{slice_distance:.6g}"
    # A scanner's value may be negative or wrong. Without one, highdicom measures the distance.
    measures.pop("SpacingBetweenSlices", None)
    return header


def _describe_segments(labels: Labels) -> list[Any]:
    """Return highdicom's description of a segment for each foreground label."""
    import highdicom

    tissue = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")  # the names have no codes
    learned = highdicom.sr.CodedConcept("123110", "DCM", "Artificial Intelligence")
    algorithm = highdicom.AlgorithmIdentificationSequence(
        dicom_references.ALGORITHM, learned, __version__
    )
    segments = []
    for number, name in enumerate(dicom_references.list_names(labels), start=1):
        segment = highdicom.seg.SegmentDescription(
            segment_number=number,
            segment_label=name,
            segmented_property_category=tissue,
            segmented_property_type=tissue,
            algorithm_type=dicom_provenance.AUTOMATIC,
            algorithm_identification=algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(*colours.choose_rgb(number)),
        )
        segments.append(segment)
    return segments


def _build_segmentation(mask: LabelMap, labels: Labels, scan: Volume) -> Any:
    """Return highdicom's SEG of a mask, whose frames are in the order of the series' headers."""
    import highdicom  # slow to import

    silence.wrap_library("highdicom")
    slice_distance = float(np.linalg.norm(scan.placement[:3, 2]))
    headers = [_add_missing_fields(header, slice_distance) for header in scan.images.values()]
    planes = [image.plane for image in dicom_references.list_slices(scan)]
    # `pixels` is (slice, row, column). Labels that may overlap need a last axis, with 0 or 1 for
    # each.
    if labels.are_regions:
        codes = dicom_references.arrange_as_images(mask.codes, scan)[planes]
        # Each voxel's code is a row of `table`, which is above 0 for the labels that it is in.
        pixels = (mask.table[:, 1:] > 0).view(np.uint8)[codes]
    else:
        indices = mask.find_topmost_labels(range(len(labels)))
        pixels = dicom_references.arrange_as_images(indices, scan)[planes]
    seg: Any = highdicom.seg.Segmentation(
        source_images=headers,
        pixel_array=pixels,
        segmentation_type="BINARY",
        segment_descriptions=_describe_segments(labels),
        series_instance_uid=highdicom.UID(),
        series_number=_SERIES_NUMBER,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer=dicom_references.MANUFACTURER,
        manufacturer_model_name=MARK,
        software_versions=__version__,
        device_serial_number="none",
        series_description=dicom_references.DESCRIPTION,
        specific_character_set=dicom_references.UTF_8,
    )
    seg.update(dicom_references.get_patient_and_study(scan))
    seg.ContentDescription = dicom_provenance.sign_segments(seg)
    return seg


def encode(mask: LabelMap, labels: Labels, scan: Volume) -> bytes:
    """Return the content of a SEG file for the mask of a scan that was read from DICOM."""
    return dicom_references.encode_file(
        "SEG", scan, lambda: _build_segmentation(mask, labels, scan)
    )
