"""Which scans belong together, as one patient's do.

An id from DICOM or from --group-by proves that. A pattern in the names only suggests it, since two
hospitals may both have a patient001.

A case's *key* names its group, whether proven or guessed, and is "" if it has none. A *rule* is a
value of --group-by.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from common.data.names import fold_name
from common.errors import UsageError
from tensorflow_vnet.dataloading import group_tables

_NO_GROUPS = "none"
_DICOM_RULE = "patientid"
_DICOM_SOURCE = "DICOM's PatientID"
_TABLE_RULE = re.compile(r"(?P<path>.*\.(?:csv|tsv))(?::(?P<title>.+))?", re.IGNORECASE)
_PLACEHOLDERS = {"", "-", "-1", "?", "na", "n/a", "nan", "none", "null", "unknown", "anonymous"}

_PATIENT = re.compile(
    r"(?<![a-z])(?:"
    r"(?:patient|subject|participant|person|donor|animal|mouse|subj?|pat|pt)"
    r"[ _-]?(?:id[ _-]?)?[a-z]?\d+"
    r"|sub-[a-z0-9]+"  # BIDS
    r"|tcga-\w\w-\w{4}"
    r"|brats-[a-z]{3}-\d{5}"
    r"|\d{3}_s_\d{4}"  # ADNI
    r")"
)
_CASE = re.compile(r"(?<![a-z])(?:case|lesion|slide|specimen|video|vid|clip)[ _-]?\d+")
_BEFORE_A_PART = re.compile(  # the 17 of 17_visit2 or 17_left
    r"^.*\d[a-z]?(?=[ _-]+(?:"
    r"(?:frame|slice|visit|ses|session|shot|view|tile|patch|crop|aug|tp)[ _-]?\d+"
    r"|(?:left|right|od|os|ed|es|pre|post)$"
    r"))"
)
_BEFORE_A_COUNTER = re.compile(r"^.*\d(?=[ _-]\d{1,3}$)")  # the 1041 of 1041_3
_MIN_PATIENT_FOLDERS = 5  # fewer folders are more likely hospitals or diagnoses
_MAX_CLASS_FOLDERS = 20  # of images, whose names have no number
_MIN_COUNTED_GROUPS = 10
_MIN_COUNTED_SHARE = 0.8  # of the names, which must end in a counter


class Groups(NamedTuple):
    """Both lists have an entry for each case, which is "" where nothing is known."""

    keys: Sequence[str]  # cases with equal keys stay together in a split that this app makes
    ids: Sequence[str]  # equal ids prove one group, also across data sets
    source: str = ""

    def describe(self) -> str:
        """Return a line for the console on how many groups there are, and what defines them."""
        if not _joins_cases(self.keys):
            return "Groups: none. If cases belong together, as a patient's do, give --group-by."
        sizes = Counter(filter(None, self.keys))
        key, size = sizes.most_common(1)[0]
        return (
            f"Groups: {len(sizes)}, by {self.source}, such as {key} with {size} cases. Each "
            "stays in one split; --group-by chooses others."
        )

    def without_guesses(self) -> "Groups":
        """Return only the groups that ids prove, without those guessed from names."""
        return self._replace(keys=self.ids)


def means_no_groups(rule: str | None) -> bool:
    return (rule or "").strip().lower() == _NO_GROUPS


def count_groups(keys: Sequence[str]) -> int:
    return len(set(keys) - {""})


def _joins_cases(keys: Sequence[str]) -> bool:
    """Return whether any two cases share a key."""
    # If so, there are fewer distinct keys than cases that have one.
    return count_groups(keys) < sum(map(bool, keys))


def clean_ids(cells: Sequence[str]) -> list[str]:
    """Return the ids in one spelling, and "" for what anonymisers and forms put in their place."""
    return ["" if fold_name(cell) in _PLACEHOLDERS else fold_name(cell) for cell in cells]


def _unify_spellings(keys: Sequence[str]) -> list[str]:
    """Return the keys, with those that differ only in case or separators spelt like the first.

    Folds are cut from the sorted keys, so the spelling is one of the user's and not a normalised
    one.
    """
    first_spellings: dict[str, str] = {}
    return [first_spellings.setdefault(fold_name(key), key) for key in keys]


def _search_each(pattern: re.Pattern[str], texts: Sequence[str]) -> list[str]:
    """Return what the pattern finds in each text, or "" where it finds nothing.

    That is its first capturing group, or the whole match if no group took part.
    """
    keys = []
    for match in map(pattern.search, texts):
        if match is None:
            keys.append("")
        elif match.lastindex:
            keys.append(match.group(1) or "")
        else:
            keys.append(match.group())
    return keys


def _apply_rule(rule: str, names: Sequence[str], patient_ids: Sequence[str]) -> Groups:
    """Group by the value of --group-by: PatientID, a table's path or a regular expression."""
    if fold_name(rule) == _DICOM_RULE:
        return Groups(patient_ids, patient_ids, _DICOM_SOURCE)
    if table := _TABLE_RULE.fullmatch(rule):
        path = Path(table["path"]).expanduser()
        keys = group_tables.read_groups(path, table["title"], names)
        source = path.name
    else:
        try:
            pattern = re.compile(rule)
        except re.error as error:
            raise UsageError(f"--group-by is not a regular expression: {error}.") from error
        keys = _search_each(pattern, names)
        source = f"'{rule}'"
    keys = _unify_spellings(keys)
    ids = ["" if fold_name(key) in _PLACEHOLDERS else key for key in keys]
    return Groups(keys, ids, source)


def _look_like_classes(folders: Sequence[str]) -> bool:
    """Return whether folders of images are few and are named by words, such as crack and fray."""
    names = set(map(posixpath.basename, folders))
    return len(names) <= _MAX_CLASS_FOLDERS and not any(re.search(r"\d", name) for name in names)


def _find_patient_folders(names: Sequence[str], *, are_images: bool) -> list[str]:
    """Return each case's folder at the first level that has enough folders to be patients.

    Images are often sorted by class, and a class that is held out whole would never be learnt.
    """
    folders = [name.split("/")[:-1] for name in names]
    for depth in range(1, max(map(len, folders), default=0) + 1):
        keys = ["/".join(parts[:depth]) for parts in folders]
        if are_images and _look_like_classes(keys):
            continue
        if count_groups(keys) >= _MIN_PATIENT_FOLDERS:
            return keys
    return [""] * len(names)


def _guess_from_names(names: Sequence[str], *, are_images: bool) -> Iterator[tuple[list[str], str]]:
    """Yield the keys and the description of each pattern in the names, the surest first."""
    paths = [name.lower() for name in names]
    stems = [posixpath.basename(path) for path in paths]
    yield _search_each(_PATIENT, paths), "the patient in each name"
    yield _find_patient_folders(names, are_images=are_images), "subfolder"
    yield _search_each(_CASE, paths), "the case in each name"
    yield _search_each(_BEFORE_A_PART, stems), "each name's start"
    counted = _search_each(_BEFORE_A_COUNTER, stems)
    is_usual = sum(map(bool, counted)) >= _MIN_COUNTED_SHARE * len(names)
    if is_usual and count_groups(counted) >= _MIN_COUNTED_GROUPS:
        yield counted, "each name without its last number"


def _find_without_rule(
    names: Sequence[str], patient_ids: Sequence[str], *, are_images: bool
) -> Groups:
    """Group by DICOM's ids or else by the first pattern in the names that joins cases."""
    if _joins_cases(patient_ids):
        return Groups(patient_ids, patient_ids, _DICOM_SOURCE)
    for keys, source in _guess_from_names(names, are_images=are_images):
        if count_groups(keys) > 1 and _joins_cases(keys):
            return Groups(keys, patient_ids, source)
    # Keys that join nothing yet may still tell whose a later scan is.
    named_patients = _search_each(_PATIENT, [name.lower() for name in names])
    return Groups(patient_ids if any(patient_ids) else named_patients, patient_ids)


def find_groups(
    names: Sequence[str],
    patient_ids: Sequence[str],
    rule: str | None,
    inherited_rule: str = "",
    *,
    are_images: bool = False,
) -> Groups:
    """Return the groups of the cases with these `names` and DICOM `patient_ids`.

    The user's `rule` comes first. Next is the `inherited_rule` that earlier weights were trained
    with, if it applies to these cases. Otherwise the ids or the names decide.
    """
    if means_no_groups(rule or inherited_rule):
        return Groups([""] * len(names), [""] * len(names))
    if rule:
        groups = _apply_rule(rule, names, patient_ids)
        ungrouped = [name for name, key in zip(names, groups.keys, strict=True) if not key]
        # Some DICOM series may lack a PatientID. A table or a pattern must cover every case.
        may_have_gaps = groups.source == _DICOM_SOURCE and any(groups.keys)
        if ungrouped and not may_have_gaps:
            raise UsageError(
                f"--group-by finds no group for {ungrouped[0]} ({len(ungrouped)} in all). Give a "
                "table with a row for each case, or a pattern such as '^[^_]+'."
            )
        return groups
    if inherited_rule:
        with suppress(UsageError):  # its table is gone, or is of other cases
            groups = _apply_rule(inherited_rule, names, patient_ids)
            if any(groups.keys):
                return groups
    return _find_without_rule(names, patient_ids, are_images=are_images)
