"""The eval command."""

from dataclasses import replace
from functools import partial
from typing import Any

from common.data import seen
from common.data.seen import NO_RECORD, Seen
from common.errors import UsageError
from common.run import verdict
from common.run.evaluation_run import EvaluationRun
from tensorflow_vnet import APP, PACKAGES, resolve
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, hold_out, layouts, relations, splits
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.deploy import inference, weight_loader
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.distributed.process_group import LOG_STYLE, ProcessGroup
from tensorflow_vnet.engine import case_table, evaluation, figures, scores
from tensorflow_vnet.imaging.files import profiles
from tensorflow_vnet.imaging.files.volumes import BadFileError, skip_or_raise

_MOST_WARNINGS = 5


def _records(sources: list[Weights], found: Task) -> list[Seen | None]:
    return [
        seen.of_weights(one.folder) or splits.record_from_names(found, one.manifest.held_out or {})
        for one in sources
    ]


def _checked(
    config: Config, source: Weights, found: Task, scored: hold_out.ScoredCases, group: ProcessGroup
) -> tuple[splits.Split, list[str]]:
    """Load the cases to score. Those that the training did not score must fit the network."""
    val = splits.load_split(config, found, scored.cases, group)
    warnings: list[str] = []
    misfits = []
    for case, profile in zip(val.cases, val.profiles, strict=True):
        try:
            if case in scored.unfamiliar:
                warnings += source.check_fit(config, case.image, profile)
        except BadFileError as error:
            skip_or_raise(config, error, group.info)
            misfits.append(case)
    if len(misfits) == len(val):
        raise UsageError(f"none of the {len(val)} cases fits the network.")
    if misfits:
        skipped = val.skipped + len(misfits)
        val = splits.load_split(config, found, [c for c in val.cases if c not in misfits], group)
        val = replace(val, skipped=skipped)
    are_scribbles = splits.has_scribbles(val)
    return val, warnings[:_MOST_WARNINGS] + ([splits.SCRIBBLE_WARNING] if are_scribbles else [])


def evaluate(request: Config, group: ProcessGroup) -> None:
    run = EvaluationRun(APP, PACKAGES, group)
    config, sources = resolve.for_evaluation(request, group)
    source = sources[0]
    found = cases.add_digests(weight_loader.for_task(source, layouts.read(config)))
    records = _records(sources, found)
    scored = hold_out.for_evaluation(config, found, [record or Seen() for record in records])
    val, warnings = _checked(config, source, found, scored, group)
    run.warnings += (*warnings, *scored.warnings)
    if not all(record and relations.knows_training(record) for record in records):
        run.warnings += (NO_RECORD,)
    run.overlap = scored.overlap
    if source.manifest.stored.get("original"):
        run.compare_with_recipe({case.name: case.digest for case in val.cases})
    for note in (
        *found.notes,
        *scored.notes,
        *discovery.describe_labels(found),
        *profiles.describe_reading(val.profiles, found.modalities),
    ):
        group.info(note)
    case_table.check_place(config.out)
    with run.open(config, config.report_file, **LOG_STYLE) as log:
        log.info(f"Evaluating {source.folder} on {len(val)} cases of {found.name}")
        predictor = inference.predictor(config, sources, group.info)
        meter = evaluation.evaluate(predictor, group, found, val, log, with_surfaces=True)
        log.record([], scores.reference_record(meter.scores()))
        details: dict[str, Any] = {"engine": group.engine}
        details |= {"skipped_files": val.skipped} if config.skip_bad_files else {}
        details |= case_table.summary_keys(meter, config.surface_tolerance)
        where = case_table.write_if_asked(run.out, [case.name for case in val.cases], meter)
        sections = partial(figures.report_sections, predictor, found, val, meter)
        digest = "+".join(one.manifest.weights_sha256 for one in sources)
        metrics = scores.named(meter.scores(), are_scribbles=splits.has_scribbles(val))
        metrics |= verdict.pick_stated(config.expected, details["surfaces"])
        result = run.finish(metrics, len(val), digest, sections, details)
    log.info(f"{where}\n{case_table.describe({**details, 'metrics': meter.scores()})}\n{result}")
