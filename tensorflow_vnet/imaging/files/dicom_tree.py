"""Sorting a tree of DICOM files into series, and finding the structure sets drawn on each.

A *structure set* is an RTSTRUCT or a SEG file. `trust_uids` takes files with equal UIDs for copies,
as runs of earlier releases did.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from common import watchdog
from tensorflow_vnet.imaging.files import (
    dicom,
    dicom_copies,
    dicom_provenance,
    silence,
    structure_sets,
)
from tensorflow_vnet.imaging.files.dicom_copies import Image
from tensorflow_vnet.imaging.files.reading import Source
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.sequences import PET, Description

_MODALITIES = {"MR": "MRI", "PT": "PET"}
_NO_AGENT = ("", "0", "n", "n/a", "no", "none")  # what operators enter for no contrast agent


class ChannelFacts(NamedTuple):
    """What a header says about the channel that its series may be."""

    study: str
    description: str
    has_contrast_agent: bool
    is_derived: bool
    is_attenuation_corrected: bool | None  # None if the header lists no corrections

    @classmethod
    def from_header(cls, header: Any) -> "ChannelFacts":
        agent = str(header.get("ContrastBolusAgent") or "").strip().lower()
        has_coded_agent = bool(header.get("ContrastBolusAgentSequence"))
        corrections = header.get("CorrectedImage")
        return cls(
            study=str(header.get("StudyInstanceUID") or ""),
            description=str(header.get("SeriesDescription") or header.get("ProtocolName") or ""),
            has_contrast_agent=has_coded_agent or agent not in _NO_AGENT,
            is_derived="DERIVED" in (header.get("ImageType") or ()),
            is_attenuation_corrected="ATTN" in corrections if corrections else None,
        )


class _ImageFacts(NamedTuple):
    """What an image's header says about its series."""

    modality: str
    title: str
    frames_of_reference: set[str]
    frame_count: int
    is_localiser: bool
    channel: ChannelFacts

    @classmethod
    def from_header(cls, header: Any) -> "_ImageFacts":
        modality = str(header.get("Modality") or "DICOM")
        return cls(
            modality=_MODALITIES.get(modality, modality),
            title=f"{header.get('PatientID') or 'series'}_{header.get('SeriesNumber') or 0}",
            frames_of_reference=structure_sets.list_frames_of_reference(header),
            frame_count=int(header.get("NumberOfFrames") or 1),
            is_localiser=dicom.is_localiser(header),
            channel=ChannelFacts.from_header(header),
        )


class _StructureSet(NamedTuple):
    path: Path
    uid: str
    patient: str
    references: set[str]
    frames_of_reference: set[str]

    @classmethod
    def from_header(cls, path: Path, header: Any) -> "_StructureSet":
        return cls(
            path=path,
            uid=str(header.get("SOPInstanceUID") or path),
            patient=str(header.get("PatientID") or ""),
            references=structure_sets.list_referenced_uids(header),
            frames_of_reference=structure_sets.list_frames_of_reference(header),
        )


@dataclass
class Series:
    uid: str
    modality: str
    title: str  # tells it from the other series in its folder
    frames_of_reference: set[str]
    images: list[Image]
    facts: ChannelFacts
    structure_sets: list[Path] = field(default_factory=list)
    place: Path = Path()  # its folder or, if it shares that, a name in it

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(image.path for image in self.images)

    @property
    def patient(self) -> str:
        return self.images[0].patient

    @property
    def description(self) -> Description:
        """What the series is, by its headers' description or else by the name of its place."""
        return Description.of_series(
            self.facts.description or self.place.name,
            self.modality,
            has_contrast_agent=self.facts.has_contrast_agent,
        )

    @property
    def is_uncorrected_pet(self) -> bool:
        """Whether its header, or else its description, says that attenuation is not corrected."""
        if self.modality != PET:
            return False
        if self.facts.is_attenuation_corrected is None:
            return self.description.says_uncorrected
        return not self.facts.is_attenuation_corrected

    @property
    def source(self) -> Source:
        return Source(self.place if self.place.is_dir() else self.files[0], slices=self.files)

    def has_any_image(self, uids: set[str]) -> bool:
        return any(image.uid in uids for image in self.images)


@dataclass
class Tree:
    series: list[Series] = field(default_factory=list)
    orphans: list[Path] = field(default_factory=list)  # structure sets of none of the series
    ambiguous: list[BadFileError] = field(default_factory=list)  # structure sets of several
    damaged: list[BadFileError] = field(default_factory=list)
    others: Counter[str] = field(default_factory=Counter)  # files that are neither, by kind


def _assign_places(all_series: list[Series]) -> None:
    """Give each series the path that names it: its folder or, if it shares that, a title in it."""
    by_folder = defaultdict(list)
    for series in all_series:
        top = os.path.commonpath([file.absolute().parent for file in series.files])
        by_folder[Path(top)].append(series)
    for folder, sharing in by_folder.items():
        titles = Counter(series.title for series in sharing)
        uses = Counter[str]()
        for series in sharing:
            # Series with one title get the end of their UIDs and, if that is not enough, a counter.
            ending = f"_{series.uid[-12:]}" if titles[series.title] > 1 else ""
            name = re.sub(r"[^\w-]+", "-", series.title + ending)
            uses[name] += 1
            if uses[name] > 1:
                name += f"_{uses[name]}"
            series.place = folder / name if len(sharing) > 1 else folder


def _find_series(
    all_series: Sequence[Series], structure_set: _StructureSet, *, trust_uids: bool
) -> list[Series]:
    """Return the series that a structure set fits best. It is usable if there is exactly one.

    Series are matched by the UIDs that it refers to or, without any, by its frame of reference.
    """
    if structure_set.references:
        uids = structure_set.references
        matches = [
            series for series in all_series if series.uid in uids or series.has_any_image(uids)
        ]
        if not trust_uids:  # a processed series may have kept only its images' UIDs
            matches = [series for series in matches if series.uid in uids] or matches
    else:
        frames = structure_set.frames_of_reference
        matches = [series for series in all_series if series.frames_of_reference & frames]
    if len({series.uid for series in matches}) != 1:
        return []  # the series of one study share their frame of reference

    def rank_match(series: Series) -> tuple[bool, bool, int]:
        """Return a sort key: the same patient, then shared images, then the nearest folder."""
        return (
            series.patient == structure_set.patient,
            series.has_any_image(structure_set.references),
            dicom_copies.count_shared_folders(series.images[0].path, structure_set.path),
        )

    best = max(map(rank_match, matches))
    return [series for series in matches if rank_match(series) == best]


def _has_same_content(first: Path, second: Path) -> bool:
    try:
        return list(dicom.read_dataset(first)) == list(dicom.read_dataset(second))
    except Exception:  # reading each says what is wrong with it
        return False


def _attach(tree: Tree, all_structure_sets: Sequence[_StructureSet], *, trust_uids: bool) -> None:
    """Give each structure set to the series that it was drawn on, and a copy of one only once.

    Those that fit no series, or several, go into the tree's `orphans` or `ambiguous`.
    """
    first_paths: dict[tuple[Path, str], Path] = {}
    for structure_set in all_structure_sets:
        matches = _find_series(tree.series, structure_set, trust_uids=trust_uids)
        if not matches:
            tree.orphans.append(structure_set.path)
        elif len(matches) > 1:
            cause = (
                f"it refers to {matches[0].place} and {matches[1].place}, which differ but have "
                "the same UIDs; put it into the folder of the one that it was drawn on"
            )
            tree.ambiguous.append(BadFileError(structure_set.path, cause))
        else:
            (series,) = matches
            first = first_paths.setdefault((series.place, structure_set.uid), structure_set.path)
            is_repeat = first != structure_set.path and (
                trust_uids or _has_same_content(first, structure_set.path)
            )
            if not is_repeat:
                series.structure_sets.append(structure_set.path)


def _is_volume(facts: Sequence[_ImageFacts]) -> bool:
    """Return whether a series is more than a localiser, a screen grab or a single image."""
    # A second image, or a first one with several frames, makes a volume.
    return any(
        (index > 0 or image.frame_count > 1) and not image.is_localiser
        for index, image in enumerate(facts)
    )


@silence.silence_libraries()
def sort_out(
    files: Iterable[Path], *, trust_uids: bool = False, with_predictions: bool = False
) -> Tree:
    """Sort DICOM files into series and their structure sets, by their headers.

    Folders only matter where different series share UIDs. With `trust_uids`, as for runs of earlier
    releases, equal UIDs mean equal files. The masks that this app has predicted and nobody
    has corrected are left out, unless `with_predictions`.
    """
    tree = Tree()
    images_by_series: dict[str, list[Image]] = defaultdict(list)
    facts: dict[Path, _ImageFacts] = {}
    all_structure_sets = []
    for path in dict.fromkeys(files):
        watchdog.heartbeat()
        try:
            header = dicom.read_header(path)
            series_uid = str(header.SeriesInstanceUID)
            modality = str(header.get("Modality") or "DICOM")
            if not with_predictions and dicom_provenance.is_untouched_prediction(path, header):
                tree.others["predicted masks"] += 1
            elif modality in structure_sets.KINDS:
                all_structure_sets.append(_StructureSet.from_header(path, header))
            elif dicom.is_image(header):
                facts[path] = _ImageFacts.from_header(header)
                image = Image.from_header(path, header)
                images_by_series[series_uid].append(image)
            else:
                tree.others[modality] += 1
        except Exception as error:  # pydicom's errors share no base class
            tree.damaged.append(BadFileError(path, f"it is a damaged DICOM file ({error})"))
    split_into_series = dicom_copies.merge_by_uid if trust_uids else dicom_copies.separate
    for uid, namesakes in images_by_series.items():
        for images in split_into_series(namesakes):
            all_facts = [facts[image.path] for image in images]
            if _is_volume(all_facts):
                first = next(one for one in all_facts if not one.is_localiser)
                series = Series(
                    uid,
                    first.modality,
                    first.title,
                    first.frames_of_reference,
                    images,
                    first.channel,
                )
                tree.series.append(series)
            else:
                tree.others["localisers and single images"] += len(images)
    _assign_places(tree.series)
    _attach(tree, all_structure_sets, trust_uids=trust_uids)
    return tree
