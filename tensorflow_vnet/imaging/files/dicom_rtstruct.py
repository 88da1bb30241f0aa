"""Writing a mask as a DICOM RTSTRUCT: contours on the slices of its series.

Each label is a structure, or *ROI*, whose number is the label's index. A hole is a contour inside
another, which planning systems know better than the standard's newer CLOSEDPLANAR_XOR.
"""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from common import __version__
from tensorflow_vnet.imaging import colours
from tensorflow_vnet.imaging.files import dicom_provenance, dicom_references, tracing
from tensorflow_vnet.imaging.files.dicom_references import Slice
from tensorflow_vnet.imaging.files.polygons import Floats
from tensorflow_vnet.imaging.files.volumes import MARK, Volume
from tensorflow_vnet.imaging.label_map import Box, LabelMap
from tensorflow_vnet.imaging.labels import Labels

_SERIES_NUMBER = 901  # after the scanner's own and the SEG's
_LABEL = "Reprise V-Net"  # of at most 16 characters
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, as planning systems write
_OPTIONAL_FIELDS = ("IssuerOfPatientID", "StudyDescription")
_LATIN_1 = "ISO_IR 100"
_TARGET = re.compile(r"[GCP]TV")  # with which the names of target volumes start


class _Contour(NamedTuple):
    image: Any  # the reference to its slice
    points: Floats  # a row of x, y and z in LPS for each corner


def _make_item(**fields: Any) -> Any:
    """Return pydicom's dataset with these fields."""
    import pydicom  # slow to import

    item = pydicom.Dataset()
    item.update(fields)
    return item


def _refer_to_image(header: Any) -> Any:
    return _make_item(
        ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID
    )


def _refer_to_slice(image: Slice) -> Any:
    reference = _refer_to_image(image.header)
    if image.frame_number:
        reference.ReferencedFrameNumber = image.frame_number
    return reference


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


def _trace_labels(mask: LabelMap, scan: Volume) -> Iterator[list[_Contour]]:
    """Yield the contours of each foreground label, from the first slice to the last."""
    stored = LabelMap(scan.as_stored(mask.codes), mask.table)  # column, row, slice
    slices = sorted(dicom_references.list_slices(scan), key=lambda image: image.plane)
    references = list(map(_refer_to_slice, slices))
    # The vectors from a pixel to the next column's and to the next row's.
    pixel_steps = dicom_references.compute_affine_to_patient(scan)[:3, :2].T

    def trace(label: int, box: Box) -> Iterator[_Contour]:
        columns, rows, planes = box
        box_start = np.array([columns.start, rows.start])
        inside = stored.is_inside(label, box)
        for image, reference in zip(slices, references, strict=True):
            if planes.start <= image.plane < planes.stop:
                for corners in tracing.trace_outlines(inside[..., image.plane - planes.start]):
                    points = image.position + (corners + box_start) @ pixel_steps
                    yield _Contour(reference, points.round(dicom_provenance.DECIMALS))

    for label, box in enumerate(stored.find_boxes(), start=1):
        yield list(trace(label, box)) if box else []


def _describe_contour(contour: _Contour) -> Any:
    """Return the item of a contour, for a file in Implicit VR."""
    item = _make_item(
        ContourImageSequence=[contour.image],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(contour.points),
    )
    # A fixed count of decimals keeps each number within the 16 characters of a decimal string.
    template = b"\\".join([b"%%.%df" % dicom_provenance.DECIMALS] * contour.points.size)
    text = template % tuple(contour.points.ravel().tolist())
    padding = b" " * (len(text) % 2)
    # The file stores no VR, and bytes spare pydicom an object for each of a million numbers.
    item.add_new("ContourData", "OB", text + padding)
    return item


def _add_structure(rtstruct: Any, number: int, name: str, contours: Sequence[_Contour]) -> None:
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
        drawing.ContourSequence = list(map(_describe_contour, contours))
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


def _start_file(headers: Sequence[Any], names: Sequence[str]) -> Any:
    """Return an RTSTRUCT without structures, of the patient and the study that `headers` have."""
    from pydicom import FileMetaDataset, uid

    first = headers[0]
    copied = {field: first.get(field) for field in dicom_references.PATIENT_AND_STUDY}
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
        StructureSetLabel=_LABEL,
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
    rtstruct = _start_file(list(scan.images.values()), names)
    structures = zip(names, _trace_labels(mask, scan), strict=True)
    for number, (name, contours) in enumerate(structures, start=1):
        _add_structure(rtstruct, number, name, contours)
    return rtstruct


def encode(mask: LabelMap, labels: Labels, scan: Volume) -> bytes:
    """Return the content of an RTSTRUCT file for the mask of a scan that was read from DICOM."""
    return dicom_references.encode_file(
        "RTSTRUCT", scan, lambda: _build_structure_set(mask, labels, scan)
    )
