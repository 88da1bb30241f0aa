"""Choosing among the structure sets, which are RTSTRUCT or SEG files, of one DICOM series.

Sets that draw different structures complete each other. Sets that draw the same one are *versions*,
of which the approved one is used, or else the latest.
"""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorflow_vnet.imaging import lookalikes
from tensorflow_vnet.imaging.files import dicom, silence, structure_sets
from tensorflow_vnet.imaging.labels import Labels
from tensorflow_vnet.imaging.synonyms import fold_name

_DATED_EVENTS = ("StructureSet", "Content", "InstanceCreation", "Series")  # the most telling first
_TIME_DIGITS = 12  # HHMMSS, and six for the fraction of a second
_UNDECIDED = "Series with a structure that two RTSTRUCT or SEG files of equal approval and age draw"


class Choice(NamedTuple):
    paths: list[Path]  # empty if the series cannot be used
    cause: str = ""  # for leaving the series out
    note: str = ""  # on the version that is used, if there are several


class _Candidate(NamedTuple):
    path: Path
    structures: list[str]
    labels: set[str]  # the folded names of those that it draws
    approval: str
    date: str  # as digits, like the time; empty if unknown
    time: str

    @property
    def is_approved(self) -> bool:
        return self.approval == "APPROVED"


def _read_moment(header: Any) -> tuple[str, str]:
    """Return the date and the time at which a structure set was last changed."""
    for event in _DATED_EVENTS:
        if date := re.sub(r"\D", "", str(header.get(f"{event}Date") or "")):
            time = re.sub(r"\D", "", str(header.get(f"{event}Time") or ""))
            return date, time.ljust(_TIME_DIGITS, "0") if time else ""
    return "", ""


def _find_drawn_labels(structures: Sequence[str], labels: Labels, *, guess: bool) -> set[str]:
    """Return the folded names of the labels that the structures stand for.

    While the labels are not known, each structure is one. With `guess`, a structure that only looks
    like a label counts as that label. So its series stays in the task, and the user is asked.
    """
    drawn = set(map(labels.synonyms.fold, structures))
    if not labels:
        return drawn
    if guess:
        for structure in structures:
            if not labels.knows(structure):
                drawn.update(map(fold_name, labels.find_lookalikes(structure)))
    return drawn.intersection(map(fold_name, labels.names[1:]))


@silence.silence_libraries()
def _read_candidate(path: Path, labels: Labels, *, guess: bool) -> _Candidate:
    structures = list(structure_sets.read_structure_names(path))
    drawn = _find_drawn_labels(structures, labels, guess=guess)
    header = dicom.read_header(path)
    approval = str(header.get("ApprovalStatus") or "").strip().upper()
    return _Candidate(path, structures, drawn, approval, *_read_moment(header))


def _are_versions(first: _Candidate, second: _Candidate, labels: Labels) -> bool:
    """Return whether two sets are versions of one piece of work.

    Sharing a label is not enough, since a label may join parts that have a file each, as ribs do.
    """
    pairs = itertools.product(first.structures, second.structures)
    share_structure = any(itertools.starmap(lookalikes.look_alike, pairs))
    if not labels:
        return share_structure
    share_label = bool(first.labels & second.labels)
    return share_label and (share_structure or first.is_approved != second.is_approved)


def _explain_preference(chosen: _Candidate, other: _Candidate) -> str:
    """Return why `chosen` is used instead of the `other` version, or "" if nothing tells."""
    if chosen.is_approved and not other.is_approved:
        return "approved"
    has_later_date = bool(other.date) and chosen.date > other.date
    has_later_time = chosen.date == other.date and bool(other.time) and chosen.time > other.time
    if not (has_later_date or has_later_time):
        return ""
    return "latest approved" if chosen.is_approved else "latest"


def choose(paths: Sequence[Path], labels: Labels, *, has_basic_rules: bool) -> Choice:
    """Return those of a series' structure sets that are to be read for the `labels`.

    With `has_basic_rules`, as for runs of earlier releases, a series with versions is left out.
    """
    if not paths:
        return Choice([], "Series with no RTSTRUCT or SEG")
    candidates = [_read_candidate(path, labels, guess=not has_basic_rules) for path in paths]
    candidates = [candidate for candidate in candidates if candidate.labels]
    if not candidates:
        return Choice([], "Series on which no label is drawn")
    if has_basic_rules:
        if any(one.labels & other.labels for one, other in itertools.combinations(candidates, 2)):
            return Choice([], _UNDECIDED)
        return Choice([candidate.path for candidate in candidates])
    candidates = [candidate for candidate in candidates if candidate.approval != "REJECTED"]
    if not candidates:
        return Choice([], "Series whose contours are marked as rejected")

    candidates.sort(key=lambda one: (one.is_approved, one.date, one.time), reverse=True)
    chosen: list[_Candidate] = []
    notes = []
    for candidate in candidates:
        rival = next((one for one in chosen if _are_versions(one, candidate, labels)), None)
        if rival is None:
            chosen.append(candidate)
            continue
        reason = _explain_preference(rival, candidate)
        if not reason:
            return Choice([], _UNDECIDED)
        notes.append(f"the {reason} {rival.path.name} is used, and not {candidate.path.name}")
    chosen_paths = {candidate.path for candidate in chosen}
    return Choice([path for path in paths if path in chosen_paths], note="; ".join(notes))
