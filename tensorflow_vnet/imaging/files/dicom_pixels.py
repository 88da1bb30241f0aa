"""Decoding the frames of a DICOM file, however they are compressed."""

from typing import Any

import SimpleITK
from numpy.typing import NDArray

from common.scratch import scratch_folder

_PIXEL_FIELDS = (
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PixelData"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation"),
)


def _decode_jpeg(data: Any) -> NDArray[Any]:
    """Return the stored values of JPEG frames. pydicom cannot decode lossless or 12-bit ones.

    SimpleITK would rescale all frames like the first, so it gets a file with only the pixels.
    """
    import pydicom

    bare = pydicom.Dataset()
    for name in _PIXEL_FIELDS:
        if name in data:
            bare.add(data[name])
    bare.PhotometricInterpretation = "MONOCHROME2"  # MONOCHROME1 would be inverted
    bare.SOPClassUID = pydicom.uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    bare.SOPInstanceUID = pydicom.uid.generate_uid()
    bare.ensure_file_meta()
    bare.file_meta.TransferSyntaxUID = data.file_meta.TransferSyntaxUID
    with scratch_folder() as scratch:
        path = scratch / "frames.dcm"
        bare.save_as(path, enforce_file_format=True)
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path, imageIO="GDCMImageIO"))


def decode(data: Any) -> NDArray[Any]:
    """Return the stored values of pydicom's dataset as (frame, row, column), without rescaling."""
    import pydicom  # slow to import, and most scans are not DICOM

    is_jpeg = data.file_meta.get("TransferSyntaxUID") in pydicom.uid.JPEGTransferSyntaxes
    frames: NDArray[Any] = _decode_jpeg(data) if is_jpeg else data.pixel_array
    return frames.reshape(-1, data.Rows, data.Columns)
