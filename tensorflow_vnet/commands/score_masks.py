"""eval --predictions: scoring the masks of any program, with no network.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from collections import Counter
from dataclasses import asdict, replace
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
from tensorflow_vnet.dataloading import cases, dicom_task, discovery, hold_out, layouts, uncorrected
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.distributed.process_group import LOG_STYLE, ProcessGroup
from tensorflow_vnet.engine import case_table, figures, scores, surfaces
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.engine.summary import SurfaceScores
from tensorflow_vnet.imaging.files import masks, profiles
from tensorflow_vnet.imaging.files.volumes import BadFileError, skip_or_raise


class _CaseScores(NamedTuple):
    overlaps: NDArray[Any]
    surfaces: NDArray[np.float64]
    repairs: Counter[str]  # what had to be mended to read the two masks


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
        raise UsageError(f"{place} has no mask with the name of a case, such as {chosen[0].name}.")
    return {case: path for case, path in paths.items() if path}


def _complete_labels(config: Config, task: Task, predicted: dict[Case, Path]) -> Task:
    """Return the task with its labels filled in.

    If the task names no labels, they are collected from both the true and the predicted masks.
    `predicted` has the file of each case's predicted mask.
    """
    labels = task.labels
    if not labels:
        # Each prediction poses as the mask of a further case, so that its values are read too.
        as_cases = [case._replace(mask=path, more_masks=()) for case, path in predicted.items()]
        labels = discovery.find_labels([*predicted, *as_cases]).separate_ignore_label()
    # No network reads the scans, so a placeholder will do for their modality.
    return discovery.complete_task(
        replace(task, labels=labels, modalities=["any"]), regions=config.regions
    )


def _score_case(config: Config, task: Task, predicted: dict[Case, Path], case: Case) -> _CaseScores:
    """Read a case's predicted and true masks onto its scan's grid, and compare them."""
    # `is_literal` takes the header's geometry unchecked, as early releases did.
    scan = case.source.read(is_literal=task.rules.is_literal)
    prediction, prediction_repairs = masks.read([predicted[case]], scan, task.labels, task.rules)
    truth, truth_repairs = masks.read(case.masks, scan, task.labels, task.rules)
    distances = surfaces.score_labels(prediction, truth, scan.spacing, config.surface_tolerance)
    overlaps = scores.count_overlaps(prediction, truth)
    return _CaseScores(overlaps, distances, prediction_repairs + truth_repairs)


def _score_cases(
    config: Config, task: Task, predicted: dict[Case, Path], group: ProcessGroup
) -> dict[str, _CaseScores]:
    """Return the scores by case name, without the cases that --skip-bad-files leaves out."""
    score = partial(_score_case, config, task, predicted)
    outcomes = cases.map_cases(score, list(predicted), show_progress=True, max_threads=2)
    results = {}
    for case, outcome in zip(predicted, outcomes, strict=True):
        if isinstance(outcome, BadFileError):
            skip_or_raise(config, outcome, group.info)
        else:
            results[case.name] = outcome
    if not results:
        raise UsageError(f"none of the {len(predicted)} predictions could be scored.")
    return results


def score_masks(request: Config, group: ProcessGroup) -> None:
    """Score the masks of --predictions: of all cases, or of those that a given split holds out."""
    config = resolve.locate_dataset(request)
    assert config.predictions
    run = EvaluationRun(APP, PACKAGES, group)
    task = layouts.read(config)
    chosen = task.cases
    # A flag that chooses a split limits the scoring to that split's held-out cases.
    if settings.get_given_names(config) & {*SPLIT, "group_by"}:
        # The empty `Seen` says that no earlier weights have trained on any case.
        chosen = hold_out.divide_for_training(config, cases.add_digests(task), Seen()).val
    chosen, left_out = uncorrected.leave_out(chosen)
    run.warnings += tuple(left_out)
    predicted = _find_predictions(config.predictions, chosen)
    lost = [case.name for case in chosen if case not in predicted]
    if lost:
        run.warnings += (f"{len(lost)} cases have no prediction and are left out, as {lost[0]}.",)
    same = [case.name for case, path in predicted.items() if path.resolve() == case.mask.resolve()]
    if same:
        run.warnings += (f"{len(same)} predictions are the true masks themselves, as {same[0]}.",)

    task = _complete_labels(config, task, predicted)
    results = _score_cases(config, task, predicted, group)
    meter = SegmentationMetrics(len(results), task.labels.names)
    for item, result in enumerate(results.values()):
        meter.add_mask(item, result.overlaps)
        meter.surfaces[item] = result.surfaces
    surface_scores = SurfaceScores.from_metrics(meter, config.surface_tolerance)

    case_table.check_place(config.out)
    with run.open(config, **LOG_STYLE) as log:
        table_note = case_table.write_if_asked(run.out, list(results), meter)
        sections = partial(figures.build_tables, list(results), meter)
        details = {"surfaces": asdict(surface_scores)}
        text = run.finish(
            meter.compute_scores(),
            examples=len(results),
            weights_sha256="",
            sections=sections,
            details=details,
        )
    repairs = profiles.describe_mending([result.repairs for result in results.values()])
    notes = [*task.notes, *discovery.describe_labels(task), *repairs]
    log.info("\n".join([*notes, table_note, case_table.describe(surface_scores, metrics={}), text]))
