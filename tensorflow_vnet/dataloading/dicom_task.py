"""A task from folders of DICOM series with RTSTRUCT or SEG files."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from common.data.folders import describe_others, walk
from common.errors import UsageError
from tensorflow_vnet.config import INDEX, Config
from tensorflow_vnet.dataloading import task
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.imaging.files import dicom, dicom_tree, reading, structure_sets
from tensorflow_vnet.imaging.files.dicom_tree import Series
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.labels import Labels, fold_name


def files_in(*places: Path) -> list[Path]:
    below = (
        [p / name for name in walk(p, ("",), Counter())] if p.is_dir() else [p] for p in places
    )
    return [file for file in dict.fromkeys(f for own in below for f in own) if dicom.is_dicom(file)]


def match_structure_sets(cases: Sequence[Case], files: Sequence[Path]) -> dict[Case, Path | None]:
    """Return the one RTSTRUCT or SEG among the files that refers to each case's series."""
    references = {file: structure_sets.references(dicom.header_of(file)) for file in files}
    found: dict[Case, Path | None] = {}
    for case in filter(lambda case: case.slices, cases):
        series = dicom.header_of(case.slices[0]).SeriesInstanceUID
        own = [file for file, uids in references.items() if series in uids]
        if own[1:]:
            raise UsageError(f"{own[0]} and {own[1]} both refer to {case.name}. Keep one.")
        found[case] = own[0] if own else None
    return found


def _useful_sets(series: Series, labels: Labels) -> tuple[list[Path], str]:
    """Return the structure sets that draw a label or, if the series is left out, the cause."""
    if not series.structure_sets:
        return [], "Series with no RTSTRUCT or SEG"
    wanted, useful, drawn = set(map(fold_name, labels.names[1:])), [], Counter[str]()
    for path in series.structure_sets:
        names = set(map(fold_name, structure_sets.names_in(path)))
        if names := names & wanted if wanted else names:
            useful.append(path)
            drawn.update(names)
    if not useful:
        return [], "Series on which no label is drawn"
    if max(drawn.values()) > 1:
        return [], "Series with a structure that two of their RTSTRUCT or SEG files draw"
    return useful, ""


def read(config: Config, name: str, files: Sequence[Path]) -> Task:
    has_basic_rules = config.dicom_rules == "basic"
    if "," in (config.modality or "") and not has_basic_rules:
        raise UsageError(
            f"--modality {config.modality} names several channels, and each DICOM series is read "
            "as a scan of one. Name one modality, or convert the series and list each case's "
            f"channels in a {INDEX}."
        )
    tree = dicom_tree.sort_out(files, trust_uids=has_basic_rules)
    tree.damaged += tree.ambiguous
    labels = task.parse_labels(config.labels)
    names = reading.relative_names([series.place for series in tree.series])
    cases, modalities = [], Counter[str]()
    left_out = {"RTSTRUCT or SEG files whose series is not here": list(map(str, tree.orphans))}
    is_chosen = config.modality and config.modality.upper() in {s.modality for s in tree.series}
    for own, series in zip(names, tree.series, strict=True):
        try:
            sets, cause = _useful_sets(series, labels)
        except BadFileError as error:
            tree.damaged.append(error)
            continue
        if is_chosen and series.modality != str(config.modality).upper():
            cause = "Series of another modality"
        if cause:
            left_out.setdefault(cause, []).append(own)
            continue
        image, _, slices = series.source
        cases.append(Case(own, image, sets[0], slices=slices, more_masks=tuple(sets[1:])))
        modalities[series.modality] += 1
    if tree.damaged and not config.skip_bad_files:
        raise tree.damaged[0]
    notes = [f"Skipped {error.path}: {error.cause}" for error in tree.damaged]
    notes += describe_others(tree.others, "scans or structure sets")
    notes += [f"{c}, left out ({len(own)}): {', '.join(own)}" for c, own in left_out.items() if own]
    if not cases:
        raise UsageError("\n".join(["no DICOM series has structures to use.", *notes]))
    if len(modalities) > 1:
        counts = " and ".join(f"{count} {kind}" for kind, count in modalities.items())
        raise UsageError(f"structures are drawn on {counts} series. Choose one with --modality.")
    return Task(name, labels, [config.modality or next(iter(modalities))], cases, notes=notes)
