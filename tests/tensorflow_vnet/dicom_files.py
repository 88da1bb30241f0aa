"""DICOM series and RTSTRUCT files, written with pydicom alone."""

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset

AXIAL, CORONAL = (1, 0, 0, 0, 1, 0), (1, 0, 0, 0, 0, -1)
ORIGIN, STEPS = np.array([-7.0, 3.0, 20.0]), np.array([1.0, 1.2, 1.25])  # by column, row and slice


def item(**fields):
    data = Dataset()
    data.update(fields)
    return data


def _write(path, kind, **fields):
    data = item(SOPClassUID=kind, SOPInstanceUID=uid.generate_uid(), **fields)
    data.file_meta = pydicom.dataset.FileMetaDataset()
    data.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return data


def position(index, sides=AXIAL):
    axes = np.reshape(sides, (2, 3))
    return (ORIGIN + (np.array(index) * STEPS) @ [*axes, np.cross(*axes)]).round(4).tolist()


def write_series(folder, voxels, patient="p", modality="MR", sides=AXIAL, levels=None, **fields):
    """Write (column, row, slice) under names in no order, and return a slice's header.

    `levels` has each slice's place in steps, and `fields` go into every header.
    """
    shared = {
        f"{name}UID": uid.generate_uid()
        for name in ("SeriesInstance", "StudyInstance", "FrameOfReference")
    }
    shared |= {"PatientID": patient, "Modality": modality, "ImageOrientationPatient": list(sides)}
    shared |= {"Columns": voxels.shape[0], "Rows": voxels.shape[1], "SamplesPerPixel": 1}
    shared |= {"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15, "PixelRepresentation": 1}
    shared |= {"PhotometricInterpretation": "MONOCHROME2", "PixelSpacing": [STEPS[1], STEPS[0]]}
    shared |= fields
    kind = uid.CTImageStorage if modality == "CT" else uid.MRImageStorage
    for z in range(voxels.shape[2]):
        shuffled = z * 7 % 101 + z // 101 * 101
        path = folder / f"{shuffled}-{shared['SeriesInstanceUID'][-9:]}"
        own = {"PixelData": voxels[:, :, z].T.astype("<i2").tobytes()}
        corner = position((0, 0, levels[z] if levels else z), sides)
        header = _write(path, kind, ImagePositionPatient=corner, **own, **shared)
    return header


def box(start, stop, sides=AXIAL):
    """The contours around the voxels from `start` up to `stop`."""
    (a, b), (c, d) = np.subtract([start[:2], stop[:2]], 0.5)
    corners = ((a, b), (c, b), (c, d), (a, d))
    return [
        [value for x, y in corners for value in position((x, y, z), sides)]
        for z in range(start[2], stop[2])
    ]


def write_rtstruct(path, series, structures, kind="CLOSED_PLANAR"):
    """`structures` maps names to lists of contours."""
    referenced = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=series.SeriesInstanceUID)])
    frame = item(
        FrameOfReferenceUID=series.FrameOfReferenceUID, RTReferencedStudySequence=[referenced]
    )
    drawn = [
        item(
            ReferencedROINumber=number,
            ContourSequence=[item(ContourGeometricType=kind, ContourData=c) for c in own],
        )
        for number, own in enumerate(structures.values(), start=5)
    ]
    _write(
        path,
        uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        SeriesInstanceUID=uid.generate_uid(),
        ReferencedFrameOfReferenceSequence=[frame],
        StructureSetROISequence=[
            item(ROINumber=n, ROIName=name) for n, name in enumerate(structures, start=5)
        ],
        ROIContourSequence=drawn[::-1],
    )
    return path


def write_clinic(root, patients=tuple(range(10)), seed=0):
    """Each patient has a bright gland with a brighter lesion, which every fourth has not drawn."""
    for number in patients:
        random = np.random.default_rng(number + 1000 * seed)
        start = random.integers(1, 5, 3)
        boxes = {"Gland": (start, start + 9), "lesion": (start + 2, start + 7)}
        voxels = random.normal(200, 20, (16, 16, 16))
        for corners in boxes.values():
            voxels[tuple(map(slice, *corners))] += 200
        series = write_series(root / f"scan {number}", voxels, patient=f"id{number}")
        drawn = {name: box(*corners) for name, corners in boxes.items()}
        drawn |= {"lesion": []} if number % 4 == 0 else {}
        write_rtstruct(root / "contours" / f"{max(patients) + 1 - number}.dcm", series, drawn)
    return root
