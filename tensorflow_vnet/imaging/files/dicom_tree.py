"""Sorting a tree of DICOM files into series, and finding the structure sets drawn on each."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from common import watchdog
from tensorflow_vnet.imaging.files import dicom, structure_sets
from tensorflow_vnet.imaging.files.reading import Source
from tensorflow_vnet.imaging.files.volumes import MARK, BadFileError

_MODALITIES = {"MR": "MRI", "PT": "PET"}


@dataclass
class Series:
    uid: str
    modality: str
    title: str  # tells it from the other series in its folder
    frames_of_reference: set[str]
    images: dict[str, Path] = field(default_factory=dict)  # by UID, so that a copy counts once
    is_volume: bool = False  # not only a localiser, a screen grab or a single picture
    structure_sets: list[Path] = field(default_factory=list)
    place: Path = Path()  # its folder or, if it shares that, a name in it

    @property
    def source(self) -> Source:
        files = tuple(self.images.values())
        return Source(self.place if self.place.is_dir() else files[0], slices=files)


@dataclass
class Tree:
    series: list[Series] = field(default_factory=list)
    orphans: list[Path] = field(default_factory=list)  # structure sets of none of the series
    damaged: list[BadFileError] = field(default_factory=list)
    others: Counter[str] = field(default_factory=Counter)  # files that are neither, by kind


def _place(all_series: list[Series]) -> None:
    by_folder = defaultdict(list)
    for series in all_series:
        top = os.path.commonpath([file.absolute().parent for file in series.images.values()])
        by_folder[Path(top)].append(series)
    for folder, sharing in by_folder.items():
        titles = Counter(series.title for series in sharing)
        for series in sharing:
            ending = f"_{series.uid[-12:]}" if titles[series.title] > 1 else ""
            name = re.sub(r"[^\w-]+", "-", series.title + ending)
            series.place = folder / name if sharing[1:] else folder


def _attach(tree: Tree, path: Path, references: set[str], frames: set[str]) -> None:
    """Series of one study share a frame of reference, so that only decides if it is unique."""
    found = [s for s in tree.series if s.uid in references or not references.isdisjoint(s.images)]
    if not references:
        found = [series for series in tree.series if series.frames_of_reference & frames]
    if len(found) == 1:
        found[0].structure_sets.append(path)
    else:
        tree.orphans.append(path)


def sort_out(files: Iterable[Path]) -> Tree:
    """Read the DICOM files' headers. File and folder names play no part."""
    tree, by_uid = Tree(), dict[str, Series]()
    drawn: dict[str, tuple[Path, set[str], set[str]]] = {}
    for path in files:
        watchdog.heartbeat()
        try:
            header = dicom.header_of(path)
            uid, kind = str(header.SeriesInstanceUID), str(header.get("Modality") or "DICOM")
            own, frames = header.get("SOPInstanceUID"), structure_sets.frames_of_reference(header)
            if header.get("ManufacturerModelName") == MARK:
                tree.others["predicted masks"] += 1
            elif kind in structure_sets.KINDS:
                drawn.setdefault(
                    own or str(path), (path, structure_sets.references(header), frames)
                )
            elif dicom.is_image(header):
                title = f"{header.get('PatientID') or 'series'}_{header.get('SeriesNumber') or 0}"
                series = by_uid.setdefault(
                    uid, Series(uid, _MODALITIES.get(kind, kind), title, frames)
                )
                series.images.setdefault(own or str(path), path)
                is_stack = len(series.images) > 1 or int(header.get("NumberOfFrames") or 1) > 1
                series.is_volume |= is_stack and not dicom.is_aside(header)
            else:
                tree.others[kind] += 1
        except Exception as error:  # pydicom's errors share no base class
            tree.damaged.append(BadFileError(path, f"it is a damaged DICOM file ({error})"))
    for series in by_uid.values():
        if series.is_volume:
            tree.series.append(series)
        else:
            tree.others["localisers and single pictures"] += len(series.images)
    _place(tree.series)
    for path, references, frames in drawn.values():
        _attach(tree, path, references, frames)
    return tree
