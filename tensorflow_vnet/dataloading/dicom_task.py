"""A task from folders of DICOM series with structure sets, which are RTSTRUCT or SEG files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common.data.folders import ANY_SUFFIX, describe_others, walk
from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import structure_choice, study_cases
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.imaging import sequences
from tensorflow_vnet.imaging.files import dicom, dicom_tree, reading
from tensorflow_vnet.imaging.files.dicom_tree import Tree
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.labels import Labels
from tensorflow_vnet.imaging.sequences import Channel


def list_files(place: Path) -> list[Path]:
    """Return the DICOM files below a folder, or the file itself if it is one."""
    if place.is_dir():
        files = [place / name for name in walk(place, ANY_SUFFIX, others=Counter())]
    else:
        files = [place]
    return [file for file in files if dicom.is_dicom(file)]


def match_structure_sets(cases: Sequence[Case], files: Sequence[Path]) -> dict[Case, Path | None]:
    """Return, for each case that is a series, the one structure set among `files` drawn on it.

    They are matched as a task's own structure sets are, and may be this app's predictions.
    """
    case_by_slice = {file: case for case in cases for file in case.slices}
    tree = dicom_tree.sort_out([*case_by_slice, *files], with_predictions=True)
    problems = tree.damaged + tree.ambiguous
    if problems:
        raise UsageError(f"{problems[0].path}: {problems[0].cause}.")
    matches: dict[Case, Path | None] = dict.fromkeys(case_by_slice.values())
    for series in tree.series:
        # Any slice tells which case a series is.
        case = case_by_slice.get(series.files[0])
        if case is None or not series.structure_sets:
            continue
        first, *others = series.structure_sets
        if others:
            raise UsageError(f"{first} and {others[0]} both refer to {case.name}. Keep one.")
        matches[case] = first
    return matches


class _ChosenStructures(NamedTuple):
    drawings: dict[Path, Case]  # a case of each series that has structures to use, by its place
    unusable: dict[str, list[str]]  # the names of the other series, by the cause
    notes: list[str]  # on each series that has several versions of its contours


def _has_basic_rules(config: Config) -> bool:
    """Return whether this is a run of an earlier release, or its eval.

    There, --modality chooses series only by DICOM's modality.
    """
    return "basic" in (config.dicom_rules, config.structure_rules)


def _choose_structures(
    config: Config, tree: Tree, names: Mapping[Path, str], labels: Labels
) -> _ChosenStructures:
    """Choose each series' structure sets. One that cannot be read is added to `tree.damaged`.

    `names` has the name of each series, by its place.
    """
    wanted_modality = (config.modality or "").upper()
    modalities = {series.modality for series in tree.series}
    chooses_modality = _has_basic_rules(config) and wanted_modality in modalities

    chosen = _ChosenStructures(drawings={}, unusable={}, notes=[])
    for series in tree.series:
        name = names[series.place]
        try:
            masks, cause, note = structure_choice.choose(
                series.structure_sets, labels, has_basic_rules=config.structure_rules == "basic"
            )
        except BadFileError as error:
            tree.damaged.append(error)
            continue
        if chooses_modality and series.modality != wanted_modality:
            cause = "Series of another modality"
        if cause:
            chosen.unusable.setdefault(cause, []).append(name)
            continue
        chosen.drawings[series.place] = Case(
            name, series.source.path, masks[0], slices=series.files, more_masks=tuple(masks[1:])
        )
        if note:
            chosen.notes.append(f"{name} has several structure sets: {note}.")
    return chosen


def _describe_left_out(
    tree: Tree, names_by_cause: Mapping[str, list[str]], used_names: set[str]
) -> list[str]:
    """Return notes on the damaged files, the files of other kinds and the unused series.

    A series without structures may still be a case's channel. It is then among the `used_names`.
    """
    notes = [f"Skipped {error.path}: {error.cause}" for error in tree.damaged]
    notes += describe_others(tree.others, "scans or structure sets")
    for cause, names in names_by_cause.items():
        if unused := [name for name in names if name not in used_names]:
            notes.append(f"{cause}, left out ({len(unused)}): {', '.join(unused)}")
    return notes


def read(
    config: Config,
    name: str,
    files: Sequence[Path],
    labels: Labels,
    network_channels: Sequence[Channel],
) -> Task:
    """Return a task with a case for each scan among the files on which a label is drawn.

    A scan is one series, or a study's series for each channel of --modality or else of a network.
    """
    # The tree has the series, each with its structure sets, and lists of the unusable files.
    tree = dicom_tree.sort_out(files, trust_uids=config.dicom_rules == "basic")
    # A structure set that fits several series is treated as a damaged file.
    tree.damaged += tree.ambiguous
    places = [series.place for series in tree.series]
    names = dict(zip(places, reading.list_relative_names(places), strict=True))
    drawings, unusable, version_notes = _choose_structures(config, tree, names, labels)

    channels = []
    if not _has_basic_rules(config):
        given = sequences.parse_channels(config.channel_entries)
        channels = study_cases.choose_channels(tree.series, drawings, given, network_channels)
    assembly = study_cases.assemble(tree.series, names, drawings, channels)
    tree.damaged += assembly.errors
    if tree.damaged and not config.skip_bad_files:
        raise tree.damaged[0]

    names_by_cause = {
        "RTSTRUCT or SEG files whose series is not here": list(map(str, tree.orphans)),
        **unusable,
        "Series with structures that are no channel": [names[place] for place in drawings],
    }
    used_names = {names[place] for place in assembly.used}
    notes = _describe_left_out(tree, names_by_cause, used_names) + version_notes
    if not assembly.cases:
        raise UsageError("\n".join(["no DICOM series has structures to use.", *notes]))

    words = {}
    if channels:
        channel_names = study_cases.name_channels(assembly, channels)
        shared_words = study_cases.list_shared_words(assembly, channels)
        words = dict(zip(channel_names, shared_words, strict=True))
    else:
        kind = study_cases.name_only_channel(assembly, by_sequence=not _has_basic_rules(config))
        channel_names = [config.modality or kind]
    notes += study_cases.describe_channels(assembly, channel_names, tree.series)
    return Task(name, labels, channel_names, assembly.cases, notes=notes, channel_words=words)
