"""A task from folders of DICOM series with structure sets, which are RTSTRUCT or SEG files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from common.data.folders import ANY_SUFFIX, describe_others, walk
from common.errors import UsageError
from tensorflow_vnet.config import INDEX, Config
from tensorflow_vnet.dataloading import structure_choice
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.imaging.files import dicom, dicom_tree, reading
from tensorflow_vnet.imaging.files.dicom_tree import Tree
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.labels import Labels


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


def read(config: Config, name: str, files: Sequence[Path], labels: Labels) -> Task:
    """Return a task with a case for each series among the files on which a label is drawn."""
    # Runs of earlier releases keep their simpler rules for DICOM.
    has_basic_rules = config.dicom_rules == "basic"
    if "," in (config.modality or "") and not has_basic_rules:
        raise UsageError(
            f"--modality {config.modality} names several channels, and each DICOM series is read "
            "as a scan of one. Name one modality, or convert the series and list each case's "
            f"channels in a {INDEX}."
        )
    # The tree has the series, each with its structure sets, and lists of the unusable files.
    tree = dicom_tree.sort_out(files, trust_uids=has_basic_rules)
    # A structure set that fits several series is treated as a damaged file.
    tree.damaged += tree.ambiguous
    # --modality chooses among the series if some have it, and else only names the channel.
    wanted_modality = (config.modality or "").upper()
    chooses_modality = any(series.modality == wanted_modality for series in tree.series)

    cases = []
    choices = []  # a note for each series that has several versions of its contours
    modalities: Counter[str] = Counter()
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
        cases.append(case._replace(more_masks=tuple(masks[1:])))
        modalities[series.modality] += 1
        if choice:
            choices.append(f"{case_name} has several structure sets: {choice}.")

    if tree.damaged and not config.skip_bad_files:
        raise tree.damaged[0]
    notes = _describe_left_out(tree, left_out) + choices
    if not cases:
        raise UsageError("\n".join(["no DICOM series has structures to use.", *notes]))
    if len(modalities) > 1:
        counts = " and ".join(f"{count} {kind}" for kind, count in modalities.items())
        raise UsageError(f"structures are drawn on {counts} series. Choose one with --modality.")
    (modality,) = modalities
    return Task(name, labels, [config.modality or modality], cases, notes=notes)
