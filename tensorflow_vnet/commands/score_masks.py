"""eval --predictions: scoring the masks of any program, with no network.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import settings
from common.data.seen import Seen
from common.errors import UsageError
from common.run.evaluation_run import EvaluationRun
from tensorflow_vnet import APP, PACKAGES, resolve
from tensorflow_vnet.config import SPLIT, Config
from tensorflow_vnet.dataloading import (
    cases,
    dicom_task,
    discovery,
    hold_out,
    layouts,
    relations,
    spellings,
    uncorrected,
)
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.distributed.process_group import LOG_STYLE, ProcessGroup
from tensorflow_vnet.engine import case_table, figures, lesions, never_found, scores, surfaces
from tensorflow_vnet.engine.case_table import CaseTable
from tensorflow_vnet.engine.result import summarise
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.imaging.files import masks, profiles
from tensorflow_vnet.imaging.files.volumes import BadFileError, skip_or_raise
from tensorflow_vnet.imaging.label_map import LabelMap


class _CaseScores(NamedTuple):
    overlaps: NDArray[Any]
    surfaces: NDArray[np.float64]
    lesions: NDArray[np.float64]
    repairs: Counter[str]  # what had to be mended to read the two masks
    has_prediction: bool
    has_spacing: bool


def _find_predictions(place: Path, chosen: list[Case]) -> dict[Case, Path]:
    """Return the predicted mask of each case that has one in `place`, a file or a folder."""
    if place.is_file():
        if len(chosen) > 1:
            raise UsageError(f"{place} is one mask, for {len(chosen)} cases. Give a folder.")
        return {chosen[0]: place}
    # Masks in NIfTI, NRRD or MHA are matched by name. Without any, DICOM files are matched by UID.
    if files := layouts.index_by_stem(place):
        finder = layouts.MaskFinder(place, files, are_predictions=True)
        paths = {case: finder.find(case.name) for case in chosen}
    else:
        paths = dicom_task.match_structure_sets(chosen, dicom_task.list_files(place))
    if not any(paths.values()):
        message = f"{place} has no mask with the name of a case, such as {chosen[0].name}."
        if chosen[0].slices:
            message += " If they are of other series of the studies, name those with --modality."
        raise UsageError(message)
    return {case: path for case, path in paths.items() if path}


def _complete_labels(
    config: Config, task: Task, chosen: list[Case], predicted: dict[Case, Path]
) -> Task:
    """Return the task with its labels filled in.

    If the task names no labels, they are collected from both the true and the predicted masks.
    `predicted` has the file of the predicted mask, for those of the `chosen` cases that have one.
    """
    labels = task.labels
    # Each prediction poses as the mask of a further case, so that its labels are read too.
    as_cases = [case._replace(mask=path, more_masks=()) for case, path in predicted.items()]
    spellings.require_settled(config, labels, [*chosen, *as_cases], spellings.ASK_FOR_FILE)
    if not labels:
        labels = discovery.find_labels([*chosen, *as_cases]).separate_ignore_label()
    # No network reads the scans, so a placeholder will do for their modality.
    return discovery.complete_task(
        replace(task, labels=labels, modalities=["any"]), regions=config.regions
    )


def _score_case(
    config: Config, task: Task, predicted: dict[Case, Path], group: ProcessGroup, case: Case
) -> _CaseScores:
    """Read a case's predicted and true masks onto its scan's grid, and compare them.

    A prediction that is missing, or that --skip-bad-files passes over, counts as an empty mask.
    Otherwise a program would gain from failing on the hard cases.
    """
    # `is_literal` takes the header's geometry unchecked, as early releases did.
    scan = case.source.read(is_literal=task.rules.is_literal)
    truth, repairs = masks.read(case.masks, scan, task.labels, task.rules)
    prediction = LabelMap.from_indices(np.zeros(scan.shape, np.uint8), len(task.labels))
    has_prediction = case in predicted
    if has_prediction:
        try:
            prediction, more_repairs = masks.read([predicted[case]], scan, task.labels, task.rules)
            repairs += more_repairs
        except BadFileError as error:
            skip_or_raise(config, error, group.info)
            has_prediction = False
    return _CaseScores(
        scores.count_overlaps(prediction, truth),
        surfaces.score_labels(
            prediction,
            truth,
            scan.spacing,
            config.surface_tolerance,
            in_pixels=not scan.has_spacing,
        ),
        lesions.count(prediction, truth),
        repairs,
        has_prediction,
        scan.has_spacing,
    )


def _score_cases(
    config: Config, task: Task, chosen: list[Case], predicted: dict[Case, Path], group: ProcessGroup
) -> dict[str, _CaseScores]:
    """Return the scores by case name. --skip-bad-files leaves out a bad scan or true mask."""
    score = partial(_score_case, config, task, predicted, group)
    outcomes = cases.map_cases(score, chosen, show_progress=True, max_threads=2)
    scores_by_name = {}
    for case, outcome in zip(chosen, outcomes, strict=True):
        if isinstance(outcome, BadFileError):
            skip_or_raise(config, outcome, group.info)
        else:
            scores_by_name[case.name] = outcome
    if not any(case_scores.has_prediction for case_scores in scores_by_name.values()):
        raise UsageError(f"none of the {len(predicted)} predictions could be scored.")
    return scores_by_name


def _fill_meter(task: Task, all_scores: list[_CaseScores]) -> SegmentationMetrics:
    have_spacing = {case_scores.has_spacing for case_scores in all_scores}
    if len(have_spacing) > 1:
        raise UsageError("only some scans state a spacing. Score those apart from the others.")
    meter = SegmentationMetrics(len(all_scores), task.labels.names, in_pixels=not any(have_spacing))
    for item, case_scores in enumerate(all_scores):
        meter.add_mask(item, case_scores.overlaps)
        meter.surfaces[item] = case_scores.surfaces
        meter.lesions[item] = case_scores.lesions
    return meter


def _describe_missing(scores_by_name: dict[str, _CaseScores]) -> list[str]:
    """Return a warning about the cases that have no prediction, if there are any."""
    missing = [name for name, case in scores_by_name.items() if not case.has_prediction]
    if not missing:
        return []
    return [
        f"There is no prediction for {len(missing)} of {len(scores_by_name)} cases, such as "
        f"{missing[0]}. Each counts as a miss. To score only held-out cases, give the training's "
        "--fold or --train-split."
    ]


def score_masks(request: Config, group: ProcessGroup) -> None:
    """Score the masks of --predictions: of all cases, or of those that a given split holds out."""
    config = resolve.locate_dataset(request)
    assert config.predictions
    run = EvaluationRun(APP, PACKAGES, group)
    task = layouts.read(config)
    chosen = task.cases
    # A flag that chooses a split limits the scoring to that split's held-out cases.
    if settings.get_given_names(config) & set(SPLIT):
        # The empty `Seen` says that no earlier weights have trained on any case.
        chosen = hold_out.divide_for_training(config, cases.add_digests(task), Seen()).val
    chosen, left_out = uncorrected.leave_out(chosen)
    run.warnings += tuple(left_out)
    predicted = _find_predictions(config.predictions, chosen)
    same = [case.name for case, path in predicted.items() if path.resolve() == case.mask.resolve()]
    if same:
        run.warnings += (f"{len(same)} predictions are the true masks themselves, as {same[0]}.",)

    patients = relations.find_patients(task.cases, config.group_by)
    task = _complete_labels(config, task, chosen, predicted)
    scores_by_name = _score_cases(config, task, chosen, predicted, group)
    meter = _fill_meter(task, list(scores_by_name.values()))
    table = CaseTable(list(scores_by_name), patients, meter)
    result = summarise(table, config.surface_tolerance)
    run.warnings += tuple(_describe_missing(scores_by_name))
    run.warnings += tuple(never_found.describe(never_found.explain_evaluation(meter)))

    case_table.check_place(config.out)
    with run.open(config, **LOG_STYLE) as log:
        table_note = case_table.write_if_asked(run.out, table)
        text = run.finish(
            result.metrics,
            examples=len(table.names),
            weights_sha256="",
            sections=partial(figures.build_tables, result),
            details=result.details,
        )
    repairs = profiles.describe_mending([case.repairs for case in scores_by_name.values()])
    notes = [*task.notes, *discovery.describe_labels(task), *repairs]
    log.info("\n".join([*notes, table_note, result.describe(), text]))
