"""eval --predictions: scoring the masks of any program, with no network."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import settings
from common.data.seen import Seen
from common.errors import UsageError
from common.run.evaluation_run import EvaluationRun
from tensorflow_vnet import APP, PACKAGES, resolve
from tensorflow_vnet.config import SPLIT, Config
from tensorflow_vnet.dataloading import cases, dicom_task, discovery, hold_out, layouts
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.distributed.process_group import LOG_STYLE, ProcessGroup
from tensorflow_vnet.engine import case_table, figures, scores, surfaces
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.imaging.files import masks, profiles
from tensorflow_vnet.imaging.files.volumes import BadFileError, skip_or_raise


def _predictions(place: Path, chosen: list[Case]) -> dict[Case, Path]:
    if place.is_file():
        if len(chosen) > 1:
            raise UsageError(f"{place} is one mask, for {len(chosen)} cases. Give a folder.")
        return {chosen[0]: place}
    if files := layouts.by_stem(place):
        finder = layouts.MaskFinder(place, files, are_predictions=True)
        paths = {case: finder.find(case.name) for case in chosen}
    else:
        paths = dicom_task.match_structure_sets(chosen, dicom_task.files_in(place))
    if not any(paths.values()):
        raise UsageError(f"{place} has no mask with the name of a case, such as {chosen[0].name}.")
    return {case: path for case, path in paths.items() if path}


def _with_labels(config: Config, found: Task, predicted: dict[Case, Path]) -> Task:
    """With no names given, a label that only a prediction holds counts too."""
    both = [
        *predicted,
        *(case._replace(mask=path, more_masks=()) for case, path in predicted.items()),
    ]
    labels = found.labels or discovery.labels_in(both).with_ignore()
    return discovery.complete_task(
        replace(found, labels=labels, modalities=["any"]), config.regions
    )


def _score(
    config: Config, found: Task, predicted: dict[Case, Path], case: Case
) -> tuple[NDArray[Any], NDArray[np.float64], Counter[str]]:
    grid = case.source.read(is_literal=found.rules.is_literal)
    mask, mended_prediction = masks.read([predicted[case]], grid, found.labels, found.rules)
    truth, mended_truth = masks.read(case.masks, grid, found.labels, found.rules)
    distances = surfaces.by_label(mask, truth, grid.spacing, config.surface_tolerance)
    return scores.overlaps(mask, truth), distances, mended_prediction + mended_truth


def score_masks(request: Config, group: ProcessGroup) -> None:
    config = resolve.located(request)
    assert config.predictions
    run, found = EvaluationRun(APP, PACKAGES, group), layouts.read(config)
    chosen = found.cases
    if settings.get_given_names(config) & {*SPLIT, "group_by"}:
        chosen = hold_out.for_training(config, cases.add_digests(found), Seen()).val
    predicted = _predictions(config.predictions, chosen)
    if lost := [case.name for case in chosen if case not in predicted]:
        run.warnings += (f"{len(lost)} cases have no prediction and are left out, as {lost[0]}.",)
    if same := [
        case.name for case, path in predicted.items() if path.resolve() == case.mask.resolve()
    ]:
        run.warnings += (f"{len(same)} predictions are the true masks themselves, as {same[0]}.",)
    found, results = _with_labels(config, found, predicted), {}
    work = partial(_score, config, found, predicted)
    for case, result in zip(
        predicted,
        cases.map_cases(work, list(predicted), show_progress=True, max_threads=2),
        strict=True,
    ):
        if isinstance(result, BadFileError):
            skip_or_raise(config, result, group.info)
        else:
            results[case.name] = result
    if not results:
        raise UsageError(f"none of the {len(predicted)} predictions could be scored.")
    meter = SegmentationMetrics(len(results), found.labels.names)
    for item, (overlap, distances, _) in enumerate(results.values()):
        meter.add_mask(item, overlap)
        meter.surfaces[item] = distances
    case_table.check_place(config.out)
    with run.open(config, **LOG_STYLE) as log:
        details = case_table.summary_keys(meter, config.surface_tolerance)
        where = case_table.write_if_asked(run.out, list(results), meter)
        sections = partial(figures.tables, list(results), meter)
        text = run.finish(meter.scores(), len(results), "", sections, details)
    mending = profiles.describe_mending([mended for _, _, mended in results.values()])
    notes = [*found.notes, *discovery.describe_labels(found), *mending]
    log.info("\n".join([*notes, where, case_table.describe(details), text]))
