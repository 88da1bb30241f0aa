"""eval --predictions: scoring the masks of any program, with no network."""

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
from tensorflow_vnet.dataloading import cases, folds, layouts, masks, volumes
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.dataloading.volumes import BadFileError
from tensorflow_vnet.distributed.process_group import LOG_STYLE, ProcessGroup
from tensorflow_vnet.engine import case_table, figures, scores, surfaces
from tensorflow_vnet.engine.scores import SegmentationMetrics


def _predictions(place: Path, chosen: list[Case]) -> dict[Case, Path]:
    if place.is_file():
        if len(chosen) > 1:
            raise UsageError(f"{place} is one mask, for {len(chosen)} cases. Give a folder.")
        return {chosen[0]: place}
    finder = layouts.MaskFinder(place, layouts.by_stem(place), are_predictions=True)
    paths = {case: finder.find(case.name) for case in chosen}
    if not any(paths.values()):
        raise UsageError(f"{place} has no mask with the name of a case, such as {chosen[0].name}.")
    return {case: path for case, path in paths.items() if path}


def _with_labels(found: Task, predicted: dict[Case, Path]) -> Task:
    """With no names given, a label that only a prediction holds counts too."""
    both = [*predicted, *(case._replace(mask=path) for case, path in predicted.items())]
    return replace(found, labels=found.labels or cases.labels_in(both))


def _score(
    config: Config, found: Task, predicted: dict[Case, Path], case: Case
) -> tuple[NDArray[Any], NDArray[np.float64]]:
    grid, count = volumes.read(case.image, found.rules.is_literal), len(found.labels)
    mask, truth = (
        masks.read(path, grid, found.labels, found.rules)[0]
        for path in (predicted[case], case.mask)
    )
    distances = surfaces.by_label(mask, truth, count, grid.spacing, config.surface_tolerance)
    return scores.overlaps(mask, truth, count), distances


def score_masks(request: Config, group: ProcessGroup) -> None:
    config = resolve.located(request)
    assert config.predictions
    run, found = EvaluationRun(APP, PACKAGES, group), layouts.read(config)
    chosen = found.cases
    if settings.given(config) & {*SPLIT, "group_by"}:
        chosen = folds.divide(config, cases.hashed(found), Seen()).val
    predicted = _predictions(config.predictions, chosen)
    if lost := [case.name for case in chosen if case not in predicted]:
        run.warnings += (f"{len(lost)} cases have no prediction and are left out, as {lost[0]}.",)
    if same := [
        case.name for case, path in predicted.items() if path.resolve() == case.mask.resolve()
    ]:
        run.warnings += (f"{len(same)} predictions are the true masks themselves, as {same[0]}.",)
    found, results = _with_labels(found, predicted), {}
    work = partial(_score, config, found, predicted)
    for case, result in zip(predicted, cases.each(work, list(predicted), True, 2), strict=True):
        if isinstance(result, BadFileError):
            cases.skip_or_raise(config, result, group.info)
        else:
            results[case.name] = result
    if not results:
        raise UsageError(f"none of the {len(predicted)} predictions could be scored.")
    meter = SegmentationMetrics(len(results), list(found.labels.values()))
    for item, (overlap, distances) in enumerate(results.values()):
        meter.add_mask(item, overlap)
        meter.surfaces[item] = distances
    case_table.check_place(config.out)
    with run.open(config, **LOG_STYLE) as log:
        details = case_table.summary_keys(meter, config.surface_tolerance)
        where = case_table.write_if_asked(run.out, list(results), meter)
        sections = partial(figures.tables, list(results), meter)
        text = run.finish(meter.scores(), len(results), "", sections, details)
    log.info(
        "\n".join(
            [*found.notes, *cases.unmatched_names(found), where, case_table.describe(details), text]
        )
    )
