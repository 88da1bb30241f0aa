"""Signing the masks that this app predicts, and recognising them later.

A *signature* is a text in a file's header: `MARK`, and a digest of what was predicted. Earlier
releases wrote `MARK` alone.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.files import dicom, image_files, itk_files, nifti, silence

MARK = "reprise V-Net mask"  # in the header of each mask that this app writes
_DIGEST_DIGITS = 16  # a signature must fit into a DICOM field of 64 characters


def sign(parts: Iterable[bytes]) -> str:
    """Return the signature of a prediction, given the parts of its content."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return f"{MARK} {digest.hexdigest()[:_DIGEST_DIGITS]}"


def sign_mask(values: NDArray[Any]) -> str:
    """Return the signature of a mask's voxels.

    `values` have the axes of the mask's file. Their type does not enter the digest.
    """
    is_labelled = values != 0
    return sign([np.packbits(is_labelled).tobytes(), values[is_labelled].astype("<f4").tobytes()])


@silence.silence_libraries()
def read(path: Path) -> str:
    """Return the text of the header's field in which this app signs its masks, or ""."""
    try:
        if dicom.is_dicom(path):
            return str(dicom.read_header(path).get("ManufacturerModelName", ""))
        if path.name.lower().endswith(itk_files.SUFFIXES):
            return itk_files.read_header_fields(path).get(itk_files.WRITER, "")
        if image_files.is_image(path):
            return image_files.read_writer(path)
        return nifti.read_description(path).decode()
    except Exception:  # whatever it is, this app did not write it
        return ""


def is_predicted_mask(path: Path) -> bool:
    """Return whether a file's header says that this app wrote it."""
    return read(path).startswith(MARK)
