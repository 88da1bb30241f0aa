"""What V-Net adds to the compare command: paired differences, from the runs' cases.csv.

Each later run is compared with the first, on the cases and the labels that both have scored.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from common.cli.compare import Pairing, Run
from common.errors import UsageError
from tensorflow_vnet import APP
from tensorflow_vnet.dataloading import groups, relations
from tensorflow_vnet.dataloading.task import strip_case_name
from tensorflow_vnet.engine import case_scores, case_table, intervals, surfaces
from tensorflow_vnet.engine.case_table import CaseTable
from tensorflow_vnet.engine.intervals import Difference
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.engine.summary import VNetSummary, has_scribbles

_HEADER = ("score", "difference", "95% interval", "cases", "patients")
_DICE_TOLERANCE = 1e-4  # a spreadsheet may have rounded the cells
_VOLUME_TOLERANCE = 1e-3  # relative; formats store a spacing with different precision


class _ScoredRun(NamedTuple):
    table: CaseTable
    tolerance: float | None  # of the surface Dice
    are_scribbles: bool


def _guess_patients(run: Run, names: list[str]) -> dict[str, str]:
    """Return the patients of a table that names none, by the run's --group-by or by the names."""
    case_groups = groups.find_groups(
        [strip_case_name(name) for name in names],
        patient_ids=[""] * len(names),
        rule=None,
        inherited_rule=run.settings.get("group_by") or "",
    )
    return relations.name_patients(names, case_groups)


def _read_scores(name: str, run: Run) -> _ScoredRun:
    """Return a run's scores by case, or raise a UsageError that says why it has none."""
    summary = run.summary
    if not (summary and summary.is_complete and summary.app == APP):
        raise UsageError(f"{name} is no finished run of V-Net.")
    if summary.seeds:
        raise UsageError(f"{name} has several seeds. Give the folder of one.")
    if not (run.folder / case_table.FILE).is_file():
        raise UsageError(f"{name} has no {case_table.FILE}.")
    table = case_table.read(run.folder, summary.examples)
    # An edited table is never replaced, so it may be that of an earlier evaluation.
    stated_dice = summary.metrics.get("mean_dice", summary.metrics.get("mean_scribble_dice", 0))
    if abs(table.meter.compute_scores().get("mean_dice", 0) - stated_dice) > _DICE_TOLERANCE:
        raise UsageError(f"the {case_table.FILE} of {name} has other scores than its summary.")
    if not table.patients:
        table = table._replace(patients=_guess_patients(run, table.names))
    surface_scores = summary.read_part(VNetSummary).surfaces
    tolerance = surface_scores.tolerance if surface_scores else None
    return _ScoredRun(table, tolerance, has_scribbles(summary))


def _select_shared(first: CaseTable, second: CaseTable) -> tuple[CaseTable, CaseTable]:
    """Return both tables with only the cases and the labels that both have, in one order."""
    labels = [label for label in first.meter.labels[1:] if label in second.meter.labels[1:]]
    if not labels:
        raise UsageError("their labels have other names. Give both the same --labels.")
    # One layout names a case by its file, and another without the ending or the channel's number.
    second_names = {strip_case_name(name): name for name in second.names}
    second_names |= {name: name for name in second.names}
    pairs = {}
    for name in first.names:
        if other := second_names.get(name) or second_names.get(strip_case_name(name)):
            pairs[name] = other
    if not pairs:
        raise UsageError("they have scored other cases. Run eval on the same cases for both.")
    return first.select(list(pairs), labels), second.select(list(pairs.values()), labels)


def _require_same_truth(first: CaseTable, second: CaseTable) -> None:
    """Refuse cases that share only their names, as two hospitals' or corrected masks do."""
    first_ml = first.meter.surfaces[..., surfaces.TRUE_ML]
    second_ml = second.meter.surfaces[..., surfaces.TRUE_ML]
    # A volume is NaN where a mask is partly unknown, and then shows no difference.
    differs = (np.abs(first_ml - second_ml) > _VOLUME_TOLERANCE * first_ml).any(1)
    if differs.any():
        raise UsageError(
            f"the true masks of {differs.sum()} cases differ, such as "
            f"{first.names[differs.argmax()]}. Run eval on the same masks for both."
        )


def _drop_unpaired(first: SegmentationMetrics, second: SegmentationMetrics) -> None:
    """Remove the HD95 and the lesion counts of the cases in which either meter lacks them.

    Otherwise a run's HD95 would gain from missing a hard case altogether.
    """
    meters = (first, second)
    has_hd95 = np.isfinite([meter.surfaces[..., surfaces.HD95] for meter in meters]).all(0)
    has_counts = np.isfinite([meter.lesions for meter in meters]).all(0)
    for meter in meters:
        meter.surfaces[~has_hd95, surfaces.HD95] = np.nan
        meter.lesions[~has_counts] = np.nan


def _subtract(run: _ScoredRun, baseline: _ScoredRun) -> dict[str, Difference]:
    """Return each score of the run minus the baseline's, or raise if they cannot be paired."""
    if run.are_scribbles != baseline.are_scribbles:
        raise UsageError("only one of them was scored on scribbles.")
    if run.table.meter.in_pixels != baseline.table.meter.in_pixels:
        raise UsageError("only one of them was scored on scans that have a spacing.")
    table, baseline_table = _select_shared(run.table, baseline.table)
    _require_same_truth(table, baseline_table)
    _drop_unpaired(table.meter, baseline_table.meter)
    if run.tolerance != baseline.tolerance:
        table.meter.surfaces[..., surfaces.SURFACE_DICE] = np.nan
    # If only one of the runs was told who the patients are, it has fewer of them.
    patients = min(
        table.list_patients(), baseline_table.list_patients(), key=lambda names: len(set(names))
    )

    labels_in_pieces = case_scores.find_labels_in_pieces(table.meter)
    scores, baseline_scores = (
        case_scores.list_scores(meter, labels_in_pieces, are_scribbles=run.are_scribbles)
        for meter in (table.meter, baseline_table.meter)
    )
    differences = {}
    for name, (values, weights) in scores.items():
        baseline_values, baseline_weights = baseline_scores[name]
        difference = intervals.estimate_difference(
            values, baseline_values, patients, weights, baseline_weights
        )
        if difference:
            differences[name] = difference
    return differences


def _tabulate(differences: Mapping[str, Difference]) -> list[list[str]]:
    rows = [list(_HEADER)]
    for name, difference in differences.items():
        counts = [str(difference.cases), str(difference.patients)]
        rows.append([name, f"{difference.mean:+.4f}", difference.format_interval(), *counts])
    return rows


def pair_runs(runs: Mapping[str, Run]) -> list[Pairing]:
    """Return, for each later run, its differences from the first or the reason for having none."""
    first_name, *later_names = runs
    pairings = []
    for name in later_names:
        title = f"{name} minus {first_name}, case by case"
        try:
            baseline = _read_scores(first_name, runs[first_name])
            differences = _subtract(_read_scores(name, runs[name]), baseline)
        except UsageError as error:
            pairings.append(Pairing(title, rows=[], note=f"They cannot be paired: {error}"))
            continue
        patient_count = max((difference.patients for difference in differences.values()), default=0)
        note = intervals.describe_method(patient_count)
        pairings.append(Pairing(title, _tabulate(differences), note))
    return pairings
