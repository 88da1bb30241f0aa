"""A task from folders of DICOM series with structure sets, which are RTSTRUCT or SEG files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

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


def _describe_left_out(tree: Tree, names_by_cause: Mapping[str, list[str]]) -> list[str]:
    """Return notes on the damaged files, the files of other kinds and the unused series."""
    notes = [f"Skipped {error.path}: {error.cause}" for error in tree.damaged]
    notes += describe_others(tree.others, "scans or structure sets")
    for cause, names in names_by_cause.items():
        if names:
            notes.append(f"{cause}, left out ({len(names)}): {', '.join(names)}")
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
    # In a run of an earlier release, and in its eval, --modality chooses only by DICOM's modality.
    has_basic_rules = "basic" in (config.dicom_rules, config.structure_rules)
    wanted_modality = (config.modality or "").upper()
    modalities = {series.modality for series in tree.series}
    chooses_modality = has_basic_rules and wanted_modality in modalities

    drawings = {}
    choices = []  # a note for each series that has several versions of its contours
    left_out = {"RTSTRUCT or SEG files whose series is not here": list(map(str, tree.orphans))}
    case_names = reading.list_relative_names([series.place for series in tree.series])
    for case_name, series in zip(case_names, tree.series, strict=True):
        try:
            masks, cause, choice = structure_choice.choose(
                series.structure_sets, labels, has_basic_rules=config.structure_rules == "basic"
            )
        except BadFileError as error:
            tree.damaged.append(error)
            continue
        if chooses_modality and series.modality != wanted_modality:
            cause = "Series of another modality"
        if cause:
            left_out.setdefault(cause, []).append(case_name)
            continue
        case = Case(case_name, series.source.path, masks[0], slices=series.files)
        drawings[series.place] = case._replace(more_masks=tuple(masks[1:]))
        if choice:
            choices.append(f"{case_name} has several structure sets: {choice}.")

    channels = []
    if not has_basic_rules:
        given = sequences.parse_channels(config.channel_entries)
        channels = study_cases.choose_channels(tree.series, drawings, given, network_channels)
    names = {series.place: name for series, name in zip(tree.series, case_names, strict=True)}
    assembly = study_cases.assemble(tree.series, names, drawings, channels)
    tree.damaged += assembly.errors
    if tree.damaged and not config.skip_bad_files:
        raise tree.damaged[0]
    left_out["Series with structures that are no channel"] = [names[place] for place in drawings]
    used = {names[place] for place in assembly.used}
    left_out = {cause: [one for one in some if one not in used] for cause, some in left_out.items()}
    notes = _describe_left_out(tree, left_out) + choices
    if not assembly.cases:
        raise UsageError("\n".join(["no DICOM series has structures to use.", *notes]))
    words = {}
    if channels:
        channel_names = study_cases.name_channels(assembly, channels)
        shared_words = study_cases.list_shared_words(assembly, channels)
        words = dict(zip(channel_names, shared_words, strict=True))
    else:
        kind = study_cases.name_only_channel(assembly, by_sequence=not has_basic_rules)
        channel_names = [config.modality or kind]
    notes += study_cases.describe_channels(assembly, channel_names, tree.series)
    return Task(name, labels, channel_names, assembly.cases, notes=notes, channel_words=words)
