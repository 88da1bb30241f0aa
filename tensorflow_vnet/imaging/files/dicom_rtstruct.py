"""Writing a mask as a DICOM RTSTRUCT: contours on the slices of its series.

Each label is a structure, or *ROI*, whose number is the label's index. A hole is a contour inside
another, which planning systems know better than the standard's newer CLOSEDPLANAR_XOR.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from common import __version__
from tensorflow_vnet.imaging import colours
from tensorflow_vnet.imaging.files import (
    contour_sequence,
    dicom_provenance,
    dicom_references,
    tracing,
)
from tensorflow_vnet.imaging.files.contour_sequence import Contour
from tensorflow_vnet.imaging.files.dicom_provenance import DECIMALS
from tensorflow_vnet.imaging.files.signatures import MARK
from tensorflow_vnet.imaging.files.volumes import Volume
from tensorflow_vnet.imaging.label_map import LabelMap
from tensorflow_vnet.imaging.labels import Labels

_SERIES_NUMBER = 901  # after the scanner's own and the SEG's
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, as planning systems write
_OPTIONAL_FIELDS = ("IssuerOfPatientID", "StudyDescription")
_LATIN_1 = "ISO_IR 100"
_TARGET = re.compile(r"[GCP]TV")  # with which the names of target volumes start


def _make_item(**fields: Any) -> Any:
    """Return pydicom's dataset with these fields."""
    import pydicom  # slow to import

    item: Any = pydicom.Dataset()  # whose `update` takes keywords, though its types deny that
    item.update(fields)
    return item


def _refer_to_image(header: Any) -> Any:
    return _make_item(
        ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID
    )


def _refer_to_series(headers: Sequence[Any]) -> Any:
    """Return the item that leads from the frame of reference to the series and all its images."""
    first = headers[0]
    series = _make_item(
        SeriesInstanceUID=first.SeriesInstanceUID,
        ContourImageSequence=list(map(_refer_to_image, headers)),
    )
    study = _make_item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=first.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    return _make_item(
        FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study]
    )


def _trace_labels(mask: LabelMap, scan: Volume) -> dict[int, list[Contour]]:
    """Return the contours of each foreground label, from the first slice to the last."""
    codes = dicom_references.arrange_as_images(mask.codes, scan)
    # The vectors from a pixel to the next row's and to the next column's.
    pixel_steps = dicom_references.compute_affine_to_patient(scan)[:3, [1, 0]].T
    contours_by_label = defaultdict(list)
    for image in sorted(dicom_references.list_slices(scan), key=lambda image: image.plane):
        plane = LabelMap(codes[image.plane], mask.table)
        for label, box in enumerate(plane.find_boxes(), start=1):
            if box is None:
                continue
            box_start = [span.start for span in box]
            for corners in tracing.trace_outlines(plane.is_inside(label, box)):
                points = image.position + (corners + box_start) @ pixel_steps
                contours_by_label[label].append(Contour(image, points.round(DECIMALS)))
    return contours_by_label


def _add_structure(rtstruct: Any, number: int, name: str, contours: Sequence[Contour]) -> None:
    """Enter a structure in the file's three lists. One that is absent has no contours."""
    roi = _make_item(
        ROINumber=number,
        ReferencedFrameOfReferenceUID=rtstruct.FrameOfReferenceUID,
        ROIName=name,
        ROIGenerationAlgorithm=dicom_provenance.AUTOMATIC,
        ROIGenerationDescription=dicom_provenance.sign_contours(one.points for one in contours),
    )
    rtstruct.StructureSetROISequence.append(roi)

    colour = list(colours.choose_rgb(number))
    drawing = _make_item(ReferencedROINumber=number, ROIDisplayColor=colour)
    if contours:
        # Implicit VR stores no type, so a reader takes these bytes for the sequence that they are.
        drawing.add_new("ContourSequence", "OB", contour_sequence.encode(contours))
    rtstruct.ROIContourSequence.append(drawing)

    target = _TARGET.match(name.upper())
    observation = _make_item(
        ObservationNumber=number,
        ReferencedROINumber=number,
        RTROIInterpretedType=target[0] if target else None,  # any other may be an organ or a lesion
        ROIInterpreter=None,
    )
    rtstruct.RTROIObservationsSequence.append(observation)


def _choose_character_set(texts: Sequence[str]) -> str:
    """Return Latin-1 if it has all characters of the texts, since older systems lack UTF-8."""
    try:
        "".join(texts).encode("latin-1")
    except UnicodeEncodeError:
        return dicom_references.UTF_8
    return _LATIN_1


def _start_file(scan: Volume, names: Sequence[str]) -> Any:
    """Return an RTSTRUCT without structures, of the scan's patient and study."""
    from pydicom import FileMetaDataset, uid

    headers = list(scan.images.values())
    first = headers[0]
    copied = dicom_references.get_patient_and_study(scan)
    copied |= {field: first.get(field) for field in _OPTIONAL_FIELDS if field in first}
    now = datetime.now()
    rtstruct = _make_item(
        **copied,
        SpecificCharacterSet=_choose_character_set([*names, *map(str, copied.values())]),
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(prefix=None),
        InstanceNumber=1,
        StudyInstanceUID=first.StudyInstanceUID,
        Modality="RTSTRUCT",
        SeriesInstanceUID=uid.generate_uid(prefix=None),
        SeriesNumber=_SERIES_NUMBER,
        SeriesDescription=dicom_references.DESCRIPTION,
        OperatorsName=None,
        Manufacturer=dicom_references.MANUFACTURER,
        ManufacturerModelName=MARK,
        SoftwareVersions=__version__,
        FrameOfReferenceUID=first.FrameOfReferenceUID,
        PositionReferenceIndicator=first.get("PositionReferenceIndicator"),
        StructureSetLabel=dicom_references.ALGORITHM,
        StructureSetName=dicom_references.DESCRIPTION,
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[_refer_to_series(headers)],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    rtstruct.file_meta = FileMetaDataset()
    # Explicit VR has no room for a contour of over 65,534 bytes.
    rtstruct.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return rtstruct


def _build_structure_set(mask: LabelMap, labels: Labels, scan: Volume) -> Any:
    names = dicom_references.list_names(labels)
    rtstruct = _start_file(scan, names)
    contours_by_label = _trace_labels(mask, scan)
    for label, name in enumerate(names, start=1):
        _add_structure(rtstruct, label, name, contours_by_label.get(label, []))
    return rtstruct


def encode(mask: LabelMap, labels: Labels, scan: Volume) -> bytes:
    """Return the content of an RTSTRUCT file for the mask of a scan that was read from DICOM."""
    return dicom_references.encode_file(
        "RTSTRUCT", scan, lambda: _build_structure_set(mask, labels, scan)
    )
