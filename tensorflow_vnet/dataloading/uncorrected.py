"""Recognising predictions that nobody has corrected, so that they are never scored as truth.

A predicted mask's header has a *signature*: this app's name and a digest of the voxels. An editor
may keep the header, so a mask counts as corrected once its voxels no longer match the digest.
"""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common import editable_files
from common.errors import UsageError
from tensorflow_vnet.dataloading.cases import map_cases
from tensorflow_vnet.dataloading.task import Case
from tensorflow_vnet.imaging.files import (
    dicom,
    dicom_provenance,
    image_files,
    masks,
    signatures,
    volumes,
)

NOTHING_TO_SCORE = (
    "the masks to score against are all predictions that nobody has corrected. Correct them, or "
    "give masks that people have drawn."
)


def is_uncorrected(path: Path) -> bool:
    """Return whether a mask, or any file of a folder of organs, is still as it was predicted."""
    if path.is_dir():
        return any(map(is_uncorrected, masks.find_organ_files(path).values()))
    if dicom.is_dicom(path):
        return dicom_provenance.is_untouched_prediction(path)
    signature = signatures.read(path)
    if not signature.startswith(signatures.MARK):
        return False
    # Earlier releases wrote no digest. Only the folder that they wrote into knows their files.
    if signature == signatures.MARK:
        return not editable_files.find_edited([path.resolve()])
    if image_files.is_image(path):
        with volumes.report_unreadable(path):
            shown, indices, *_ = image_files.read_mask(path)
        return signature == signatures.sign_mask(shown if indices is None else indices)
    mask = volumes.read(path, is_literal=True)
    return signature == signatures.sign_mask(mask.as_stored(mask.voxels))


def find(cases: Sequence[Case]) -> NDArray[np.bool_]:
    """Return for each case whether its mask is an uncorrected prediction."""

    def has_uncorrected_mask(case: Case) -> bool:
        return any(map(is_uncorrected, case.masks))

    # A bad file's result is its error. It is reported where the case is used.
    results = map_cases(has_uncorrected_mask, cases, max_threads=2)
    return np.array([result is True for result in results], bool)


def describe(cases: Sequence[Case], is_predicted: NDArray[np.bool_]) -> list[str]:
    """Return a note on the cases that `is_predicted` marks, if there are any."""
    if not is_predicted.any():
        return []
    example = cases[int(is_predicted.argmax())].name
    if is_predicted.sum() == 1:
        return [f"Nobody has corrected the predicted mask of {example}, so it is not scored."]
    return [
        f"{is_predicted.sum()} masks are predictions that nobody has corrected, such as that of "
        f"{example}. They are not scored."
    ]


def leave_out(cases: Sequence[Case]) -> tuple[list[Case], list[str]]:
    """Return the cases that may be scored, and a note on the others. Refuses if none is left."""
    is_predicted = find(cases)
    if is_predicted.all():
        raise UsageError(NOTHING_TO_SCORE)
    return list(compress(cases, ~is_predicted)), describe(cases, is_predicted)
