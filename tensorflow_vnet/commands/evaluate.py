"""The eval command.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from common.data import seen
from common.data.seen import NO_RECORD, Seen
from common.errors import UsageError
from common.logging import SUMMARY_STEP
from common.run.evaluation_run import EvaluationRun
from tensorflow_vnet import APP, PACKAGES, resolve
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import (
    cases,
    discovery,
    hold_out,
    image_tasks,
    layouts,
    relations,
    spellings,
    splits,
)
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.deploy import inference, weight_loader
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.distributed.process_group import LOG_STYLE, ProcessGroup
from tensorflow_vnet.engine import case_table, evaluation, figures, never_found, scores
from tensorflow_vnet.engine.case_table import CaseTable
from tensorflow_vnet.engine.result import summarise
from tensorflow_vnet.imaging.files import profiles
from tensorflow_vnet.imaging.files.volumes import BadFileError, skip_or_raise

_MOST_WARNINGS = 5


def _find_seen_record(source: Weights, task: Task) -> Seen | None:
    """Return the record of which cases trained these weights, or None if that is unknown.

    Weights that were stored without a record may still show it by their manifest's held-out names.
    """
    if record := seen.read_for_weights(source.folder):
        return record
    return splits.record_from_names(task, source.manifest.held_out or {})


def _load_cases(
    config: Config, source: Weights, task: Task, scored: hold_out.ScoredCases, group: ProcessGroup
) -> tuple[splits.Split, list[str]]:
    """Load the cases to score, and return them with warnings about them.

    A case that the weights' own run did not score is "unfamiliar". Its spacing and intensities must
    resemble those of the training scans, or else it is refused or, on request, skipped.
    """
    val = splits.load_split(config, task, scored.cases, group)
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
        fitting = [case for case in val.cases if case not in misfits]
        # Load the split again without the misfits.
        val = splits.load_split(config, task, fitting, group)
        val = replace(val, skipped=skipped)
    warnings = warnings[:_MOST_WARNINGS]
    if splits.has_scribbles(val):
        warnings.append(splits.SCRIBBLE_WARNING)
    return val, warnings


def evaluate(request: Config, group: ProcessGroup) -> None:
    """Score a network, or an ensemble, on the cases that did not train it."""
    run = EvaluationRun(APP, PACKAGES, group)
    # `sources` has the stored weights of each network. An ensemble's share labels and channels.
    config, sources = resolve.resolve_evaluation(request, group)
    source = sources[0]
    task = layouts.read(config, source.labels, network_channels=source.input_channels)
    task = image_tasks.mark_void(weight_loader.match_task(source, task))
    spellings.require_settled(config, task.labels, task.cases, spellings.ASK_FOR_FILE)
    task = cases.add_digests(task)
    records = [_find_seen_record(member, task) for member in sources]
    scored = hold_out.select_for_evaluation(config, task, [record or Seen() for record in records])
    val, warnings = _load_cases(config, source, task, scored, group)
    run.warnings += (*warnings, *scored.warnings)
    if not all(record and relations.knows_training(record) for record in records):
        run.warnings += (NO_RECORD,)
    # How many cases the weights have trained on, and whether those are scored or left out.
    run.overlap = scored.overlap
    # NVIDIA's program wrote these weights, so they come with no run of this app.
    if source.record.original:
        run.compare_with_recipe({case.name: case.digest for case in val.cases})
    for note in (
        *task.notes,
        *scored.notes,
        *discovery.describe_labels(task),
        *profiles.describe_reading(val.profiles, task.modalities),
    ):
        group.info(note)
    patients = relations.find_patients(task.cases, config.group_by, records[0])
    case_table.check_place(config.out)
    with run.open(config, config.report_file, **LOG_STYLE) as log:
        log.info(f"Evaluating {source.folder} on {len(val)} cases of {task.name}")
        predictor = inference.load_predictor(config, sources, group.info)
        meter = evaluation.evaluate(predictor, group, task, val, log, with_surfaces=True)
        log.record(SUMMARY_STEP, scores.format_as_reference(meter.compute_scores()))
        details: dict[str, Any] = {"engine": group.engine}
        if config.skip_bad_files:
            details["skipped_files"] = val.skipped
        table = CaseTable([case.name for case in val.cases], patients, meter)
        are_scribbles = splits.has_scribbles(val)
        result = summarise(
            table, config.surface_tolerance, config.expected, are_scribbles=are_scribbles
        )
        run.warnings += tuple(never_found.describe(never_found.explain_evaluation(meter)))
        table_note = case_table.write_if_asked(run.out, table)
        sections = partial(figures.build_sections, predictor, task, val, result)
        digest = "+".join(member.manifest.weights_sha256 for member in sources)
        text = run.finish(result.metrics, len(val), digest, sections, details | result.details)
    log.info(f"{table_note}\n{result.describe()}\n{text}")
