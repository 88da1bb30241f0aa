"""Telling a second copy of a series from another series under the same UIDs.

Synthetic and processed series often keep the headers of their source, so the pixels decide.

A *batch* is the images that share a folder, a patient and the fields that describe a series.
"""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import watchdog
from tensorflow_vnet.imaging.files import dicom, dicom_pixels

_GEOMETRY = ("ImagePositionPatient", "ImageOrientationPatient")
_MEANING = (*_GEOMETRY, "PixelSpacing", "Rows", "Columns", "RescaleSlope", "RescaleIntercept")
_SERIES_FIELDS = ("Modality", "SeriesNumber", "SeriesDescription")


class Image(NamedTuple):
    path: Path
    uid: str
    patient: str
    position: str  # "" if it has none, as a file of many frames
    batch: Hashable  # images that share it are surely of one series

    @classmethod
    def from_header(cls, path: Path, header: Any) -> "Image":
        patient = str(header.get("PatientID") or "")
        has_position = header.get("ImagePositionPatient") and not dicom.is_localiser(header)
        position = str([header.get(name) for name in _GEOMETRY]) if has_position else ""
        batch = (path.parent, patient, *(str(header.get(name)) for name in _SERIES_FIELDS))
        return cls(path, str(header.get("SOPInstanceUID") or path), patient, position, batch)


def count_shared_folders(first: Path, second: Path) -> int:
    """Return how many folders two files' paths have in common."""
    return len(Path(os.path.commonpath([first.absolute().parent, second.absolute().parent])).parts)


def _has_same_pixels(first: Path, second: Path) -> bool:
    """Return whether two files hold the same image: equal geometry, scaling and pixels."""
    watchdog.heartbeat()
    try:
        one = dicom.read_dataset(first)
        other = dicom.read_dataset(second)
        if any(one.get(name) != other.get(name) for name in _MEANING):
            return False
        if one.file_meta.get("TransferSyntaxUID") == other.file_meta.get("TransferSyntaxUID"):
            return bool(one.PixelData == other.PixelData)
        return np.array_equal(dicom_pixels.decode(one), dicom_pixels.decode(other))
    except Exception:  # nothing proves them equal, and reading each says what is wrong with it
        return False


def _drop_repeats(batch: Iterable[Image]) -> list[Image]:
    """Return a batch's images without exact repeats.

    Two different images at one position both stay, so that reading the series refuses them.
    """
    originals: dict[tuple[str, str], Image] = {}
    images = []
    for image in batch:
        original = originals.setdefault((image.uid, image.position), image)
        if original is image or not _has_same_pixels(original.path, image.path):
            images.append(image)
    return images


def _find_additions(series: Sequence[Image], batch: Sequence[Image]) -> list[Image] | None:
    """Return the batch's images that a series lacks, or None if the two contradict each other."""
    if series[0].patient != batch[0].patient:
        return None
    by_uid = {image.uid: image for image in series}
    by_position = {image.position: image for image in series if image.position}
    additions = []
    for image in batch:
        # The series' image at the same position or, failing that, with the same UID.
        rival = by_position.get(image.position) or by_uid.get(image.uid)
        if rival is None:
            additions.append(image)
        elif not _has_same_pixels(rival.path, image.path):
            return None
    return additions


def separate(images: Sequence[Image]) -> list[list[Image]]:
    """Divide the images of one series UID into the distinct series, each without repeats.

    Each batch joins the series in the nearest folder that it does not contradict, or else starts a
    new one.
    """
    batches = defaultdict(list)
    for image in images:
        batches[image.batch].append(image)
    all_series: list[list[Image]] = []
    for batch in map(_drop_repeats, batches.values()):
        start = batch[0].path
        for series in sorted(all_series, key=lambda one: -count_shared_folders(one[0].path, start)):
            if (additions := _find_additions(series, batch)) is not None:
                series += additions
                break
        else:
            all_series.append(batch)
    order = {image: index for index, image in enumerate(images)}
    return [sorted(series, key=order.__getitem__) for series in all_series]


def merge_by_uid(images: Sequence[Image]) -> list[list[Image]]:
    """Return one series with the first image of each UID, as runs of earlier releases had it."""
    first_images: dict[str, Image] = {}
    for image in images:
        first_images.setdefault(image.uid, image)
    return [list(first_images.values())]
