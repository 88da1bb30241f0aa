"""train --fold all: a run for each fold, then their held-out cases pooled.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

import shlex
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from common import checkpoints
from common.data import fingerprints
from common.errors import UsageError
from common.run import report, run_folder, summaries
from common.run.summary_record import Summary
from common.run.weights import find_seen_record
from tensorflow_vnet import APP, PACKAGES, resolve
from tensorflow_vnet.commands import train
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, folds, layouts, relations
from tensorflow_vnet.deploy import weight_loader
from tensorflow_vnet.deploy.records import DiceByCase, VNetManifest
from tensorflow_vnet.deploy.weight_loader import FOLD
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import case_table, figures, never_found, parent_comparison
from tensorflow_vnet.engine.case_table import CaseTable
from tensorflow_vnet.engine.parent_comparison import ParentSummary
from tensorflow_vnet.engine.result import Result, summarise
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.engine.summary import VNetSummary, has_scribbles


def cross_validate(request: Config, group: ProcessGroup) -> None:
    """Train, or resume, each fold in a folder of its own, and write their pooled result."""
    config = resolve.resolve_all_folds(request)
    assert config.out
    home = config.out
    if checkpoints.find_manifest(home):
        raise UsageError(f"{home} holds a run of one split. Choose another --out.")
    stored = run_folder.read_settings(home, APP) or {}
    if stored.get("seeds"):
        raise UsageError(f"{home} holds runs of several seeds. Give --seeds again.")
    count = folds.count(config, layouts.read(config))
    if config.checkpoint and not config.score_seen:
        _require_unseen(config)
    runs = [home / f"{FOLD}{fold}" for fold in range(count)]
    with ExitStack() as stack:
        if group.is_main:
            stack.enter_context(run_folder.lock(home, APP, "train", [case_table.FILE]))
            if not (home / run_folder.CONFIG).exists():  # it marks the folder as taken
                run_folder.write_settings(config, APP, "train")
            stack.enter_context(run_folder.record_failure_of_parts(home, APP))
        for fold, out in enumerate(runs):
            group.info(f"\nFold {fold} of 0 to {count - 1}")
            # The score that the recipe expects is compared with the pooled result, not a fold's.
            train.train(replace(config, fold=fold, out=out, expected=None), group)
        if group.is_main:
            _write_pooled_result(config, group, runs)


def _require_unseen(config: Config) -> None:
    """Refuse starting weights that have trained on any of the cases, since all are scored."""
    # The record is stored with the starting weights, and lists the cases that trained them.
    record = find_seen_record(config, resumes=False)
    if not record:
        return
    channels = weight_loader.load(config, warn=lambda _: None).input_channels  # each fold warns
    task = layouts.read(config, network_channels=channels)
    task = cases.add_digests(discovery.complete_task(task))
    # Copies of those cases, and other scans of their patients, count as seen too.
    count = relations.relate(task, config.group_by, record).find_seen(record).sum()
    if count:
        raise UsageError(
            f"--fold all scores every case, and {config.checkpoint} has seen {count} of them. "
            "Start from other weights, or train one --fold."
        )


def _read_labels(run: Path) -> list[str]:
    """Return the names of a finished run's labels, with the background first."""
    manifest = checkpoints.find_manifest(run)
    assert manifest, "a finished fold has a checkpoint"
    return manifest.classes


def _pool_cases(config: Config, runs: list[Path], folds: list[Summary]) -> CaseTable:
    """Return the scores of all folds' held-out cases, from their tables.

    `runs` has each fold's folder, and `folds` its summary.
    """
    labels = _read_labels(runs[0])
    tables = [
        case_table.read(run, fold.examples, labels) for run, fold in zip(runs, folds, strict=True)
    ]
    # Start with no cases. Each of the arrays has a row for each case.
    pooled = SegmentationMetrics(0, labels, in_pixels=tables[0].meter.in_pixels)
    pooled.table = np.concatenate([table.meter.table for table in tables])
    pooled.surfaces = np.concatenate([table.meter.surfaces for table in tables])
    pooled.lesions = np.concatenate([table.meter.lesions for table in tables])
    names = [name for table in tables for name in table.names]
    patients = {name: patient for table in tables for name, patient in table.patients.items()}
    # An earlier release has finished some fold, whose table has no patients and no lesion counts.
    if not all(table.patients for table in tables):
        patients = relations.find_patients(layouts.read(config).cases, config.group_by)
        pooled.lesions[:] = np.nan  # those of the other folds would pass for all cases'
    return CaseTable(names, patients, pooled)


def _pool_causes(folds: list[Summary], meter: SegmentationMetrics) -> dict[str, str]:
    """Return the likely causes by label, for the labels that no fold has found."""
    causes = never_found.explain_evaluation(meter)
    for fold in reversed(folds):  # a training knows more of the cause, and the first one is quoted
        fold_causes = fold.read_part(VNetSummary).never_found
        causes |= {label: cause for label, cause in fold_causes.items() if label in causes}
    return causes


def _pool_parent(runs: list[Path], table: CaseTable) -> ParentSummary | None:
    """Compare the pooled scores with those of the folds' parent, if all folds have scored one."""
    held_out: DiceByCase = {}
    digest_by_name: dict[str, str] = {}
    for run in runs:
        manifest = checkpoints.find_manifest(run)
        parent = manifest.read_part(VNetManifest).parent if manifest else None
        if parent is None:
            return None
        held_out |= parent.held_out
        weights_sha256 = parent.weights_sha256
        digest_by_name |= fingerprints.read_file_list(run).get("val", {})
    case_digests = [digest_by_name.get(name, "") for name in table.names]
    labels = table.meter.labels[1:]
    parent_dice = parent_comparison.look_up(held_out, case_digests, len(labels))
    patients = table.list_patients()
    comparisons = parent_comparison.compare(parent_dice, table.meter.dice, patients, labels)
    return ParentSummary(weights_sha256, comparisons)


def _pool_warnings(folds: list[Summary]) -> list[str]:
    """Return each of the folds' warnings once, without those that the pooled scores settle."""
    warnings = []
    for fold in folds:
        details = fold.read_part(VNetSummary)
        of_this_fold = never_found.describe(details.never_found)
        if details.parent:
            of_this_fold += details.parent.describe_held_out_loss()
        warnings += [text for text in fold.warnings if text not in of_this_fold]
    return list(dict.fromkeys(warnings))


def _summarise_folds(
    config: Config,
    group: ProcessGroup,
    folds: list[Summary],
    result: Result,
    parent: ParentSummary | None,
) -> Summary:
    """Return the summary of all folds. `result` has the scores of their held-out cases."""
    # The keys that only this app writes, from the first fold's summary.
    first = folds[0].read_part(VNetSummary)
    causes = _pool_causes(folds, result.table.meter)
    loss_to_parent = parent.describe_held_out_loss() if parent else []
    summary = summaries.summarise(
        config,
        APP,
        PACKAGES,
        device=group.device_name,
        processes=group.size,
        sizes={"val": len(result.table.names)},
        metrics=result.metrics,
        samples=sum(round(fold.throughput * fold.seconds) for fold in folds),
        seconds=sum(fold.seconds for fold in folds),
        weights_sha256=None,
        identity=first.data_identity,  # fold 0 has every case, in one split or the other
        warnings=[*_pool_warnings(folds), *never_found.describe(causes), *loss_to_parent],
    )
    # A summary's `seen` counts the held-out cases that overlap with training data.
    seen_by_fold = [fold.seen or {} for fold in folds]
    seen = {key: sum(counts.get(key, 0) for counts in seen_by_fold) for key in summary.seen or {}}
    details: dict[str, Any] = {"seen": seen}
    # These are the same in every fold.
    alike = {"engine": first.engine, "plan": first.plan, "precision": first.precision}
    details |= {key: value for key, value in alike.items() if value is not None}
    details |= result.details
    details["never_found"] = causes
    details["folds"] = [
        {
            "metrics": fold.metrics,
            "examples": fold.examples,
            "seconds": fold.seconds,
            "weights_sha256": fold.weights_sha256,
        }
        for fold in folds
    ]
    return summary.add(details)


def _write_pooled_result(config: Config, group: ProcessGroup, runs: list[Path]) -> None:
    """Write and print the summary, the table of cases and the report of all finished folds."""
    assert config.out
    folds = [run_folder.require_summary(run) for run in runs]
    surface_scores = folds[0].read_part(VNetSummary).surfaces
    assert surface_scores, "every fold holds cases out"
    are_scribbles = has_scribbles(folds[0])
    table = _pool_cases(config, runs, folds)
    result = summarise(
        table, surface_scores.tolerance, config.expected, are_scribbles=are_scribbles
    )
    beside_parent = _pool_parent(runs, table)
    summary = _summarise_folds(config, group, folds, result, beside_parent)
    score = "mean_scribble_dice" if are_scribbles else "mean_dice"
    rows = [
        (run.name, fold.examples, f"{fold.metrics.get(score, np.nan):.4f}")
        for run, fold in zip(runs, folds, strict=True)
    ]
    sections = {"Folds": report.format_table(("run", "cases", score), rows)}
    lines = [result.describe()]
    if beside_parent:
        summary = summary.add({"parent": asdict(beside_parent)})
        sections |= beside_parent.build_sections()
        lines += beside_parent.describe()
    sections |= figures.build_tables(result)
    run_folder.write_settings(config, APP, "train")
    case_table.write(config.out, table)
    run_folder.write_result(config.out, summary, config.expected, sections)
    out = summaries.shorten_path(config.out)
    legend = "\n".join(lines)
    group.info(
        f"\nAll {len(runs)} folds, each case scored by the network that did not train on it\n"
        f"{legend}\n{summaries.describe(summary)}\n"
        f"Report:       {out / run_folder.REPORT}\n"
        f"Ensemble:     {summaries.find_program_name()} predict FILES "
        f"--checkpoint {shlex.quote(str(out))}"
    )
