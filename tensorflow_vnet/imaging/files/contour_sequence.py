"""A structure's contours as the bytes of a ContourSequence, in Implicit VR Little Endian.

A scan has thousands of contours with a million numbers. pydicom makes an object of each field and
each number, which takes many times longer than the tracing.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from tensorflow_vnet.imaging.files.dicom_provenance import DECIMALS
from tensorflow_vnet.imaging.files.dicom_references import Slice
from tensorflow_vnet.imaging.files.polygons import Floats

# DICOM's tags, each a group and an element. A dataset must have its fields in this order.
_REFERENCED_SOP_CLASS_UID = (0x0008, 0x1150)
_REFERENCED_SOP_INSTANCE_UID = (0x0008, 0x1155)
_REFERENCED_FRAME_NUMBER = (0x0008, 0x1160)
_CONTOUR_IMAGE_SEQUENCE = (0x3006, 0x0016)
_CONTOUR_GEOMETRIC_TYPE = (0x3006, 0x0042)
_NUMBER_OF_CONTOUR_POINTS = (0x3006, 0x0046)
_CONTOUR_DATA = (0x3006, 0x0050)
_ITEM = (0xFFFE, 0xE000)  # of a sequence
# A fixed count of decimals keeps each number within the 16 characters of a decimal string.
_NUMBER_FORMAT = f"%.{DECIMALS}f"


class Contour(NamedTuple):
    image: Slice  # that it lies on
    points: Floats  # a row of x, y and z in LPS for each corner


def _encode_field(tag: tuple[int, int], content: bytes) -> bytes:
    return struct.pack("<HHI", *tag, len(content)) + content


def _encode_text(tag: tuple[int, int], text: str, padding: str = " ") -> bytes:
    """Return a field of text, which DICOM pads to an even length."""
    return _encode_field(tag, (text + padding * (len(text) % 2)).encode("ascii"))


def _refer_to_slice(image: Slice) -> bytes:
    """Return the item that names an image, and the frame if its file has several."""
    fields = _encode_text(_REFERENCED_SOP_CLASS_UID, image.header.SOPClassUID, padding="\0")
    fields += _encode_text(_REFERENCED_SOP_INSTANCE_UID, image.header.SOPInstanceUID, padding="\0")
    if image.frame_number:
        fields += _encode_text(_REFERENCED_FRAME_NUMBER, str(image.frame_number))
    return _encode_field(_ITEM, fields)


def _encode_contour(contour: Contour) -> bytes:
    template = "\\".join([_NUMBER_FORMAT] * contour.points.size)
    fields = _encode_field(_CONTOUR_IMAGE_SEQUENCE, _refer_to_slice(contour.image))
    fields += _encode_text(_CONTOUR_GEOMETRIC_TYPE, "CLOSED_PLANAR")
    fields += _encode_text(_NUMBER_OF_CONTOUR_POINTS, str(len(contour.points)))
    fields += _encode_text(_CONTOUR_DATA, template % tuple(contour.points.ravel().tolist()))
    return _encode_field(_ITEM, fields)


def encode(contours: Iterable[Contour]) -> bytes:
    """Return the sequence's value, which has an item for each contour."""
    return b"".join(map(_encode_contour, contours))
